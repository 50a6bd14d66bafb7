"""A CPU's attention in groups, against torch's on each sequence alone."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from maskmill.models.packing import pack_pairs
from maskmill.models.vilt import grouped_attention as grouping
from maskmill.models.vilt import kernels


def pairs_of(lengths, patches=0):
    numbers = np.arange(len(lengths))
    return pack_pairs(np.array(lengths), np.array([patches]), numbers, 0 * numbers)


def one_by_one(qkv, heads, pairs, read):
    sequences = qkv.unflatten(1, (3, heads, -1)).split(pairs.bounds.diff().tolist())
    each = [F.scaled_dot_product_attention(*own.permute(1, 2, 0, 3)) for own in sequences]
    attended = torch.cat(each, dim=1).transpose(0, 1).flatten(1)
    return attended if read is None else attended[read]


def with_gradient(attend, qkv, *arguments):
    attended = attend(qkv, *arguments)
    return attended, torch.autograd.grad(attended.sin().sum(), qkv)[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=12),
    heads=st.integers(1, 3),
    group_cost=st.sampled_from([0, 2000, 10**9]),
    data=st.data(),
)
def test_any_grouping_gives_the_same_values_and_gradients(lengths, heads, group_cost, data):
    pairs = pairs_of(lengths)
    tokens = len(pairs.slots)
    # In any order, with repeats, and with sequences of which nothing is read.
    some = st.lists(st.integers(0, tokens - 1), min_size=1, max_size=20).map(torch.tensor)
    read = data.draw(st.none() | st.just(pairs.starts) | some | some.map(torch.unique))
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(tokens, 12 * heads, generator=generator).double().requires_grad_()
    with patch.object(grouping, "_GROUP_COST", group_cost):
        found = with_gradient(grouping.grouped_attention, qkv, heads, pairs, read)
    torch.testing.assert_close(found, with_gradient(one_by_one, qkv, heads, pairs, read))


def test_one_long_caption_does_not_pad_the_others():
    pairs = pairs_of([9] * 100 + [39] + [9] * 27)
    tokens = len(pairs.slots)
    plan = grouping._plan(pairs.bounds.long().numpy(), np.arange(tokens), 2, 128, torch.float32)
    assert len(plan.rows) == 3 * 2 * tokens
    assert len(plan.biases) == 2


@pytest.mark.parametrize(
    ("patches", "read", "dtype", "is_grouped"),
    [
        (4, None, torch.float32, True),
        (4, None, torch.bfloat16, False),  # Its softmax would round too much.
        (4, torch.arange(0), torch.float32, False),
        (300, None, torch.float32, False),  # Its weights would take more memory than qkv.
        (300, torch.arange(9), torch.float32, True),
    ],
)
def test_a_cpu_groups_only_where_that_pays(patches, read, dtype, is_grouped):
    pairs = pairs_of([9, 20] * 8, patches)
    qkv = torch.randn(len(pairs.slots), 384).to(dtype)
    with patch.object(kernels, "grouped_attention", wraps=grouping.grouped_attention) as grouped:
        found = kernels.attention(qkv, 2, pairs, read)
    assert grouped.called == is_grouped
    torch.testing.assert_close(found, kernels.padded_attention(qkv, 2, pairs, read))
