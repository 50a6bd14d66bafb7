"""ViLT's embeddings and transformer, on packed tokens. Names follow the original checkpoint."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.data.packing import Images, Pairs, Texts
from maskmill.settings import ImageSettings, ModelSettings
from maskmill.vilt.kernels import Dropout, board_attention, first_token_attention

VIT_EPS, BERT_EPS = 1e-6, 1e-12
# On a CPU the MLP takes its tokens in pieces. Much larger activations are beyond what the
# allocator keeps, and would have their pages mapped afresh in every step.
_CPU_ACTIVATIONS = 1 << 22


def resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """(cells of a square, width) -> (cells of `grid`, width)"""
    side = math.isqrt(len(positions))
    square = positions.T.reshape(1, -1, side, side)
    return F.interpolate(square, grid, mode="bilinear", align_corners=True)[0].flatten(1).T


class TextEmbeddings(nn.Module):
    def __init__(self, vocabulary: int, max_tokens: int, width: int) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(vocabulary, width)
        self.position_embeddings = nn.Embedding(max_tokens, width)
        self.token_type_embeddings = nn.Embedding(2, width)
        self.LayerNorm = nn.LayerNorm(width, eps=BERT_EPS)

    def forward(self, texts: Texts) -> Tensor:
        words = self.word_embeddings(texts.ids) + self.token_type_embeddings.weight[0]
        return self.LayerNorm(words + self.position_embeddings(texts.positions))


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, hidden = settings.width, settings.width * settings.mlp_ratio
        self.heads, self._rows_at_once = settings.heads, max(2, _CPU_ACTIVATIONS // hidden)
        self.norm1 = nn.LayerNorm(width, eps=VIT_EPS)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.norm2 = nn.LayerNorm(width, eps=VIT_EPS)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})
        self.drop = Dropout(settings.dropout)
        # `accelerate` may put faster ones in their place.
        self.attend: Any = board_attention
        self.stages: Any = Block.project, Block.finish

    def project(self, x: Tensor) -> Tensor:
        return self.attn["qkv"](self.norm1(x))

    def finish(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = self.drop(self.attn["proj"](mixed), onto=x)
        hidden = self.mlp["fc1"](self.norm2(x))
        return self.drop(self.drop.between(hidden, self.mlp["fc2"]), onto=x)

    def forward(self, x: Tensor, pairs: Pairs, read: Tensor | None = None) -> Tensor:
        """x: (tokens, width). With `read`, only those tokens come out."""
        project, finish = self.stages
        if read is pairs.starts and not torch.is_grad_enabled():
            mixed = first_token_attention(self.norm1(x), self.attn["qkv"], self.heads, pairs)
        else:
            mixed = self.attend(project(self, x), self.heads, pairs, read)
        x = x if read is None else x.index_select(0, read)
        if not x.is_cpu or len(x) <= self._rows_at_once:
            return finish(self, x, mixed)
        pieces = -(-len(x) // self._rows_at_once)
        parts = zip(x.chunk(pieces), mixed.chunk(pieces), strict=True)
        return torch.cat([finish(self, *part) for part in parts])


class Transformer(nn.Module):
    """A ViT. Its parameters have timm's names and shapes."""

    def __init__(self, settings: ModelSettings, images: ImageSettings, patch_width: int) -> None:
        super().__init__()
        width, self.grid = settings.width, images.grid
        channels, side = (patch_width, 1) if images.backbone else (3, images.patch)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self.grid**2, width))
        self.patch_embed = nn.Module()
        self.patch_embed.proj = nn.Conv2d(channels, width, side, stride=side)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width, eps=VIT_EPS)

    def _positions(self, grids: tuple[tuple[int, int], ...]) -> Tensor:
        """The learned positions resized to each grid, end to end."""
        learned = self.pos_embed[0, 1:]
        return torch.cat([learned[:0], *(resize_positions(learned, grid) for grid in grids)])

    def embed(self, images: Images) -> Tensor:
        """(1 + patches, width): the class token, then every patch."""
        patches = images.patches.to(self.pos_embed.dtype)
        if images.patches.dtype == torch.uint8:
            patches = patches.div_(127.5).sub_(1)
        projection = self.patch_embed.get_submodule("proj")
        assert isinstance(projection, nn.Conv2d)
        embedded = F.linear(patches, projection.weight.flatten(1), projection.bias)
        embedded = embedded + self._positions(images.grids).index_select(0, images.cells)
        return torch.cat([self.cls_token[0] + self.pos_embed[0, :1], embedded])

    def forward(self, x: Tensor, pairs: Pairs, read: Tensor | None = None) -> Tensor:
        *blocks, last = self.blocks
        for block in blocks:
            x = block(x, pairs)
        return self.norm(last(x, pairs, read))
