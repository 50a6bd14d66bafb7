"""Estimates, corrections and competitiveness, checked against SciPy and statsmodels."""

import itertools

import numpy as np
import pandas as pd
import planted
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import ttost_ind

from maskmill import analysis
from maskmill.analysis.claims.verdicts import Result
from maskmill.analysis.statistics.estimates import holm

A = [1, 2, 3]
B = [2, 4, 6]


def table_of(low, high):
    """Return scores whose values at the two rates are those of the finetuning seeds."""
    rows = [
        ("uniform", rate, 0, seed, "task", "metric", value)
        for rate, values in ((0.15, low), (0.6, high))
        for seed, value in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=planted.COLUMNS).assign(split="test")


def difference(low, high):
    return analysis.compare(table_of(low, high), {"rate": 0.6}, {"rate": 0.15})


def test_the_interval_of_a_mean_matches_scipy():
    (row,) = analysis.cell_means(table_of([], B)).itertuples()
    assert (row.ci_low, row.ci_high) == pytest.approx(stats.ttest_1samp(B, 0).confidence_interval())


def test_a_difference_matches_the_welch_test():
    ours = difference(A, B).estimate
    expected = stats.ttest_ind(B, A, equal_var=False)
    assert ours.df == pytest.approx(expected.df)
    assert ours.p == pytest.approx(expected.pvalue)
    assert ours.interval() == pytest.approx(tuple(expected.confidence_interval()))


def test_without_a_spread_there_is_no_p_and_no_interval():
    for found in (difference([1, 1], [2, 2]), difference([1], B)):
        assert np.isnan([found.p, found.low, found.high, Result.of(found, "equivalent", 9).p]).all()


@pytest.mark.parametrize(("margin", "by"), [(0.5, 0), (3, 0), (8, 0), (3, 2)])
def test_equivalence_matches_the_tost_of_statsmodels(margin, by):
    expected = ttost_ind(np.array(B), np.array(A), by - margin, by + margin, usevar="unequal")[0]
    assert Result.of(difference(A, B), "equivalent", margin, by).p_true == pytest.approx(expected)


def test_holm_correction_matches_arithmetic_and_statsmodels():
    assert holm([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])
    p = np.random.default_rng(0).random(20) ** 3
    assert holm(p) == pytest.approx(multipletests(p, method="holm")[1])
    assert holm([np.nan, 0.01]) == pytest.approx([np.nan, 0.02], nan_ok=True)


def test_runs_are_paired_only_if_they_are_ours_and_have_the_same_seeds():
    theirs = table_of(A, B)
    ours = theirs.assign(pretrain_run="x")

    def gain(scores):
        return analysis.rate_gain(scores, 0.15, 0.6).iloc[0]

    assert gain(ours)["paired"]
    assert gain(ours)["p"] == pytest.approx(stats.ttest_rel(B, A).pvalue)
    assert not gain(theirs)["paired"]
    assert not gain(ours[1:])["paired"]


def test_competitiveness_over_a_grid_equals_counting_pairs():
    scores = planted.grid(planted.story, sd=1, pretraining=(2, 1), measures=planted.MEASURES[:1])
    scores["value"] = scores["value"].round(1)  # Rounding makes ties.
    for row in analysis.competitiveness(scores, "span").itertuples():
        at_rate = scores[scores["rate"] == row.rate]
        is_span = at_rate["strategy"] == "span"
        pairs = itertools.product(at_rate["value"][is_span], at_rate["value"][~is_span])
        wins = [np.sign(span - other) / 2 + 0.5 for span, other in pairs]
        assert row.competitiveness == pytest.approx(np.mean(wins))
        assert row.pairs == len(wins)
