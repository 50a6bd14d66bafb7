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
from hypothesis import given
from hypothesis import strategies as st
from runs import result, trained

from maskmill.errors import Stopped
from maskmill.runs import finetune
from maskmill.scoring import engine, half, joint
from maskmill.scoring.recall import own_pairs, pairs_by_wording, within_folds
from maskmill.scoring.rechecking import Question, Recheck
from maskmill.scoring.tasks import retrieval_outcomes
from maskmill.training import stopping

STUDY = """
datasets: {scenes: {sizes: {train: 200, dev: 10, test: 24}}}
pretrain: {steps: 60, batch_size: 16}
tasks: {pairs: null, questions: null, retrieval: {steps: 40, batch_size: 8, splits: [test]}}
grid: {strategies: [uniform], finetune_seeds: [0]}
"""
RANKINGS = {
    "higher": ["tied"],
    "fair_higher": ["fair_tied", "fair_level"],
    "fold_higher": ["fold_tied"],
}


def assert_same_to_rank_10(found, expected):
    for higher, others in RANKINGS.items():
        is_open = np.asarray(expected[higher]) < 10
        assert (np.asarray(found[higher])[~is_open] >= 10).all()
        for name in (higher, *others):
            assert (np.asarray(found[name])[is_open] == np.asarray(expected[name])[is_open]).all()


def settled(exact, rough, image_of, wording_of):
    own = own_pairs(image_of)
    questions = [Question(own), Question(pairs_by_wording(image_of, wording_of))]
    questions.append(Question(own, within_folds(image_of, 10)))
    recheck = Recheck(rough, questions, np.arange(len(exact)), wording_of)
    while (wanted := recheck.wanted()) is not None:
        recheck.patch(wanted, exact[wanted])
    ours, theirs = (
        retrieval_outcomes(
            dict.fromkeys(("image", "text"), lambda s=s: [s]), image_of, wording_of, 10
        )
        for s in (recheck.scores, exact)
    )
    for side in ours:
        assert_same_to_rank_10(ours[side], theirs[side])
    return recheck.facts


@given(st.integers(0, 999), st.sampled_from([0.0, 1.0, 3.0]), st.sampled_from([1, 2, 7]))
def test_any_scores_with_bounded_errors_are_settled(seed, skill, digits):
    random, image_of = np.random.default_rng(seed), np.arange(120) // 3
    wording_of = np.unique(random.integers(0, 400, 120), return_inverse=True)[1]
    exact = random.normal(size=(40, 120))
    exact[image_of, wording_of] += skill
    exact = exact.round(digits)  # With few digits, many tie.
    rough = exact + random.uniform(-0.02, 0.02, exact.shape)
    facts = settled(
        *(s[:, wording_of].astype(np.float32) for s in (exact, rough)), image_of, wording_of
    )
    assert facts["rechecked_pairs"] < facts["pairs"] / 3


def test_a_margin_that_proves_too_narrow_is_widened():
    exact = np.random.default_rng(0).normal(size=(200, 200)).astype(np.float32)
    exact[np.diag_indices(200)] = 9
    rough = exact + np.float32(1e-3)
    # The first looks like a tie and shows a large error. The second looks safely lower.
    exact[0, 1], rough[0, 1], exact[2, 3], rough[2, 3] = 8.5, 9, 9.1, 8.7
    facts = settled(exact, rough, np.arange(200), np.arange(200))
    assert (facts["widenings"], facts["largest_error"], facts["margin"]) == (1, 0.5, 2)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """A trained model and its scoring, with folds, and the run's folder."""
    seen, own = [], finetune.score_split
    with patch.object(finetune, "score_split", lambda *a: seen.append(a) or own(*a)):
        _, runs = trained(tmp_path_factory.mktemp("study"), STUDY, "--half-scoring=on")
    run = next(run for run in runs if "-f0-" in run.name)
    model, scoring = next(each for each in seen if each[1].folder == run)
    return model, replace(scoring, fold_size=12), run


