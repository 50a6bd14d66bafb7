"""Scoring in fp16 with a recheck in fp32 gives fp32's outcomes up to rank 10."""

import copy
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import TINY, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from runs import result, trained

from maskmill.core.errors import Stopped
from maskmill.models.api import Heads
from maskmill.runs import finetune
from maskmill.scoring import engine, half, joint
from maskmill.scoring.half import RankingRule, Recheck
from maskmill.scoring.recall import own_pairs, pairs_by_wording, retrieval_outcomes, within_folds
from maskmill.training import stopping

STUDY = """
datasets: {scenes: {sizes: {train: 200, dev: 10, test: 24}}}
pretrain: {steps: 60, batch_size: 16}
tasks: {pairs: null, questions: null, retrieval: {steps: 40, batch_size: 8, splits: [test]}}
grid: {strategies: [uniform], finetune_seeds: [0]}
"""
# For each ranking, its column of higher items and its other columns.
RANKINGS = {
    "higher": ["tied"],
    "fair_higher": ["fair_tied", "fair_level"],
    "fold_higher": ["fold_tied"],
}


def assert_same_to_rank_10(actual, expected):
    for higher, others in RANKINGS.items():
        can_hit = np.asarray(expected[higher]) < 10
        assert (np.asarray(actual[higher])[~can_hit] >= 10).all()
        for name in (higher, *others):
            assert (np.asarray(actual[name])[can_hit] == np.asarray(expected[name])[can_hit]).all()


def recheck_and_compare(exact, rough, image_of, wording_of):
    """Recheck `rough`, assert that it then has the outcomes of `exact`, and return the facts."""
    own = own_pairs(image_of)
    rules = [
        RankingRule(own),
        RankingRule(pairs_by_wording(image_of, wording_of)),
        RankingRule(own, within_folds(image_of, 10)),
    ]
    recheck = Recheck(rough, rules, np.arange(len(exact)), wording_of)
    while (pairs := recheck.next_pairs()) is not None:
        recheck.patch(pairs, exact[pairs])

    def outcomes_by_side(scores):
        blocks = dict.fromkeys(("image", "text"), lambda: [scores])
        return retrieval_outcomes(blocks, image_of, wording_of, 10)

    actual = outcomes_by_side(recheck.scores)
    expected = outcomes_by_side(exact)
    for side in actual:
        assert_same_to_rank_10(actual[side], expected[side])
    return recheck.facts


@given(st.integers(0, 999), st.sampled_from([0.0, 1.0, 3.0]), st.sampled_from([1, 2, 7]))
def test_any_scores_with_bounded_errors_are_settled(seed, skill, digits):
    random = np.random.default_rng(seed)
    image_of = np.arange(120) // 3
    wording_of = np.unique(random.integers(0, 400, 120), return_inverse=True)[1]
    exact = random.normal(size=(40, 120))
    exact[image_of, wording_of] += skill
    exact = exact.round(digits)  # With few digits, many tie.
    rough = exact + random.uniform(-0.02, 0.02, exact.shape)
    # Captions of one wording get the same scores.
    exact = exact[:, wording_of].astype(np.float32)
    rough = rough[:, wording_of].astype(np.float32)
    facts = recheck_and_compare(exact, rough, image_of, wording_of)
    assert facts["rechecked_pairs"] < facts["pairs"] / 3


def test_a_margin_that_proves_too_narrow_is_widened():
    exact = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
    exact[np.diag_indices(200)] = 9
    rough = exact + np.float32(1e-3)
    # This pair looks like a tie, so it is rechecked, and shows a large error.
    exact[0, 1] = 8.5
    rough[0, 1] = 9
    # This pair looks safely lower than the right one, but is higher.
    exact[2, 3] = 9.1
    rough[2, 3] = 8.7
    facts = recheck_and_compare(exact, rough, np.arange(200), np.arange(200))
    assert facts["widenings"] == 1
    assert facts["largest_error"] == 0.5
    assert facts["margin"] == 2


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A trained model, its Scoring with folds added, and the run's folder."""
    calls = []
    score_split = finetune.score_split

    def recording_score_split(*arguments):
        calls.append(arguments)
        return score_split(*arguments)

    with patch.object(finetune, "score_split", recording_score_split):
        _, runs = trained(tmp_path_factory.mktemp("study"), STUDY, "--half-scoring=on")
    run = next(run for run in runs if "-f0-" in run.name)
    model, scoring = next(call for call in calls if call[1].folder == run)
    return model, replace(scoring, fold_size=12), run


