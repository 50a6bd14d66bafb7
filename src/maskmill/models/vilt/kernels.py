"""Attention over packed tokens: for any device, for a GPU, and for the first token alone."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from maskmill.models.packing import Pairs, pad_packed


def first_token_attention(x: Tensor, qkv: Any, heads: int, pairs: Pairs) -> Tensor:
    """Map (tokens, width) to (pairs, width): attention's output at each pair's first token.

    `qkv` is the block's linear layer, but no token is projected to a key or a value. The keys'
    weights are applied to the queries instead, and the values' weights to the weighted means of
    `x`. The keys' bias adds the same to all of a query's scores, so it drops out of the softmax.
    """
    q_weight, k_weight, v_weight = qkv.weight.chunk(3)
    q_bias, _, v_bias = qkv.bias.chunk(3)
    q = F.linear(x.index_select(0, pairs.starts), q_weight, q_bias).unflatten(1, (heads, -1))
    # In the einsums, p is the pair, h the head, d the head's width and w the model's width.
    wide_q = torch.einsum(
        "phd,hdw->phw", q * q.shape[2] ** -0.5, k_weight.unflatten(0, (heads, -1))
    )
    padded = pad_packed(x, pairs.slots, pairs.occupied)
    scores = (wide_q @ padded.transpose(1, 2)).masked_fill_(~pairs.occupied[:, None], -math.inf)
    means = scores.softmax(dim=2) @ padded
    attended = torch.einsum("phw,hdw->phd", means, v_weight.unflatten(0, (heads, -1)))
    return attended.flatten(1) + v_bias


def padded_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """Attend within each pair's sequence. This works on any device and in any precision.

    qkv: (tokens, 3 * width), packed.
    Returns (tokens, width), or only the rows of the tokens in `read`.
    """
    padded = pad_packed(qkv, pairs.slots, pairs.occupied)
    q, k, v = (part.transpose(1, 2) for part in padded.unflatten(2, (3, heads, -1)).unbind(2))
    mask = None if len(qkv) == pairs.occupied.numel() else pairs.occupied[:, None, None]
    attended = (
        F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1).flatten(1)
    )
    slots = pairs.slots if read is None else pairs.slots.index_select(0, read)
    return attended.index_select(0, slots)


def varlen_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """Compute what `padded_attention` does, with FlashAttention and no padding.

    It needs a recent GPU and half precision.
    """
    from torch.nn.attention import varlen

    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    longest = pairs.occupied.shape[1]
    # A window as wide as the longest sequence hides nothing, but it keeps torch from using cuDNN.
    # On an H100, that would build a graph for each new total of tokens, which most batches have.
    attended = varlen.varlen_attn(
        q, k, v, pairs.bounds, pairs.bounds, longest, longest, window_size=(longest, longest)
    )
    assert isinstance(attended, Tensor)
    return attended.flatten(1) if read is None else attended.flatten(1).index_select(0, read)
