"""A model of your own: a text decoder that looks at the image through cross-attention."""

from dataclasses import dataclass

import torch
from torch import nn

from maskmill.models.api import Family


@dataclass(frozen=True)
class Settings:
    # These four are taken from the study's `model`.
    width: int
    layers: int
    heads: int
    dropout: float
    # Any other comes from `model.options`.
    image_layers: int = 1


class CrossAttention(nn.Module):
    def __init__(self, setup):
        super().__init__()
        settings = setup.settings
        self.width = width = settings.width
        shape = {"d_model": width, "nhead": settings.heads, "dim_feedforward": 2 * width}
        style = {"dropout": settings.dropout, "batch_first": True, "norm_first": True}
        self.words = nn.Embedding(setup.vocabulary, width)
        self.word_positions = nn.Parameter(torch.randn(setup.text.max_tokens, width))
        self.patches = nn.Sequential(nn.Linear(setup.patch_width, width), nn.LayerNorm(width))
        self.patch_positions = nn.Linear(2, width)
        # Attention needs something to attend to, even when a caption is shown with no image.
        self.image_token = nn.Parameter(torch.randn(1, 1, width))
        self.image_layers = nn.ModuleList(
            nn.TransformerEncoderLayer(**shape, **style) for _ in range(settings.image_layers)
        )
        self.text_layers = nn.ModuleList(
            nn.TransformerDecoderLayer(**shape, **style) for _ in range(settings.layers)
        )
        self.norm = nn.LayerNorm(width)

    def fuse(self, texts, images):
        """Return (pairs, tokens, width). maskmill puts the heads on these states."""
        patches = self.patches(images.floats()) + self.patch_positions(images.positions)
        image = torch.cat([self.image_token.expand(len(patches), 1, -1), patches], dim=1)
        image_padding = nn.functional.pad(~images.mask, (1, 0))
        for layer in self.image_layers:
            image = layer(image, src_key_padding_mask=image_padding)
        text = self.words(texts.ids) + self.word_positions[: texts.ids.shape[1]]
        padding = {"tgt_key_padding_mask": ~texts.mask, "memory_key_padding_mask": image_padding}
        for layer in self.text_layers:
            text = layer(text, image, **padding)
        return self.norm(text)


FAMILY = Family(build=CrossAttention, settings=Settings, objectives={"mlm": 1, "itm": 1})
