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

from maskmill.core.errors import InputError, suggest
from maskmill.masking.captions import Captions, per_token
from maskmill.masking.draws import Draws

Counts = NDArray[np.int64]  # (batch,): one number per caption
Picked = NDArray[np.bool_]  # (batch, tokens), with a column for each token or each unit
StrategyFunction = Callable[[Captions, float, Draws], ArrayLike]  # a user's own strategy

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
        """The number of units in each caption, of shape (batch,)."""
        return self.ids.max(axis=1, initial=-1).astype(np.int64) + 1

    @property
    def exists(self) -> Picked:
        """A mask of shape (batch, tokens). Column j is True if the caption has a unit j."""
        return np.arange(self.ids.shape[1]) < self.counts[:, None]


def span_lengths(draws: NDArray[np.float64]) -> NDArray[np.int16]:
    """Turn uniform draws on [0, 1) into span lengths from 1 to 10, of the same shape."""
    thresholds = _SPAN_CDF.reshape(-1, *[1] * draws.ndim)
    return 1 + (draws >= thresholds).sum(axis=0, dtype=np.int16)


def _ceil_budget(counts: Counts, rate: float) -> Counts:
    """Return ceil(count * rate) for each caption: how many of its units to pick."""
    # The arithmetic is exact, because in floats 25 * 0.28 exceeds 7.
    numerator, denominator = Fraction(str(rate)).as_integer_ratio()
    budget_by_count = [-(-n * numerator // denominator) for n in range(counts.max(initial=0) + 1)]
    return np.array(budget_by_count)[counts]


def _pick_first(units: Units, order: NDArray, budget: Counts) -> Picked:
    """Pick each caption's `budget` units with the lowest `order`, leftmost first among equals."""
    by_order = np.argsort(np.where(units.exists, order, np.inf), axis=1, kind="stable")
    picked = np.empty(order.shape, bool)
    picked[np.arange(len(order))[:, None], by_order] = np.arange(order.shape[1]) < budget[:, None]
    return picked


def _random_order(units: Units, budget: Counts | None = None) -> NDArray[np.float64]:
    """Return a uniform sort key on [0, 1) for each unit, of shape (batch, tokens)."""
    return units.draws.uniform("unit", units.ids.shape[1])


def _class_order(units: Units, budget: Counts) -> NDArray[np.float64]:
    """Return sort keys that put units in the order of WORD_CLASSES, shuffled within a class."""
    if units.captions.classes is None:
        raise InputError("noun_verb needs each token's word class: give Captions its `classes`.")
    order = _random_order(units)
    rows, columns = np.nonzero(units.ids >= 0)
    order[rows, units.ids[rows, columns]] += units.captions.classes[rows, columns]
    return order


def _draw_spans(units: Units, rows: Counts, drawn: int) -> tuple[Counts, Counts]:
    """Draw the next spans for the captions in `rows`, which have had `drawn` spans so far.

    Returns the starts and the (exclusive) ends, each of shape (_SPANS_AT_ONCE, len(rows)).
    """
    columns = 2 * np.arange(drawn, drawn + _SPANS_AT_ONCE)[:, None]  # A span takes two draws.
    counts = units.counts[rows]
    start_draws, length_draws = units.draws.uniform_at(
        "span", rows, np.stack([columns, columns + 1])
    )
    start = (start_draws * counts).astype(np.int64)
    return start, np.minimum(start + span_lengths(length_draws), counts)


def _span_order(units: Units, budget: Counts) -> NDArray[np.float64]:
    """Draw spans until each caption has `budget` tokens covered.

    Returns (batch, tokens): the number of the first span that covers each token, or infinity.
    """
    columns = np.arange(units.ids.shape[1], dtype=np.int16)
    never = np.iinfo(np.int16).max  # the span number of a token that is not covered
    rows = np.flatnonzero(budget > 0)  # the captions that need more spans
    drawn = 0
    first_span = np.full(units.ids.shape, never, np.int16)
    while rows.size:  # Several spans are drawn at a time. Those past the budget are dropped below.
        start, end = (edge.astype(np.int16) for edge in _draw_spans(units, rows, drawn))
        outside = (columns < start[..., None]) | (columns >= end[..., None])
        numbers = np.arange(drawn, drawn + _SPANS_AT_ONCE, dtype=np.int16)
        drawn += _SPANS_AT_ONCE
        # Multiplying is a fast np.where(outside, never, numbers).
        earliest = np.maximum(numbers[:, None, None], outside * np.int16(never)).min(axis=0)
        earliest = np.minimum(first_span[rows], earliest)
        first_span[rows] = earliest
        rows = rows[(earliest < never).sum(axis=1) < budget[rows]]
    # Column b holds the span that brought the covered tokens up to b, and column 0 holds -1.
    span_by_count = np.pad(np.sort(first_span, axis=1), ((0, 0), (1, 0)), constant_values=-1)
    last_span = np.take_along_axis(span_by_count, budget[:, None], axis=1)
    return np.where(first_span <= last_span, first_span, np.inf)


def _pick_independently(units: Units, rate: float) -> Picked:
    """Pick each unit with probability `rate`."""
    return _random_order(units) < rate


def _pick_by_class(units: Units, rate: float) -> Picked:
    """Pick ceil(tokens * rate) tokens of each caption, in the order of WORD_CLASSES."""
    budget = _ceil_budget(units.counts, rate)
    return _pick_first(units, _class_order(units, budget), budget)


def _pick_whole_spans(units: Units, rate: float) -> Picked:
    """Pick whole spans until at least ceil(tokens * rate) tokens of each caption are covered."""
    budget = _ceil_budget(units.counts, rate)
    width = units.ids.shape[1]
    if width > 62:
        return np.isfinite(_span_order(units, budget))
    # This gives the same result faster, with a caption's tokens as the bits of one integer.
    covered = np.zeros(len(budget), np.int64)
    rows = np.flatnonzero(budget > 0)
    drawn = 0
    while rows.size:
        start, end = _draw_spans(units, rows, drawn)
        unions = np.bitwise_or.accumulate((1 << end) - (1 << start)) | covered[rows]
        spans_below_budget = (np.bitwise_count(unions) < budget[rows]).sum(axis=0)
        covered[rows] = unions[
            np.minimum(spans_below_budget, _SPANS_AT_ONCE - 1), np.arange(len(rows))
        ]
        rows = rows[spans_below_budget == _SPANS_AT_ONCE]
        drawn = drawn + _SPANS_AT_ONCE
    bits = covered.astype("<i8").view(np.uint8).reshape(-1, 8)
    return np.unpackbits(bits, axis=1, count=width, bitorder="little").view(bool)


def _group_ids(captions: Captions) -> NDArray[np.integer]:
    if captions.group_ids is None:
        raise InputError("pmi needs each token's PMI group: give Captions its `group_ids`.")
    return captions.group_ids


@dataclass(frozen=True)
class Strategy:
    """A masking strategy: its units, and how it picks them in each of the two forms."""

    unit_ids: Callable[[Captions], NDArray[np.integer]]  # gives each token's unit number, or -1
    literal: Callable[[Units, float], Picked]  # the literal form: picks units at a rate
    # The rate-matched form: gives each unit a sort key, lowest first, for a budget of units.
    order: Callable[[Units, Counts], NDArray[np.float64]]
    needs_classes: bool = False  # whether it reads `Captions.classes`
    needs_groups: bool = False  # whether it reads `Captions.group_ids`
    overshoots: bool = False  # whether the literal form selects more than the rate


STRATEGIES = {
    "uniform": Strategy(lambda c: c.token_numbers, _pick_independently, _random_order),
    "whole_word": Strategy(lambda c: c.word_ids, _pick_independently, _random_order),
    "noun_verb": Strategy(
        lambda c: c.token_numbers, _pick_by_class, _class_order, needs_classes=True, overshoots=True
    ),
    "span": Strategy(lambda c: c.token_numbers, _pick_whole_spans, _span_order, overshoots=True),
    "pmi": Strategy(_group_ids, _pick_independently, _random_order, needs_groups=True),
}


def _call_and_check(
    function: StrategyFunction, captions: Captions, rate: float, draws: Draws
) -> Picked:
    """Call a user's strategy on a copy of the captions, and refuse an invalid selection."""
    returned = function(copy.deepcopy(captions), rate, draws)
    name = getattr(function, "__name__", function)
    try:
        selected = np.asarray(returned)
    except ValueError:
        raise InputError(f"{name} returned rows of unequal length. Return one array.") from None
    if selected.shape != captions.word_ids.shape or selected.dtype != bool:
        description = "None" if returned is None else f"{selected.dtype} of shape {selected.shape}"
        raise InputError(
            f"{name} returned {description}. Return booleans of shape {captions.word_ids.shape}, "
            "which is that of captions.maskable."
        )
    if (selected & ~captions.maskable).any():
        raise InputError(
            f"{name} selected a special token: [CLS], [SEP] or padding. Return "
            "`selected & captions.maskable`."
        )
    return selected


def _own_strategy(function: StrategyFunction, rate: float) -> Strategy:
    """Wrap a user's function as a Strategy whose units are tokens.

    In the rate-matched order, the tokens that the function selects come before all others. Within
    each of those two sets, words come in random order.
    """

    def selected_tokens(units: Units, rate: float) -> Picked:
        return _call_and_check(function, units.captions, rate, units.draws)

    def by_unit(units: Units, values: NDArray) -> NDArray:
        """Move the values of maskable tokens to the front, so that column j is unit j."""
        maskable_first = np.argsort(~units.captions.maskable, axis=1, kind="stable")
        return np.take_along_axis(values, maskable_first, axis=1)

    def literal(units: Units, rate: float) -> Picked:
        return by_unit(units, selected_tokens(units, rate))

    def order(units: Units, budget: Counts) -> NDArray[np.float64]:
        word_order = units.draws.per_unit("matched words", units.captions.word_ids)
        # The draws are below 1, so adding 1 puts the unselected tokens last.
        return by_unit(units, word_order + ~selected_tokens(units, rate))

    return Strategy(lambda captions: captions.token_numbers, literal, order)


def find_strategy(name: str) -> Strategy:
    """Return the built-in strategy `name`, or raise an InputError that lists the valid ones."""
    if name not in STRATEGIES:
        raise InputError(f"{name!r} is not a masking strategy. {suggest(name, STRATEGIES)}")
    return STRATEGIES[name]


def check_rate(rate: float) -> float:
    """Return `rate`, or raise an InputError if it is not from 0 to 1."""
    if not 0 <= rate <= 1:
        if 1 < rate <= 100:  # It is probably a percentage.
            nearest = rate / 100
        elif rate > 100:
            nearest = 1.0
        else:
            nearest = 0.0
        raise InputError(f"{rate:g} is not a rate from 0 to 1. Did you mean {nearest:g}?")
    return rate


def select(
    captions: Captions,
    strategy: str | StrategyFunction,
    rate: float,
    draws: Draws,
    matched: bool = False,
) -> Picked:
    """Return (batch, tokens), True at the tokens to predict. A caption may have none.

    strategy: a name in STRATEGIES, or a function of (captions, rate, draws) that returns a mask.
    rate: from 0 to 1.
    matched: use the rate-matched form, in which every caption's expected share of selected tokens
        is `rate`.
    """
    chosen = find_strategy(strategy) if isinstance(strategy, str) else _own_strategy(strategy, rate)
    check_rate(rate)
    units = Units(captions, chosen.unit_ids(captions), draws)
    if matched:
        budget = np.floor(units.counts * rate + draws.uniform("budget", 1)[:, 0]).astype(np.int64)
        budget = np.minimum(budget, units.counts)
        picked = _pick_first(units, chosen.order(units, budget), budget)
    else:
        picked = chosen.literal(units, rate)
    return per_token(picked, units.ids, fill=False)
