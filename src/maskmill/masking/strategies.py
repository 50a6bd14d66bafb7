"""The five strategies of Uniform Masking, section 2.3, each literal and rate-matched.

A strategy cuts a caption into units (tokens, words or PMI groups), and picks units. The literal
form follows the paper's wording. The rate-matched form puts a caption's m units in the
strategy's order and takes the first floor(m * rate + u), with u uniform on [0, 1), so that the
expected share of masked tokens is the rate for every caption.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskmill.errors import InputError, suggest
from maskmill.masking.captions import Captions, per_token
from maskmill.masking.draws import Draws

Counts = NDArray[np.int64]
Picked = NDArray[np.bool_]
Function = Callable[[Captions, float, Draws], ArrayLike]  # a user's own strategy

MATCHED_SUFFIX = "_matched"
NO_MLM = "no_mlm"  # the arm that masks nothing
# Lengths 1 to 10 follow a geometric law (p = 0.2) conditioned on that range, not clamped to it.
_SPAN_WEIGHTS = 0.8 ** np.arange(10)
_SPANS_AT_ONCE = 8
_SPAN_CDF = _SPAN_WEIGHTS.cumsum()[:-1] / _SPAN_WEIGHTS.sum()


@dataclass(frozen=True)
class Units:
    """A batch of captions, cut into units."""

    captions: Captions
    ids: NDArray[np.integer]  # (batch, tokens): each token's unit number, or -1
    draws: Draws

    @cached_property
    def counts(self) -> Counts:
        return self.ids.max(axis=1, initial=-1).astype(np.int64) + 1

    @property
    def exists(self) -> Picked:
        """(batch, tokens): column j is True where the caption has a unit j."""
        return np.arange(self.ids.shape[1]) < self.counts[:, None]


def span_lengths(draws: NDArray[np.float64]) -> NDArray[np.int16]:
    return 1 + (draws >= _SPAN_CDF.reshape(-1, *[1] * draws.ndim)).sum(axis=0, dtype=np.int16)


def _ceil(counts: Counts, rate: float) -> Counts:
    # Exact, because in floats 25 * 0.28 exceeds 7.
    exact = Fraction(str(rate))
    top, bottom = exact.as_integer_ratio()
    return np.array([-(-n * top // bottom) for n in range(counts.max(initial=0) + 1)])[counts]


def _first(units: Units, order: NDArray, budget: Counts) -> Picked:
    """The `budget` units that come first in `order`, leftmost first among equals."""
    by_order = np.argsort(np.where(units.exists, order, np.inf), axis=1, kind="stable")
    picked = np.empty(order.shape, bool)
    picked[np.arange(len(order))[:, None], by_order] = np.arange(order.shape[1]) < budget[:, None]
    return picked


def _random_order(units: Units, budget: Counts | None = None) -> NDArray[np.float64]:
    return units.draws.uniform("unit", units.ids.shape[1])


def _class_order(units: Units, budget: Counts) -> NDArray[np.float64]:
    if units.captions.classes is None:
        raise InputError("noun_verb needs each token's word class: give Captions its `classes`.")
    order = _random_order(units)
    rows, columns = np.nonzero(units.ids >= 0)
    order[rows, units.ids[rows, columns]] += units.captions.classes[rows, columns]
    return order


def _spans(units: Units, rows: Counts, drawn: int) -> tuple[Counts, Counts]:
    """(_SPANS_AT_ONCE, rows): the starts and ends of these captions' next spans."""
    columns, counts = 2 * np.arange(drawn, drawn + _SPANS_AT_ONCE)[:, None], units.counts[rows]
    places, lengths = units.draws.uniform_at("span", rows, np.stack([columns, columns + 1]))
    start = (places * counts).astype(np.int64)
    return start, np.minimum(start + span_lengths(lengths), counts)


def _span_order(units: Units, budget: Counts) -> NDArray[np.float64]:
    """Draw spans until `budget` tokens are covered. Give each token its first span's number."""
    columns = np.arange(units.ids.shape[1], dtype=np.int16)
    never, rows, drawn = np.iinfo(np.int16).max, np.flatnonzero(budget > 0), 0
    first = np.full(units.ids.shape, never, np.int16)
    while rows.size:  # Several spans at a time, and those past the budget are dropped below.
        start, end = (edge.astype(np.int16) for edge in _spans(units, rows, drawn))
        outside = (columns < start[..., None]) | (columns >= end[..., None])
        numbers = np.arange(drawn, drawn := drawn + _SPANS_AT_ONCE, dtype=np.int16)
        covered = np.maximum(numbers[:, None, None], outside * np.int16(never)).min(axis=0)
        first[rows] = covered = np.minimum(first[rows], covered)
        rows = rows[(covered < never).sum(axis=1) < budget[rows]]
    in_turn = np.pad(np.sort(first, axis=1), ((0, 0), (1, 0)), constant_values=-1)
    return np.where(first <= np.take_along_axis(in_turn, budget[:, None], axis=1), first, np.inf)


