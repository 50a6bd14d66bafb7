import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskmill.core.errors import InputError
from maskmill.core.settings import CorruptionSettings
from maskmill.masking import STRATEGIES, Captions, Draws, corrupt, select
from maskmill.masking.captions import class_number
from maskmill.masking.strategies import span_lengths

N = 20_000
RATES = (0.15, 0.30, 0.45, 0.60, 0.75)
FORMS = list(itertools.product(STRATEGIES, (False, True)))


def captions(words, tags=None, groups=None, copies=N, padding=0):
    """Return `copies` of one caption, whose tokens have the word numbers `words`."""

    def framed(values):
        return np.tile([-1, *values, -1] + [-1] * padding, (copies, 1))

    classes = [class_number(tag) for tag in tags or ["X"] * len(words)]
    return Captions(framed(words), framed(classes), framed(groups or words))


def pick(batch, strategy, rate, matched=False, seed=0, epoch=0):
    draws = Draws.keyed(seed, epoch, np.arange(len(batch.word_ids)))
    return select(batch, strategy, rate, draws, matched)


def realised(batch, *arguments):
    """Return the share of maskable tokens that `pick` selects."""
    return pick(batch, *arguments).sum() / batch.maskable.sum()


def test_span_lengths_are_conditioned_on_ten_and_not_clamped_to_it():
    lengths = span_lengths((np.arange(1_000_000) + 0.5) / 1_000_000)
    assert lengths.min() == 1
    assert lengths.max() == 10
    assert (lengths == 1).mean() == pytest.approx(0.2241, abs=1e-4)
    assert (lengths == 10).mean() == pytest.approx(0.0301, abs=1e-4)
    assert lengths.mean() == pytest.approx(3.797, abs=1e-3)


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (8, (44.2, 54.2, 63.9, 73.5, 82.9)),
        (12, (32.8, 46.7, 60.7, 74.5, 81.3)),
        (20, (25.4, 38.6, 52.2, 66.1, 79.6)),
    ],
)
def test_literal_span_overshoots_by_the_known_amounts(n, expected):
    batch = captions(range(n))
    percentages = [100 * realised(batch, "span", rate) for rate in RATES]
    assert percentages == pytest.approx(expected, abs=0.5)


def test_literal_span_on_two_tokens():
    assert realised(captions([0, 1]), "span", 0.15) == pytest.approx(0.694, abs=0.007)


def test_literal_span_selects_early_tokens_less_often():
    by_position = pick(captions(range(12)), "span", 0.15).mean(axis=0)
    assert by_position[1] == pytest.approx(0.11, abs=0.015)
    assert by_position[10] == pytest.approx(0.40, abs=0.02)


@pytest.mark.parametrize("strategy", ["span", "noun_verb"])
def test_a_single_token_is_always_selected_by_the_budgeted_strategies(strategy):
    assert pick(captions([0], copies=200), strategy, 0.01)[:, 1].all()


@pytest.mark.parametrize(
    ("rate", "expected"), [(0.15, {2, 6}), (0.3, {2, 3, 6}), (0.45, {1, 2, 3, 6})]
)
def test_noun_verb_takes_the_classes_in_order(rate, expected):
    tags = ["DET", "ADJ", "NOUN", "VERB", "ADP", "DET", "NOUN", "PUNCT"]
    for row in pick(captions(range(8), tags, copies=50), "noun_verb", rate):
        assert set(np.flatnonzero(row) - 1) == expected


def test_noun_verb_puts_aux_last_and_shuffles_within_a_class():
    batch = captions(range(4), ["AUX", "ADV", "PROPN", "DET"])
    shares = pick(batch, "noun_verb", 0.75).mean(axis=0)
    assert shares[1:5] == pytest.approx([0.5, 1, 1, 0.5], abs=0.015)


def test_the_budget_is_an_exact_ceiling():
    assert 25 * 0.28 > 7
    assert (pick(captions(range(25), copies=5), "noun_verb", 0.28).sum(axis=1) == 7).all()


@pytest.mark.parametrize("strategy", ["uniform", "noun_verb", "span"])
def test_matched_token_units_take_one_of_eight_or_else_two(strategy):
    counts = pick(captions(range(8)), strategy, 0.15, True).sum(axis=1)
    assert set(counts) == {1, 2}
    assert (counts == 1).mean() == pytest.approx(0.8, abs=0.012)


def test_matched_groups_are_picked_alike_whatever_their_size_and_never_both():
    mask = pick(captions(range(4), groups=[0, 1, 1, 1]), "pmi", 0.25, True)
    assert mask[:, 1:5].mean(axis=0) == pytest.approx(0.25, abs=0.012)
    assert not (mask[:, 1] & mask[:, 2]).any()


def test_a_matched_span_is_cut_from_the_right():
    # Of 3 tokens take 1: it is the span's start, which is uniform. Cutting from the left is not.
    shares = pick(captions(range(3)), "span", 1 / 3, True).mean(axis=0)
    assert shares[1:4] == pytest.approx(1 / 3, abs=0.012)


def test_matched_spans_are_mostly_contiguous():
    mask = pick(captions(range(20)), "span", 0.1, True)
    assert (mask[:, 1:] & mask[:, :-1]).any(axis=1).mean() > 0.7


