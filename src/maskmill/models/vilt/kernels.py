"""Attention, linear layers and dropout, each in the form that is fastest on its device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.models import onednn
from maskmill.models.packing import Pairs, pad_packed
from maskmill.models.vilt.grouped_attention import grouped_attention

# GELU and its slope are both 0 at this input, so a unit that is set to it needs no dropout mask.
_GELU_OFF = -100.0
# Above this many qkv values per sequence, a CPU is faster with one call per sequence than padded.
_LONG = 1 << 17
# Below this many qkv values in all, grouping the sequences costs more than it saves.
_LEAST_TO_GROUP = 1 << 16


def _attention_per_sequence(qkv: Tensor, heads: int, pairs: Pairs) -> Tensor:
    """Map (tokens, 3 * width) to (tokens, width), with one unpadded call for each sequence."""
    sequences = qkv.unflatten(1, (3, heads, -1)).split(pairs.bounds.diff().tolist())
    attended = []
    for sequence in sequences:
        q, k, v = (part.transpose(0, 1)[None] for part in sequence.unbind(1))
        attended.append(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1))
    return torch.cat(attended).flatten(1)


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
    if read is pairs.starts:
        return F.scaled_dot_product_attention(q[:, :, :1], k, v, mask).flatten(1)
    attended = (
        F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1).flatten(1)
    )
    slots = pairs.slots if read is None else pairs.slots.index_select(0, read)
    return attended.index_select(0, slots)


def attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """Compute what `padded_attention` does. On a CPU, choose a form with less padding."""
    if not qkv.is_cpu:
        return padded_attention(qkv, heads, pairs, read)
    # The grouped form keeps attention's weights, so they must not take more memory than qkv.
    weights = heads * len(qkv if read is None else read) * pairs.occupied.shape[1]
    is_full_precision = qkv.element_size() >= 4 and not torch.is_autocast_enabled("cpu")
    if is_full_precision and qkv.numel() >= max(weights, _LEAST_TO_GROUP) and weights:
        return grouped_attention(qkv, heads, pairs, read)
    if read is not pairs.starts and qkv.numel() > _LONG * len(pairs.starts):
        attended = _attention_per_sequence(qkv, heads, pairs)
        return attended if read is None else attended.index_select(0, read)
    return padded_attention(qkv, heads, pairs, read)


def _never_use_cudnn(_device: int) -> bool:
    return False


def varlen_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """Compute what `padded_attention` does, with FlashAttention and no padding.

    It needs a recent GPU and half precision.
    """
    from torch.nn.attention import varlen

    # From the H100 on, torch would hand this to cuDNN, which takes some 50 ms to build a graph for
    # each new total of tokens. Nearly every batch has a new total, and there is no public switch.
    varlen._should_use_cudnn = _never_use_cudnn  # type: ignore[assignment]
    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    longest = pairs.occupied.shape[1]
    attended = varlen.varlen_attn(q, k, v, pairs.bounds, pairs.bounds, longest, longest)
    assert isinstance(attended, Tensor)
    return attended.flatten(1) if read is None else attended.flatten(1).index_select(0, read)


def _dropped_indices(x: Tensor, p: float) -> Tensor:
    """Return flat indices into `x`, which include each element with probability `p`.

    They are the hits of a Poisson process, so an index may repeat. This takes one random number
    per hit, and not one per element.
    """
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    hits = rng.poisson(-math.log1p(-p) * x.numel())
    return torch.from_numpy(rng.integers(0, max(1, x.numel()), hits))


class _IndexDropout(torch.autograd.Function):
    """Compute `scale * x` with zeros at the flat `indices`, and add the residual `onto`, if any."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, scale: float, onto: Tensor | None) -> Tensor:
        ctx.indices = indices
        ctx.scale = scale
        kept = (x * scale).contiguous()
        kept.view(-1).index_fill_(0, indices, 0)
        return kept if onto is None else kept.add_(onto)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept = (grads[0] * ctx.scale).contiguous()
        kept.view(-1).index_fill_(0, ctx.indices, 0)
        return kept, None, None, grads[0] if ctx.needs_input_grad[3] else None


class _GeluLinear(torch.autograd.Function):
    """Compute linear(scale * gelu(x)), saving `x` but not gelu(x) for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.scale = scale
        if onednn.is_faster(x, weight):
            return onednn.product(F.gelu(x), weight, bias / scale).mul_(scale)
        return torch.addmm(bias, F.gelu(x), weight.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        scaled_grad = grads[0] * ctx.scale
        hidden = F.gelu(x)
        if onednn.is_faster(x, weight):
            grad_weight = onednn.weight_gradient(scaled_grad, hidden)
            del hidden
            grad_hidden = onednn.product(scaled_grad, weight.T)
        else:
            grad_weight = scaled_grad.T @ hidden
            grad_hidden = torch.mm(scaled_grad, weight, out=hidden)  # `hidden` is now free.
        grad_x = torch.ops.aten.gelu_backward.grad_input(grad_hidden, x, grad_input=grad_hidden)
        return grad_x, grad_weight, grads[0].sum(dim=0), None


class Dropout(nn.Dropout):
    """Dropout with a faster path for training on a CPU.

    There, torch draws a double per element and keeps a float mask for the backward pass, which
    takes a tenth of a step. The fast path drops units with the same distribution, and does neither.
    """

    def _takes_fast_path(self, x: Tensor) -> bool:
        needs_torch_dropout = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
        return bool(self.training and self.p and x.is_cpu and not needs_torch_dropout)

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Return dropout(x), added to the residual `onto` if that is given."""
        if self._takes_fast_path(x):
            return _IndexDropout.apply(x, _dropped_indices(x, self.p), 1 / (1 - self.p), onto)
        return super().forward(x) if onto is None else onto + super().forward(x)

    def between(self, x: Tensor, linear: Any) -> Tensor:
        """Return linear(dropout(gelu(x))). This may overwrite `x`."""
        if not self._takes_fast_path(x):
            hidden = F.gelu(x) if x.requires_grad else torch.ops.aten.gelu_(x)
            hidden = self(hidden)
            return linear(hidden)
        x.detach().view(-1).index_fill_(0, _dropped_indices(x, self.p), _GELU_OFF)
        return _GeluLinear.apply(x, linear.weight, linear.bias, 1 / (1 - self.p))