def outcomes(model, scoring, folder, half):
    found = engine.score_split(model, replace(scoring, shards=folder / "test", half=half))
    return found.outcomes.table.to_pydict(), found


def test_a_run_records_its_margin(scored):
    facts = result(scored[2])["half_precision"]["test"]
    assert 1e-5 < 2 * facts["largest_error"] <= facts["margin"]  # So it really was fp16.
    assert (facts["pairs"], facts["exact_ranks"]) == (24 * 72, 10)
    assert 72 < facts["rechecked_pairs"] < facts["pairs"] / 2


def test_planted_near_ties_and_true_ties_come_out_as_in_fp32(scored, tmp_path):
    model, scoring, _ = scored
    corpus = copy.copy(scoring.corpus)
    numbers = np.unique(corpus.image_rows)
    planted = dict(zip(numbers.tolist(), corpus.images(numbers), strict=True))
    for place in range(0, 20, 2):  # Each gets a twin that differs by one level in a few values.
        twin = planted[numbers[place + 1]] = planted[numbers[place]].copy()
        twin.reshape(-1)[place::200] ^= 1
    planted[numbers[23]] = planted[numbers[22]]
    corpus.images = lambda rows: [planted[row] for row in rows.tolist()]
    corpus.image_identities = lambda rows: np.arange(len(rows)).clip(max=22)
    scoring = replace(scoring, corpus=corpus)

    expected, plain = outcomes(model, scoring, tmp_path, half=False)
    found, ours = outcomes(model, scoring, tmp_path, half=True)
    assert_same_to_rank_10(found, expected)
    recalls = [[r for r in each.rows if "medr" not in r["metric"]] for each in (ours, plain)]
    assert recalls[0] == recalls[1]
    assert max(expected["tied"]) >= 1
    with patch.object(Recheck, "_near_ties", lambda _: ()), pytest.raises(AssertionError):
        assert_same_to_rank_10(outcomes(model, scoring, tmp_path, half=True)[0], expected)


def test_what_overflows_in_fp16_is_scored_in_fp32(scored, tmp_path):
    model = copy.deepcopy(scored[0])
    with torch.no_grad():
        model.transformer.blocks[0].mlp["fc1"].bias[0] = 1e5
        model.transformer.blocks[0].mlp["fc2"].weight[:, 0] *= 1e-5
    found, ours = outcomes(model, scored[1], tmp_path, half=True)
    assert ours.half_precision["overflowed_images"] == 24
    assert found == outcomes(model, scored[1], tmp_path, half=False)[0]


@pytest.mark.parametrize("first_half", [True, False])
def test_a_resumed_scoring_never_mixes_precisions(scored, tmp_path, monkeypatch, first_half):
    model, scoring, _ = scored
    monkeypatch.setattr(joint, "_PAIRS_BETWEEN_CHECKS", 1)
    expected = outcomes(model, scoring, tmp_path / "whole", not first_half)[0]
    own = joint.PairScorer.scores

    def spoilt(scorer, images):
        stopping.requested.set()
        return own(scorer, images) + 100

    with patch.object(joint.PairScorer, "scores", spoilt), pytest.raises(Stopped):
        outcomes(model, scoring, tmp_path, first_half)
    stopping.requested.clear()
    assert len(list(tmp_path.glob("test*/begun-*.npy"))) == 1
    assert outcomes(model, scoring, tmp_path, not first_half)[0] == expected


def test_faster_kernels_that_fail_their_trial_are_left_off(scored, capsys):
    model, scoring, _ = scored
    assert half.accelerated(model, scoring.corpus, None) is model  # A CPU has no FlashAttention.
    assert "failed their trial" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_share_both_passes(scored, tmp_path):
    run = shutil.copytree(scored[2].parents[1], tmp_path / "results") / "runs" / scored[2].name
    (run / "result.json").unlink()
    options = ["--devices=2", "--accelerator=cpu", "--half-scoring=on"]
    subprocess.run([sys.executable, "-m", "maskmill", "train", run, *options], check=True)
    assert result(run)["scores"] == result(scored[2])["scores"]
