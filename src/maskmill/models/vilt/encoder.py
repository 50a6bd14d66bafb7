"""ViLT's embeddings and transformer, on packed tokens. Names follow the original checkpoint."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.core.settings import ImageSettings, ModelSettings
from maskmill.models.api import Images
from maskmill.models.base import BERT_EPS
from maskmill.models.packing import PackedImages, Pairs
from maskmill.models.vilt.kernels import first_token_attention, padded_attention

VIT_EPS = 1e-6  # the epsilon of a ViT's LayerNorm


def resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """Resample position embeddings from (side**2, width) to (rows * columns of `grid`, width)."""
    side = math.isqrt(len(positions))
    square = positions.T.reshape(1, -1, side, side)
    return F.interpolate(square, grid, mode="bilinear", align_corners=True)[0].flatten(1).T


class TextEmbeddings(nn.Module):
    """BERT's embeddings: the sum of word, segment and position, followed by a norm."""

    def __init__(self, vocabulary: int, max_tokens: int, width: int) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(vocabulary, width)
        self.position_embeddings = nn.Embedding(max_tokens, width)
        self.token_type_embeddings = nn.Embedding(2, width)
        self.LayerNorm = nn.LayerNorm(width, eps=BERT_EPS)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Map token ids, packed or padded, to (..., width). Every token is in segment 0."""
        words = self.word_embeddings(ids) + self.token_type_embeddings.weight[0]
        return self.LayerNorm(words + self.position_embeddings(positions))


class Block(nn.Module):
    """One transformer block, over packed tokens.

    It normalises before each sublayer, as a ViT does. With `text_init`, it normalises after each
    sublayer, as BERT does.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.width
        hidden = width * settings.mlp_ratio
        self.heads = settings.heads
        self.post_norm = bool(settings.text_init)
        eps = BERT_EPS if self.post_norm else VIT_EPS
        self.norm1 = nn.LayerNorm(width, eps=eps)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.norm2 = nn.LayerNorm(width, eps=eps)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})
        self.drop = nn.Dropout(settings.dropout)
        # `accelerate` may replace these functions with faster ones.
        self.attend: Any = padded_attention
        self.stages: Any = Block.project, Block.finish

    def attention_input(self, x: Tensor) -> Tensor:
        """Return `x` as attention reads it, which in a pre-norm block is after the first norm."""
        return x if self.post_norm else self.norm1(x)

    def project(self, x: Tensor) -> Tensor:
        """Run the stage before attention. Return (..., 3 * width): queries, keys and values."""
        return self.attn["qkv"](self.attention_input(x))

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Run the stage after attention: the output projection, the MLP and their residuals.

        x, attended: (tokens, width), the block's input and attention's output.
        """
        x = x + self.drop(self.attn["proj"](attended))
        if self.post_norm:
            x = self.norm1(x)
        hidden = self.mlp["fc1"](x if self.post_norm else self.norm2(x))
        x = x + self.drop(self.mlp["fc2"](self.drop(F.gelu(hidden))))
        return self.norm2(x) if self.post_norm else x

    def forward(
        self, x: Tensor, pairs: Pairs, read: Tensor | None = None, attended: Tensor | None = None
    ) -> Tensor:
        """Map packed (tokens, width) to the same shape, or to only the tokens in `read`.

        attended: attention's output at every token, if the caller has it already.
        """
        project, finish = self.stages
        if attended is not None:
            attended = attended if read is None else attended.index_select(0, read)
        elif read is pairs.starts:
            attention_input = self.attention_input(x)
            attended = first_token_attention(attention_input, self.attn["qkv"], self.heads, pairs)
        else:
            attended = self.attend(project(self, x), self.heads, pairs, read)
        return finish(self, x if read is None else x.index_select(0, read), attended)

    def padded_qkv(self, x: Tensor) -> Tensor:
        """Return the queries, keys and values of padded `x` (sequences, tokens, width).

        The shape is (3, sequences, heads, tokens, head width).
        """
        return self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward_padded(self, x: Tensor, mask: Tensor) -> Tensor:
        """Run the block on padded `x` (sequences, tokens, width). `mask` is False at padding."""
        q, k, v = self.padded_qkv(x)
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2)
        return self.finish(x.flatten(0, 1), attended.flatten(0, 1).flatten(1)).view(x.shape)


class Transformer(nn.Module):
    """A ViT. Its parameters have timm's names and shapes.

    BERT's blocks normalise their own output and expect a normalised input. With `text_init`, `norm`
    is therefore applied to the image's tokens on the way in, and not to all tokens on the way out.
    """

    def __init__(self, settings: ModelSettings, images: ImageSettings, patch_width: int) -> None:
        super().__init__()
        width = settings.width
        self.grid = images.grid
        self._post_norm = bool(settings.text_init)
        # A backbone's feature vector is embedded as a patch of 1 x 1 with many channels.
        channels = patch_width if images.backbone else 3
        side = 1 if images.backbone else images.patch
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self.grid**2, width))
        self.patch_embed = nn.Module()
        self.patch_embed.proj = nn.Conv2d(channels, width, side, stride=side)
        self.blocks: Any = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width, eps=VIT_EPS)

    def _positions(self, grids: tuple[tuple[int, int], ...]) -> Tensor:
        """Return the learned position embeddings resized to each of `grids`, end to end."""
        learned = self.pos_embed[0, 1:]
        return torch.cat([learned[:0], *(resize_positions(learned, grid) for grid in grids)])

    def embed(self, images: PackedImages) -> Tensor:
        """Return (1 + patches, width): the class token, then every patch of every image."""
        patches = images.patches.to(self.pos_embed.dtype)
        if images.patches.dtype == torch.uint8:
            patches = patches.div_(127.5).sub_(1)
        positions = self._positions(images.grids).index_select(0, images.cells)
        tokens = torch.cat([self._class_token(), self._project(patches) + positions])
        return self.norm(tokens) if self._post_norm else tokens

    def embed_padded(self, images: Images) -> Tensor:
        """Return (images, 1 + patches, width): the same tokens as `embed`, image by image."""
        learned = self.pos_embed[0, 1:].T.reshape(1, -1, self.grid, self.grid)
        # grid_sample takes (x, y) from -1 to 1, and `positions` is (row, column) from 0 to 1.
        points = 2 * images.positions.flip(2)[None] - 1
        positions = F.grid_sample(learned, points, align_corners=True)[0].permute(1, 2, 0)
        class_tokens = self._class_token().expand(len(positions), 1, -1)
        tokens = torch.cat([class_tokens, self._project(images.floats()) + positions], dim=1)
        return self.norm(tokens) if self._post_norm else tokens

    def _class_token(self) -> Tensor:
        return self.cls_token[0] + self.pos_embed[0, :1]

    def _project(self, patches: Tensor) -> Tensor:
        """Apply the patch embedding's convolution to flattened patches, as a linear layer."""
        projection = self.patch_embed.get_submodule("proj")
        assert isinstance(projection, nn.Conv2d)
        return F.linear(patches, projection.weight.flatten(1), projection.bias)

    def _before_last_block(self, x: Tensor, mask: Tensor) -> Tensor:
        for block in self.blocks[:-1]:
            x = block.forward_padded(x, mask)
        return x

    def padded_states(self, x: Tensor, mask: Tensor) -> Tensor:
        """Map padded (sequences, tokens, width) to their final states."""
        x = self.blocks[-1].forward_padded(self._before_last_block(x, mask), mask)
        return x if self._post_norm else self.norm(x)

    def mean_states(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return (sequences, width): the mean of each padded sequence's final states."""
        x = self.padded_states(x, mask)
        return (x * mask[:, :, None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    def first_attention(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return (sequences, tokens): the first token's attention in the last block.

        The weights are averaged over the heads.
        """
        q, k, _ = self.blocks[-1].padded_qkv(self._before_last_block(x, mask))
        scores = (q[:, :, :1] @ k.transpose(2, 3))[:, :, 0] / math.sqrt(q.shape[3])
        return scores.masked_fill(~mask[:, None], -math.inf).softmax(dim=2).mean(dim=1)

    def forward(
        self,
        x: Tensor,
        pairs: Pairs,
        read: Tensor | None = None,
        first_attended: Tensor | None = None,
    ) -> Tensor:
        """Map packed (tokens, width) to their final states, or to those of the tokens in `read`.

        first_attended: the output of the first block's attention, if the caller has it already.
        """
        *blocks, last = self.blocks
        attended = first_attended
        for block in blocks:
            x = block(x, pairs, attended=attended)
            attended = None
        x = last(x, pairs, read, attended)
        return x if self._post_norm else self.norm(x)