def _independently(units: Units, rate: float) -> Picked:
    return _random_order(units) < rate


def _by_class(units: Units, rate: float) -> Picked:
    budget = _ceil(units.counts, rate)
    return _first(units, _class_order(units, budget), budget)


def _whole_spans(units: Units, rate: float) -> Picked:
    budget, width = _ceil(units.counts, rate), units.ids.shape[1]
    if width > 62:
        return np.isfinite(_span_order(units, budget))
    # The same, and faster, with a caption's tokens as the bits of one number.
    covered, rows, drawn = np.zeros(len(budget), np.int64), np.flatnonzero(budget > 0), 0
    while rows.size:
        start, end = _spans(units, rows, drawn)
        unions = np.bitwise_or.accumulate((1 << end) - (1 << start)) | covered[rows]
        short = (np.bitwise_count(unions) < budget[rows]).sum(axis=0)
        covered[rows] = unions[np.minimum(short, _SPANS_AT_ONCE - 1), np.arange(len(rows))]
        rows, drawn = rows[short == _SPANS_AT_ONCE], drawn + _SPANS_AT_ONCE
    bits = covered.astype("<i8").view(np.uint8).reshape(-1, 8)
    return np.unpackbits(bits, axis=1, count=width, bitorder="little").view(bool)


def _groups(captions: Captions) -> NDArray[np.integer]:
    if captions.group_ids is None:
        raise InputError("pmi needs each token's PMI group: give Captions its `group_ids`.")
    return captions.group_ids


@dataclass(frozen=True)
class Strategy:
    unit_ids: Callable[[Captions], NDArray[np.integer]]
    literal: Callable[[Units, float], Picked]
    order: Callable[[Units, Counts], NDArray[np.float64]]
    needs_classes: bool = False
    needs_groups: bool = False


STRATEGIES = {
    "uniform": Strategy(lambda c: c.token_numbers, _independently, _random_order),
    "whole_word": Strategy(lambda c: c.word_ids, _independently, _random_order),
    "noun_verb": Strategy(lambda c: c.token_numbers, _by_class, _class_order, needs_classes=True),
    "span": Strategy(lambda c: c.token_numbers, _whole_spans, _span_order),
    "pmi": Strategy(_groups, _independently, _random_order, needs_groups=True),
}


def _checked(function: Function, captions: Captions, rate: float, draws: Draws) -> Picked:
    given = function(copy.deepcopy(captions), rate, draws)
    name = getattr(function, "__name__", function)
    try:
        selected = np.asarray(given)
    except ValueError:
        raise InputError(f"{name} returned rows of unequal length. Return one array.") from None
    if selected.shape != captions.word_ids.shape or selected.dtype != bool:
        found = "None" if given is None else f"{selected.dtype} of shape {selected.shape}"
        raise InputError(
            f"{name} returned {found}. Return booleans of shape {captions.word_ids.shape}, "
            "which is that of captions.maskable."
        )
    if (selected & ~captions.maskable).any():
        raise InputError(
            f"{name} selected a special token: [CLS], [SEP] or padding. Return "
            "`selected & captions.maskable`."
        )
    return selected


def _own(function: Function, rate: float) -> Strategy:
    """Its order has the tokens that it selects first. Within both parts, words come at random."""

    def picked(units: Units, rate: float) -> Picked:
        return _checked(function, units.captions, rate, units.draws)

    def by_unit(units: Units, values: NDArray) -> NDArray:
        first = np.argsort(~units.captions.maskable, axis=1, kind="stable")
        return np.take_along_axis(values, first, axis=1)

    def order(units: Units, budget: Counts) -> NDArray[np.float64]:
        chance = units.draws.per_unit("matched words", units.captions.word_ids)
        return by_unit(units, chance + ~picked(units, rate))

    return Strategy(lambda c: c.token_numbers, lambda u, r: by_unit(u, picked(u, r)), order)


def find_strategy(name: str) -> Strategy:
    if name not in STRATEGIES:
        raise InputError(f"{name!r} is not a masking strategy. {suggest(name, STRATEGIES)}")
    return STRATEGIES[name]


def check_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        nearest = rate / 100 if 1 < rate <= 100 else float(rate > 1)
        raise InputError(f"{rate:g} is not a rate from 0 to 1. Did you mean {nearest:g}?")
    return rate


def select(
    captions: Captions, strategy: str | Function, rate: float, draws: Draws, matched: bool = False
) -> Picked:
    """(batch, tokens), True at the tokens to predict. A caption may have none."""
    chosen = find_strategy(strategy) if isinstance(strategy, str) else _own(strategy, rate)
    check_rate(rate)
    units = Units(captions, chosen.unit_ids(captions), draws)
    if matched:
        budget = np.floor(units.counts * rate + draws.uniform("budget", 1)[:, 0]).astype(np.int64)
        budget = np.minimum(budget, units.counts)
        picked = _first(units, chosen.order(units, budget), budget)
    else:
        picked = chosen.literal(units, rate)
    return per_token(picked, units.ids, fill=False)