@pytest.mark.parametrize(("strategy", "matched"), FORMS)
@pytest.mark.parametrize("rate", [0.15, 0.6])
def test_the_realised_rate_is_nominal_but_for_literal_span_and_noun_verb(strategy, matched, rate):
    batch = captions([0, 1, 1, 1, 2, 3, 4], groups=[0, 1, 1, 1, 1, 2, 2])
    if not matched and strategy in ("span", "noun_verb"):
        assert realised(batch, strategy, rate) > rate + 0.1
    else:
        assert realised(batch, strategy, rate, matched) == pytest.approx(rate, abs=0.008)


@pytest.mark.parametrize(("strategy", "together"), [("whole_word", [2, 3]), ("pmi", [2, 3, 4])])
def test_units_are_picked_whole_and_independently(strategy, together):
    mask = pick(captions([0, 1, 1, 2, 3], groups=[0, 1, 1, 1, 2]), strategy, 0.6)
    assert (mask[:, together] == mask[:, [2]]).all()
    assert (mask[:, 1] & mask[:, 5]).mean() == pytest.approx(0.36, abs=0.015)


def test_uniform_splits_words_and_may_select_nothing():
    mask = pick(captions([0, 0, 1, 2]), "uniform", 0.15)
    assert (mask[:, 1] & mask[:, 2]).mean() == pytest.approx(0.15**2, abs=0.005)
    assert (~mask.any(axis=1)).mean() == pytest.approx(0.85**4, abs=0.015)


@given(
    st.sampled_from(FORMS),
    st.lists(st.booleans(), max_size=38),
    st.floats(0, 1),
    st.integers(0, 2**31 - 1),
)
def test_a_mask_spares_special_tokens_and_ignores_padding_and_its_batch(
    form, begins_word, rate, seed
):
    strategy, matched = form
    words = np.cumsum([0, *begins_word[1:]]).tolist()[: len(begins_word)]
    tight = captions(words, copies=6)
    padded = captions(words, copies=6, padding=7)
    mask = pick(tight, strategy, rate, matched, seed)
    wide = pick(padded, strategy, rate, matched, seed)
    alone = select(captions(words, copies=1), strategy, rate, Draws.keyed(seed, 0, [4]), matched)
    assert not wide[~padded.maskable].any()
    assert (wide[:, : mask.shape[1]] == mask).all()
    assert (alone[0] == mask[4]).all()
    assert not pick(padded, strategy, 0, matched, seed).any()
    assert (pick(padded, strategy, 1, matched, seed) == padded.maskable).all()


@pytest.mark.parametrize(("strategy", "matched"), FORMS)
def test_captions_of_other_lengths_in_the_batch_change_nothing(strategy, matched):
    rows = [captions(range(n), copies=1, padding=12 - n) for n in (3, 12, 0, 7)]
    fields = zip(*(vars(row).values() for row in rows), strict=True)
    mixed = Captions(*(np.vstack(arrays) for arrays in fields))
    together = pick(mixed, strategy, 0.4, matched)
    for n, row in enumerate(rows):
        assert (select(row, strategy, 0.4, Draws.keyed(0, 0, [n]), matched) == together[n]).all()


def test_masks_change_with_the_seed_the_epoch_and_the_example():
    batch = captions(range(30), copies=4)
    masks = [pick(batch, "uniform", 0.5, seed=s, epoch=e) for s in (0, 1) for e in (0, 1)]
    assert len({row.tobytes() for mask in masks for row in mask}) == 16


def test_the_mixer_is_splitmix64():
    from maskmill.masking.draws import _mix

    # The generator's published first outputs from the state 1234567.
    outputs = _mix(np.array([1234567], np.uint64), [0, 1]).tolist()
    assert outputs == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize(("rate", "hint"), [(60, "0.6"), (-0.1, "0"), (float("nan"), "0")])
def test_a_rate_outside_0_to_1_is_refused(rate, hint):
    with pytest.raises(InputError, match=f"Did you mean {hint}"):
        pick(captions([0], copies=1), "uniform", rate)


def corrupted(shares):
    """Corrupt 8 of 10 tokens with id 7, and return those 8. [MASK] is 4, and random ids 100-109."""
    ids = np.full((N, 10), 7)
    selected = np.tile(np.arange(10) < 8, (N, 1))
    out = corrupt(ids, selected, Draws.keyed(0, 0, np.arange(N)), 4, np.arange(100, 110), shares)
    assert (ids == 7).all()
    assert (out[~selected] == 7).all()
    return out[:, :8]


def test_corruption_is_80_10_10_and_drawn_per_token():
    out = corrupted(CorruptionSettings())
    shares = [(out == 4).mean(), (out >= 100).mean(), (out == 7).mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.004)
    assert set(out[out >= 100]) == set(range(100, 110))
    assert ((out[:, 0] == 4) & (out[:, 1] == 4)).mean() == pytest.approx(0.64, abs=0.015)


def test_mask_only_corruption():
    assert (corrupted(CorruptionSettings(1, 0, 0)) == 4).all()


@pytest.mark.parametrize("rate", [0, 0.15, 0.6, 1])
def test_spans_as_bits_are_the_spans_of_a_wide_batch(rate):
    lengths = np.arange(63).repeat(5)[:, None]
    draws = Draws.keyed(0, 0, np.arange(315))
    words = np.where(np.arange(70) < lengths, np.arange(70), -1)
    narrow = select(Captions(words[:, :62]), "span", rate, draws)
    wide = select(Captions(words), "span", rate, draws)
    assert (narrow == wide[:, :62]).all()
