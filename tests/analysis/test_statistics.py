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

A, B = [1, 2, 3], [2, 4, 6]


def difference(a, b):
    return combine([(1, mean_of(b)), (-1, mean_of(a))])


def test_a_mean_s_interval_is_scipy_s():
    assert mean_of(B).interval() == pytest.approx(stats.ttest_1samp(B, 0).confidence_interval())


def test_a_difference_is_welch_s():
    ours, theirs = difference(A, B), stats.ttest_ind(B, A, equal_var=False)
    assert (ours.df, ours.p, *ours.interval()) == pytest.approx(
        (theirs.df, theirs.pvalue, *theirs.confidence_interval())
    )
    assert (ours.se, ours.df, ours.p) == pytest.approx((1.291, 2.941, 0.221), abs=1e-3)


def test_without_a_spread_there_is_no_p_and_no_interval():
    for estimate in (difference([1, 1], [2, 2]), difference([1], B)):
        assert np.isnan([estimate.p, estimate.p_within(9), *estimate.interval()]).all()


@pytest.mark.parametrize("margin", [0.5, 3, 8])
def test_equivalence_is_statsmodels_tost(margin):
    expected = ttost_ind(np.array(B), np.array(A), -margin, margin, usevar="unequal")[0]
    assert difference(A, B).p_within(margin) == pytest.approx(expected)


def test_holm():
    assert holm([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])
    p = np.random.default_rng(0).random(20) ** 3
    assert holm(p) == pytest.approx(multipletests(p, method="holm")[1])
    assert holm([np.nan, 0.01]) == pytest.approx([np.nan, 0.02], nan_ok=True)


def test_runs_are_paired_only_if_they_are_ours_and_have_the_same_seeds():
    rows = [
        ("uniform", r, 0, n, "t", "m", v)
        for r, vs in ((0.15, A), (0.6, B))
        for n, v in enumerate(vs)
    ]
    theirs = pd.DataFrame(rows, columns=planted.COLUMNS).assign(split="test")
    ours = theirs.assign(pretrain_run="x")
    found = [analysis.rate_gain(s, 0.15, 0.6).iloc[0] for s in (ours, theirs, ours[1:])]
    assert [gain["paired"] for gain in found] == [True, False, False]
    assert found[0]["p"] == pytest.approx(stats.ttest_rel(B, A).pvalue)


def test_competitiveness_counts_wins_and_half_the_ties():
    assert compete([[2], [3]], [[1], [2], [4]]).share == pytest.approx(0.583, abs=1e-3)


def test_its_p_is_that_of_scipy_s_permutation_test():
    ours, theirs = [5, 7, 9], [1, 2, 3, 5, 5, 6, 8, 4]
    expected = stats.mannwhitneyu(
        ours, theirs, alternative="greater", method=stats.PermutationMethod()
    )
    found = compete([[v] for v in ours], [[v] for v in theirs])
    assert (found.share * found.pairs, found.p_above) == pytest.approx(tuple(expected))


def test_a_share_known_without_its_runs_gets_the_exact_p():
    expected = stats.mannwhitneyu([11.5, 12.5, 7.5], range(1, 13), alternative="greater")
    assert chance_tails(3, 12, round(expected.statistic / 36, 2))[0] == pytest.approx(
        expected.pvalue
    )


def test_finetunes_of_one_pretrained_model_change_sides_together():
    assert compete([[8, 9], [6, 7]], [[1, 2], [3, 4]]).p_above == pytest.approx(1 / 6)


def test_the_two_noises_are_told_apart():
    options = {"sd": 0.5, "measures": planted.MEASURES[:1]}
    (both,) = analysis.noise_parts(
        planted.grid(lambda *_: 0, pretraining=(20, 0.3), **options)
    ).itertuples()
    assert (both.finetuning_sd, both.pretraining_sd) == pytest.approx((0.5, 0.3), abs=0.05)
    (one,) = analysis.noise_parts(planted.grid(lambda *_: 0, **options)).itertuples()
    assert np.isnan([one.pretraining_sd, one.replicate_sd]).all()
    (mixed,) = analysis.noise_parts(
        planted.grid(lambda *_: 0, pretraining=(40, 0.3), finetunes=1, **options)
    ).itertuples()
    assert np.isnan([mixed.finetuning_sd, mixed.pretraining_sd]).all()
    assert mixed.replicate_sd == pytest.approx(np.hypot(0.5, 0.3), abs=0.04)


def test_competitiveness_over_a_grid_equals_counting_pairs():
    scores = planted.grid(planted.story, sd=1, pretraining=(2, 1), measures=planted.MEASURES[:1])
    scores["value"] = scores["value"].round(1)
    for row in analysis.competitiveness(scores, "span").itertuples():
        at = scores[scores["rate"] == row.rate]
        sides = (at[(at["strategy"] == "span") == own]["value"] for own in (True, False))
        outcomes = [np.sign(a - b) / 2 + 0.5 for a, b in itertools.product(*sides)]
        assert (row.competitiveness, row.pairs) == pytest.approx((np.mean(outcomes), len(outcomes)))
