"""Attention over packed tokens, and dropout, each in the form that is fastest on its device."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.data.packing import Pairs


def to_board(tokens: Tensor, slots: Tensor, occupied: Tensor) -> Tensor:
    """(tokens, width) -> (pairs, board width, width), with zeros in the free slots."""
    if len(tokens) != occupied.numel():
        tokens = tokens.new_zeros(occupied.numel(), tokens.shape[1]).index_copy_(0, slots, tokens)
    return tokens.view(*occupied.shape, -1)


def board_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """(tokens, 3 x width) -> (tokens or those in `read`, width), on any device and precision."""
    board = to_board(qkv, pairs.slots, pairs.occupied)
    q, k, v = (part.transpose(1, 2) for part in board.unflatten(2, (3, heads, -1)).unbind(2))
    mask = None if len(qkv) == pairs.occupied.numel() else pairs.occupied[:, None, None]
    if read is pairs.starts:
        return F.scaled_dot_product_attention(q[:, :, :1], k, v, mask).flatten(1)
    mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1).flatten(1)
    return mixed.index_select(0, pairs.slots if read is None else pairs.slots.index_select(0, read))


def varlen_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """The same by FlashAttention, with no padding. It takes a recent GPU and half precision."""
    from torch.nn.attention import varlen

    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    longest = pairs.occupied.shape[1]
    mixed = varlen.varlen_attn(q, k, v, pairs.bounds, pairs.bounds, longest, longest)
    assert isinstance(mixed, Tensor)
    return mixed.flatten(1) if read is None else mixed.flatten(1).index_select(0, read)


class Dropout(nn.Dropout):
    """On a CPU, torch draws a double per element and keeps a float mask for the backward pass.
    This draws 16 bits and keeps one byte, so the probability is rounded to 1/65,536."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        dropped = round(self.p * 2**16)
        kept = words.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
        return (x * kept.view(torch.uint8)).mul_(2**16 / (2**16 - dropped))