def outcomes(model, scoring, folder, half):
    """Score the split. Return its outcomes as a dict of columns, and its SplitScores."""
    scores = engine.score_split(model, replace(scoring, shards=folder / "test", half=half))
    return scores.outcomes.table.to_pydict(), scores


def test_a_run_records_its_margin(scored):
    facts = result(scored[2])["half_precision"]["test"]
    assert 2 * facts["largest_error"] > 1e-5  # So it really was fp16.
    assert 2 * facts["largest_error"] <= facts["margin"]
    assert facts["pairs"] == 24 * 72
    assert facts["exact_ranks"] == 10
    assert 72 < facts["rechecked_pairs"] < facts["pairs"] / 2


def test_planted_near_ties_and_true_ties_come_out_as_in_fp32(scored, tmp_path):
    model, scoring, _ = scored
    corpus = copy.copy(scoring.corpus)
    numbers = np.unique(corpus.image_rows)
    planted = dict(zip(numbers.tolist(), corpus.images(numbers), strict=True))
    for n in range(0, 20, 2):  # Each gets a twin that differs by one level in a few values.
        twin = planted[numbers[n + 1]] = planted[numbers[n]].copy()
        twin.reshape(-1)[n::200] ^= 1
    planted[numbers[23]] = planted[numbers[22]]
    corpus.images = lambda rows: [planted[row] for row in rows.tolist()]
    corpus.image_identities = lambda rows: np.arange(len(rows)).clip(max=22)
    scoring = replace(scoring, corpus=corpus)

    expected, in_fp32 = outcomes(model, scoring, tmp_path, half=False)
    actual, in_fp16 = outcomes(model, scoring, tmp_path, half=True)
    assert_same_to_rank_10(actual, expected)
    fp16_recalls = [row for row in in_fp16.rows if "medr" not in row["metric"]]
    fp32_recalls = [row for row in in_fp32.rows if "medr" not in row["metric"]]
    assert fp16_recalls == fp32_recalls
    assert max(expected["tied"]) >= 1
    with patch.object(Recheck, "_near_ties", lambda _: ()), pytest.raises(AssertionError):
        assert_same_to_rank_10(outcomes(model, scoring, tmp_path, half=True)[0], expected)


def test_what_overflows_in_fp16_is_scored_in_fp32(scored, tmp_path):
    model = copy.deepcopy(scored[0])
    with torch.no_grad():
        model.transformer.blocks[0].mlp["fc1"].bias[0] = 1e5
        model.transformer.blocks[0].mlp["fc2"].weight[:, 0] *= 1e-5
    actual, in_fp16 = outcomes(model, scored[1], tmp_path, half=True)
    assert in_fp16.half_precision["overflowed_images"] == 24
    assert actual == outcomes(model, scored[1], tmp_path, half=False)[0]


@pytest.mark.parametrize("first_half", [True, False])
def test_a_resumed_scoring_never_mixes_precisions(scored, tmp_path, monkeypatch, first_half):
    model, scoring, _ = scored
    monkeypatch.setattr(joint, "_PAIRS_BETWEEN_CHECKS", 1)
    expected = outcomes(model, scoring, tmp_path / "whole", not first_half)[0]
    real_scores = joint.PairScorer.scores

    def wrong_scores_then_stop(scorer, images):
        stopping.requested.set()
        return real_scores(scorer, images) + 100

    with patch.object(joint.PairScorer, "scores", wrong_scores_then_stop), pytest.raises(Stopped):
        outcomes(model, scoring, tmp_path, first_half)
    stopping.requested.clear()
    assert len(list(tmp_path.glob("test*/begun-*.npy"))) == 1
    assert outcomes(model, scoring, tmp_path, not first_half)[0] == expected


def test_faster_kernels_that_fail_their_trial_are_left_off(scored, capsys):
    _, scoring, _ = scored
    # Scoring has attention of its own in the first block and the last.
    model = tiny_model(Heads(rank=True), replace(TINY, layers=3))
    assert half.accelerated(model, scoring.corpus, None) is model  # A CPU has no FlashAttention.
    assert "failed their trial" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_share_both_passes(scored, tmp_path):
    run = shutil.copytree(scored[2].parents[1], tmp_path / "results") / "runs" / scored[2].name
    (run / "result.json").unlink()
    options = ["--devices=2", "--accelerator=cpu", "--half-scoring=on"]
    subprocess.run([sys.executable, "-m", "maskmill", "train", run, *options], check=True)
    assert result(run)["scores"] == result(scored[2])["scores"]
