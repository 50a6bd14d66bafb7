"""Attention on a CPU, in groups of sequences of similar size.

Padding a batch of captions to its longest doubles the tokens, and quadruples attention's work. A
last block also needs few of its queries. So sequences are grouped by their numbers of keys and of
queries, and each group is padded only to its own size.

A row is one head's share of one token: its query, key, value or output.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from maskmill.models.packing import Ints, Pairs, padded_ranges

# In the units of `_cost`: moving one value, and the calls from Python that one more group takes.
_COPY_COST = 8
_GROUP_COST = 500_000


class _Plan(NamedTuple):
    """How to lay out the rows of qkv: group by group, and in each the queries, keys and values."""

    rows: Ints  # for each padded row, its row of qkv, or -1 if it is padding
    sizes: list[int]  # the padded rows of each group's queries, keys and values, in turn
    biases: list[Tensor]  # for each group (heads * sequences, 1, keys): -inf at padding
    outputs: Ints  # for each padded query, its row of the output, or -1 if it is padding
    heads: int


def _cost(queries: Ints, keys: Ints, width: int) -> Ints:
    """Estimate the time of sequences with so many queries and keys, in multiplications."""
    return width * (queries * keys + _COPY_COST * (queries + 2 * keys))


def _groups(members: Ints, queries: Ints, keys: Ints, width: int) -> list[Ints]:
    """Cut `members`, which lists sequences by cost, into groups while a cut saves time."""

    def padded_costs(order: Ints) -> Ints:
        """Return the cost of one group of the first sequence, of the first two, and so on."""
        largest = np.maximum.accumulate(queries[order]), np.maximum.accumulate(keys[order])
        return _cost(*largest, width) * np.arange(1, len(order) + 1)

    before = padded_costs(members)
    if len(members) > 1 and before[-1] > _GROUP_COST:
        cut_costs = before[:-1] + padded_costs(members[::-1])[-2::-1]
        cut = cut_costs.argmin()
        if cut_costs[cut] + _GROUP_COST < before[-1]:
            halves = members[: cut + 1], members[cut + 1 :]
            return [group for half in halves for group in _groups(half, queries, keys, width)]
    return [members]


def _rows(tokens: Ints, per_token: int, offsets: Ints) -> Ints:
    """Return these rows of each token, offset by offset. A token of -1 gives negative rows."""
    return (tokens.ravel() * per_token + offsets[:, None]).ravel()


def _plan(bounds: Ints, read: Ints, heads: int, width: int, dtype: torch.dtype) -> _Plan:
    """Group the sequences that have a query, and index their padded rows.

    bounds: where each sequence begins, and then the number of tokens.
    read: the tokens whose queries are needed, sorted and distinct.
    """
    read_bounds = np.searchsorted(read, bounds)
    lengths = bounds[1:] - bounds[:-1]
    counts = read_bounds[1:] - read_bounds[:-1]
    by_cost = _cost(counts, lengths, width).argsort(kind="stable")
    of_queries, of_keys, of_values = np.arange(3 * heads).reshape(3, heads)
    token_of_query = np.append(read, -1)
    rows, biases, outputs = [], [], []
    for members in _groups(by_cost[counts[by_cost] > 0], counts, lengths, width):
        keys = padded_ranges(bounds[members], lengths[members])
        queries = padded_ranges(read_bounds[members], counts[members])
        rows.append(_rows(token_of_query[queries], 3 * heads, of_queries))
        rows += [_rows(keys, 3 * heads, of_keys), _rows(keys, 3 * heads, of_values)]
        bias = np.where(keys < 0, -math.inf, 0)[:, None]
        biases.append(torch.from_numpy(np.concatenate([bias] * heads)).to(dtype))
        outputs.append(_rows(queries, heads, of_queries))
    sizes = list(map(len, rows))
    return _Plan(
        np.concatenate(rows).clip(-1), sizes, biases, np.concatenate(outputs).clip(-1), heads
    )


def _pad(packed: Tensor, sources: Ints) -> Tensor:
    """Return these rows of `packed`. Where the source is -1, the first row stands in."""
    return packed.index_select(0, torch.from_numpy(np.maximum(sources, 0)))


def _unpad(padded: Tensor, sources: Ints, rows: int) -> Tensor:
    """Undo `_pad`. `padded` has one spare row at its end, and rows that it lacks become zeros."""
    padded[-1] = 0
    places = np.full(rows + 1, len(sources))
    places[sources] = np.arange(len(sources))
    return padded.index_select(0, torch.from_numpy(places[:-1]))


def _by_group(padded: Tensor, sizes: list[int], plan: _Plan) -> list[list[Tensor]]:
    """Split padded rows into each group's parts, of shape (heads * sequences, tokens, width)."""
    parts = iter(padded[: sum(sizes)].split(sizes))
    per_group = len(sizes) // len(plan.biases)
    return [
        [next(parts).view(len(bias), -1, padded.shape[1]) for _ in range(per_group)]
        for bias in plan.biases
    ]


