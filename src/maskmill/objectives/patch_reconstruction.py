"""Predict the hidden patches from the visible ones, as a masked autoencoder (MAE) does.

It uses only what a user's loss can use, so a copy of this file works as a plug-in.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData

_WIDTH = 128
_HEADS = 4
_LAYERS = 2
_FREQUENCIES = 16


class PatchReconstruction(nn.Module):
    """A small decoder, and its mean squared error on each image's hidden patches.

    As in MAE, the target is a patch's values, standardised within the patch.
    """

    needs = ("encode_patches", "hidden_patches")

    def __init__(self, image_width: int, patch_width: int) -> None:
        super().__init__()
        self.visible = nn.Linear(image_width, _WIDTH)
        self.hidden_token = nn.Parameter(torch.zeros(_WIDTH))
        self.positions = nn.Linear(4 * _FREQUENCIES, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, _HEADS, 2 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.values = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, patch_width))

    def _encode(self, positions: Tensor) -> Tensor:
        """Map (images, patches, 2) rows and columns from 0 to 1 to (images, patches, width)."""
        frequencies = torch.arange(1, _FREQUENCIES + 1, device=positions.device)
        angles = (torch.pi * positions[..., None] * frequencies).flatten(2)
        return self.positions(torch.cat([angles.sin(), angles.cos()], dim=2))

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        visible = batch.images
        hidden = batch.hidden
        assert visible is not None and hidden is not None
        known = self.visible(outputs.patch_states()) + self._encode(visible.positions)
        x = torch.cat([known, self.hidden_token + self._encode(hidden.positions)], dim=1)
        padding = ~torch.cat([visible.mask, hidden.mask], dim=1)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        predicted = self.values(x[:, known.shape[1] :]).float()
        targets = F.layer_norm(hidden.floats(), predicted.shape[2:], eps=1e-6)
        errors = (predicted - targets).square().mean(dim=2) * hidden.mask
        return (errors.sum(dim=1) / hidden.mask.sum(dim=1).clamp(min=1)).sum()
