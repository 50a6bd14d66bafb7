"""The contrastive loss: each text picks its image among the step's, and each image its text."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_FIRST_TEMPERATURE, _LOWEST_TEMPERATURE = 0.07, 0.01  # as in CLIP


class Contrastive(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(_FIRST_TEMPERATURE)))

    def step_loss(self, images: Tensor, texts: Tensor, same_image: Tensor) -> Tensor:
        """Two captions of one image share its probability, so neither is the other's negative."""
        logits = images @ texts.T / self.log_temperature.exp().clamp(min=_LOWEST_TEMPERATURE)
        truth = F.normalize(same_image.float(), p=1, dim=1)
        return (F.cross_entropy(logits, truth) + F.cross_entropy(logits.T, truth)) / 2
