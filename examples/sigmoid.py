"""A loss over all the embeddings of a step: the sigmoid loss of SigLIP (Zhai et al., 2023)."""

import torch
from torch import nn
from torch.nn import functional as F


class Sigmoid(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(10.0).log())
        self.bias = nn.Parameter(torch.tensor(-10.0))

    def step_loss(self, images, texts, same_image):
        logits = self.log_scale.exp() * images @ texts.T + self.bias
        return -F.logsigmoid(torch.where(same_image, logits, -logits)).sum() / len(logits)
