"""Attention over packed tokens, and dropout, each in the form that is fastest on its device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.models.packing import Pairs, pad_packed

_DEAD = -100.0  # GELU and its slope are both 0 here, so a unit set to it needs no mask.
_LONG = 1 << 17  # values per sequence from which a call for each costs a CPU less than padding


def _one_by_one(qkv: Tensor, heads: int, pairs: Pairs) -> Tensor:
    sequences = qkv.unflatten(1, (3, heads, -1)).split(pairs.bounds.diff().tolist())
    given = ([part.transpose(0, 1)[None] for part in each.unbind(1)] for each in sequences)
    mixed = [F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1) for q, k, v in given]
    return torch.cat(mixed).flatten(1)


def first_token_attention(x: Tensor, qkv: Any, heads: int, pairs: Pairs) -> Tensor:
    """(tokens, width) -> (pairs, width): attention from each first token, with no token projected.

    The keys' weights are applied to the queries instead, and the values' to the mixtures. The keys'
    bias adds the same to all of a query's scores, so it drops out.
    """
    (to_q, to_k, to_v), (q_bias, _, v_bias) = qkv.weight.chunk(3), qkv.bias.chunk(3)
    q = F.linear(x.index_select(0, pairs.starts), to_q, q_bias).unflatten(1, (heads, -1))
    asked = torch.einsum("phd,hdw->phw", q * q.shape[2] ** -0.5, to_k.unflatten(0, (heads, -1)))
    padded = pad_packed(x, pairs.slots, pairs.occupied)
    scores = (asked @ padded.transpose(1, 2)).masked_fill_(~pairs.occupied[:, None], -math.inf)
    mixed = scores.softmax(dim=2) @ padded
    return torch.einsum("phw,hdw->phd", mixed, to_v.unflatten(0, (heads, -1))).flatten(1) + v_bias


def padded_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """(tokens, 3 x width) -> (tokens or those in `read`, width), on any device and precision."""
    if qkv.is_cpu and read is not pairs.starts and qkv.numel() > _LONG * len(pairs.starts):
        mixed = _one_by_one(qkv, heads, pairs)
        return mixed if read is None else mixed.index_select(0, read)
    padded = pad_packed(qkv, pairs.slots, pairs.occupied)
    q, k, v = (part.transpose(1, 2) for part in padded.unflatten(2, (3, heads, -1)).unbind(2))
    mask = None if len(qkv) == pairs.occupied.numel() else pairs.occupied[:, None, None]
    if read is pairs.starts:
        return F.scaled_dot_product_attention(q[:, :, :1], k, v, mask).flatten(1)
    mixed = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1).flatten(1)
    return mixed.index_select(0, pairs.slots if read is None else pairs.slots.index_select(0, read))


def _never(_device: int) -> bool:
    return False


def varlen_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """The same by FlashAttention, with no padding. It takes a recent GPU and half precision."""
    from torch.nn.attention import varlen

    # From the H100 on, torch would hand this to cuDNN, which takes some 50 ms to build a graph for
    # each new total of tokens. Nearly every batch has one, and there is no public switch.
    varlen._should_use_cudnn = _never  # type: ignore[assignment]
    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    longest = pairs.occupied.shape[1]
    mixed = varlen.varlen_attn(q, k, v, pairs.bounds, pairs.bounds, longest, longest)
    assert isinstance(mixed, Tensor)
    return mixed.flatten(1) if read is None else mixed.flatten(1).index_select(0, read)


def _dropped(x: Tensor, p: float) -> Tensor:
    """Paths in `x`, each with probability p. They are the hits of a Poisson process, which takes
    a random number per hit and not per element."""
    random = np.random.default_rng(int(torch.randint(2**62, ())))
    hits = random.poisson(-math.log1p(-p) * x.numel())
    return torch.from_numpy(random.integers(0, max(1, x.numel()), hits))


class _Zeroed(torch.autograd.Function):
    """scale * x with zeros at some paths, and `onto` added."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, paths: Tensor, scale: float, onto: Tensor | None) -> Tensor:
        ctx.paths, ctx.scale = paths, scale
        kept = (x * scale).contiguous()
        kept.view(-1).index_fill_(0, paths, 0)
        return kept if onto is None else kept.add_(onto)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        kept = (given[0] * ctx.scale).contiguous()
        kept.view(-1).index_fill_(0, ctx.paths, 0)
        return kept, None, None, given[0] if ctx.needs_input_grad[3] else None


class _GeluLinear(torch.autograd.Function):
    """linear(scale * gelu(x)). It keeps x alone for the backward pass, and not gelu(x) too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        return torch.addmm(bias, F.gelu(x), weight.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), scaled = ctx.saved_tensors, given[0] * ctx.scale
        hidden = F.gelu(x)
        to_weight, to_hidden = scaled.T @ hidden, torch.mm(scaled, weight, out=hidden)
        to_x = torch.ops.aten.gelu_backward.grad_input(to_hidden, x, grad_input=to_hidden)
        return to_x, to_weight, given[0].sum(dim=0), None


class Dropout(nn.Dropout):
    """On a CPU, torch draws a double per element and keeps a float mask for the backward pass,
    which takes a tenth of a step. This has the same law without either."""

    def _is_ours(self, x: Tensor) -> bool:
        plain = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
        return bool(self.training and self.p and x.is_cpu and not plain)

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        if self._is_ours(x):
            return _Zeroed.apply(x, _dropped(x, self.p), 1 / (1 - self.p), onto)
        return super().forward(x) if onto is None else onto + super().forward(x)

    def between(self, x: Tensor, linear: Any) -> Tensor:
        """linear(dropout(gelu(x))). It may overwrite x."""
        if not self._is_ours(x):
            return linear(self(F.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)))
        x.detach().view(-1).index_fill_(0, _dropped(x, self.p), _DEAD)
        return _GeluLinear.apply(x, linear.weight, linear.bias, 1 / (1 - self.p))
