"""The contrastive loss: each text picks its image among the step's, and each image its text."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Both values are CLIP's.
_INITIAL_TEMPERATURE = 0.07
_LOWEST_TEMPERATURE = 0.01


class Contrastive(nn.Module):
    """CLIP's symmetric cross-entropy over a step's embeddings, with a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_INITIAL_TEMPERATURE)))

    def step_loss(self, images: Tensor, texts: Tensor, same_image: Tensor) -> Tensor:
        """Return the mean of the image-to-text and the text-to-image loss.

        Captions of one image share the target probability equally, so none of them is a negative
        for that image.
        """
        logits = images @ texts.T / self.log_temperature.exp().clamp(min=_LOWEST_TEMPERATURE)
        targets = F.normalize(same_image.float(), p=1, dim=1)
        return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
