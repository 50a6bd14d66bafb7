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
from maskmill.analysis.statistics.competition import chance_tails, compete
from maskmill.analysis.statistics.estimates import combine, holm, mean_of

A = [1, 2, 3]
B = [2, 4, 6]


def difference(a, b):
    return combine([(1, mean_of(b)), (-1, mean_of(a))])


def test_the_interval_of_a_mean_matches_scipy():
    assert mean_of(B).interval() == pytest.approx(stats.ttest_1samp(B, 0).confidence_interval())


def test_a_difference_matches_the_welch_test():
    ours = difference(A, B)
    expected = stats.ttest_ind(B, A, equal_var=False)
    assert ours.df == pytest.approx(expected.df)
    assert ours.p == pytest.approx(expected.pvalue)
    assert ours.interval() == pytest.approx(tuple(expected.confidence_interval()))
    assert ours.se == pytest.approx(1.291, abs=1e-3)
    assert ours.df == pytest.approx(2.941, abs=1e-3)
    assert ours.p == pytest.approx(0.221, abs=1e-3)


def test_without_a_spread_there_is_no_p_and_no_interval():
    for estimate in (difference([1, 1], [2, 2]), difference([1], B)):
        assert np.isnan([estimate.p, estimate.p_within(9), *estimate.interval()]).all()


@pytest.mark.parametrize("margin", [0.5, 3, 8])
def test_equivalence_matches_the_tost_of_statsmodels(margin):
    expected = ttost_ind(np.array(B), np.array(A), -margin, margin, usevar="unequal")[0]
    assert difference(A, B).p_within(margin) == pytest.approx(expected)


def test_holm_correction_matches_arithmetic_and_statsmodels():
    assert holm([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])
    p = np.random.default_rng(0).random(20) ** 3
    assert holm(p) == pytest.approx(multipletests(p, method="holm")[1])
    assert holm([np.nan, 0.01]) == pytest.approx([np.nan, 0.02], nan_ok=True)


def test_runs_are_paired_only_if_they_are_ours_and_have_the_same_seeds():
    rows = [
        ("uniform", rate, 0, seed, "task", "metric", value)
        for rate, values in ((0.15, A), (0.6, B))
        for seed, value in enumerate(values)
    ]
    theirs = pd.DataFrame(rows, columns=planted.COLUMNS).assign(split="test")
    ours = theirs.assign(pretrain_run="x")

    def gain(scores):
        return analysis.rate_gain(scores, 0.15, 0.6).iloc[0]

    assert gain(ours)["paired"]
    assert gain(ours)["p"] == pytest.approx(stats.ttest_rel(B, A).pvalue)
    assert not gain(theirs)["paired"]
    assert not gain(ours[1:])["paired"]


def test_competitiveness_counts_wins_and_half_the_ties():
    assert compete([[2], [3]], [[1], [2], [4]]).share == pytest.approx(0.583, abs=1e-3)


def test_the_p_of_competitiveness_matches_the_permutation_test_of_scipy():
    ours = [5, 7, 9]
    theirs = [1, 2, 3, 5, 5, 6, 8, 4]
    expected = stats.mannwhitneyu(
        ours, theirs, alternative="greater", method=stats.PermutationMethod()
    )
    found = compete([[value] for value in ours], [[value] for value in theirs])
    assert found.share * found.pairs == pytest.approx(expected.statistic)
    assert found.p_above == pytest.approx(expected.pvalue)


def test_a_share_known_without_its_runs_gets_the_exact_p():
    expected = stats.mannwhitneyu([11.5, 12.5, 7.5], range(1, 13), alternative="greater")
    assert chance_tails(3, 12, round(expected.statistic / 36, 2))[0] == pytest.approx(
        expected.pvalue
    )


def test_finetunes_of_one_pretrained_model_change_sides_together():
    assert compete([[8, 9], [6, 7]], [[1, 2], [3, 4]]).p_above == pytest.approx(1 / 6)


def noise_of(**options):
    """Return the noise of a grid without effects, whose finetuning noise is 0.5."""
    scores = planted.grid(lambda *_: 0, sd=0.5, measures=planted.MEASURES[:1], **options)
    (noise,) = analysis.noise_parts(scores).itertuples()
    return noise


def test_the_two_noises_are_told_apart():
    noise = noise_of(pretraining=(20, 0.3))
    assert noise.finetuning_sd == pytest.approx(0.5, abs=0.05)
    assert noise.pretraining_sd == pytest.approx(0.3, abs=0.05)


def test_one_pretraining_seed_cannot_measure_pretraining_noise():
    noise = noise_of()
    assert np.isnan(noise.pretraining_sd)
    assert np.isnan(noise.replicate_sd)


def test_one_finetuning_seed_measures_only_the_sum_of_the_noises():
    noise = noise_of(pretraining=(40, 0.3), finetunes=1)
    assert np.isnan(noise.finetuning_sd)
    assert np.isnan(noise.pretraining_sd)
    assert noise.replicate_sd == pytest.approx(np.hypot(0.5, 0.3), abs=0.04)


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