class _Attention(torch.autograd.Function):
    """Map qkv (tokens, 3 * width) to the outputs (queries, width), as `plan` lays them out."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, plan: _Plan, queries: int) -> Tensor:
        head_width = qkv.shape[1] // (3 * plan.heads)
        padded = _pad(qkv.reshape(-1, head_width), plan.rows)
        attended = qkv.new_empty(len(plan.outputs) + 1, head_width)
        weights = []
        for (q, k, v), (out,), bias in zip(
            _by_group(padded, plan.sizes, plan),
            _by_group(attended, plan.sizes[::3], plan),
            plan.biases,
            strict=True,
        ):
            weights.append(torch.baddbmm(bias, q, k.mT, alpha=head_width**-0.5).softmax(dim=2))
            torch.bmm(weights[-1], v, out=out)
        ctx.save_for_backward(padded, *weights)
        ctx.plan = plan
        ctx.qkv_shape = qkv.shape
        return _unpad(attended, plan.outputs, queries * plan.heads).view(queries, -1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        padded, *weights = ctx.saved_tensors
        plan = ctx.plan
        head_width = padded.shape[1]
        grad_attended = _pad(grads[0].reshape(-1, head_width), plan.outputs)
        grad_attended.index_fill_(0, torch.from_numpy(np.flatnonzero(plan.outputs < 0)), 0)
        grad_padded = padded.new_empty(len(padded) + 1, head_width)
        for (q, k, v), (grad_q, grad_k, grad_v), (grad,), weight in zip(
            _by_group(padded, plan.sizes, plan),
            _by_group(grad_padded, plan.sizes, plan),
            _by_group(grad_attended, plan.sizes[::3], plan),
            weights,
            strict=True,
        ):
            torch.bmm(weight.mT, grad, out=grad_v)
            grad_scores = torch._softmax_backward_data(grad @ v.mT, weight, 2, weight.dtype)
            # With beta=0, the values that the buffers held are ignored.
            grad_q.baddbmm_(grad_scores, k, beta=0, alpha=head_width**-0.5)
            grad_k.baddbmm_(grad_scores.mT, q, beta=0, alpha=head_width**-0.5)
        rows = ctx.qkv_shape.numel() // head_width
        return _unpad(grad_padded, plan.rows, rows).view(ctx.qkv_shape), None, None


def grouped_attention(qkv: Tensor, heads: int, pairs: Pairs, read: Tensor | None) -> Tensor:
    """Map packed (tokens, 3 * width) to (tokens, width), or to only the tokens in `read`."""
    wanted = np.arange(len(qkv)) if read is None else read.numpy()
    is_sorted = bool((wanted[1:] > wanted[:-1]).all())
    queries = wanted if is_sorted else np.unique(wanted)
    plan = _plan(
        pairs.bounds.numpy().astype(np.int64), queries, heads, qkv.shape[1] // 3, qkv.dtype
    )
    attended = _Attention.apply(qkv, plan, len(queries))
    return attended if is_sorted else attended[np.searchsorted(queries, wanted)]
