"""Recalls, accuracies and their baselines, against their definitions."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from outcomes import outcomes_of, retrieved, values_of

from maskmill.core.errors import MaskmillError
from maskmill.data.text.answers import answer_classes, answer_score, normalise, soft_targets
from maskmill.scoring.classify import statement_outcomes
from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import Outcomes
from maskmill.scoring.queries import wordings
from maskmill.scoring.recall import retrieval_ranks


def ranks(scores, image_of, blocks=1):
    scores = np.array(scores, np.float32)
    return retrieval_ranks(lambda: np.array_split(scores, blocks), np.array(image_of))


def test_any_own_caption_counts_and_a_tie_gets_its_share():
    scores = [[9, 1, 1, 1, 1, 2, 2, 2, 2, 2], [0, 3, 3, 0, 1, 3, 3, 3, 2, 0]]
    metrics = values_of(retrieved(np.array(scores), np.repeat([0, 1], 5)))
    assert metrics["text_r1"] == pytest.approx(100 * (1 + 3 / 5) / 2)
    assert metrics["text_r5"] == 100
    assert metrics["image_r1"] == pytest.approx(60)  # Five hits, and two ties.


def _orders(is_right):
    """Yield each way to place the right items among the tied ones."""
    for places in itertools.combinations(range(len(is_right)), is_right.sum()):
        yield tuple(place in places for place in range(len(is_right)))


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_ranks_in_blocks_equal_their_definition(seed, blocks):
    rng = np.random.default_rng(seed)
    image_of = rng.permutation([*range(6), *rng.integers(0, 6, 9)])
    scores = rng.integers(0, 4, (6, 15))
    by_side = ranks(scores, image_of, blocks)
    for caption, image in enumerate(image_of):
        rivals = np.delete(scores[:, caption], image)
        own = scores[image, caption]
        assert by_side["image"][caption] == 1 + (rivals > own).sum() + (rivals == own).sum() / 2
    for image, row in enumerate(scores):
        own = image_of == image
        tied = own[row == row[own].max()]
        first = np.mean([order.index(True) for order in _orders(tied)])
        assert by_side["text"][image] == pytest.approx(1 + (row > row[own].max()).sum() + first)


def test_a_nan_score_is_an_error():
    with pytest.raises(MaskmillError, match="not finite"):
        ranks([[np.nan, 0], [0, 1]], [0, 1])


def test_chance_is_what_random_scores_get():
    rng = np.random.default_rng(0)
    image_of = np.repeat(np.arange(20), [2, 5] * 10)
    wording_of = rng.integers(0, 50, 70)
    trials = [scores_of(retrieved(rng.random((20, 70)), image_of, wording_of)) for _ in range(300)]
    for rows in zip(*trials, strict=True):
        if "baseline" in rows[0]:
            mean = np.mean([row["value"] for row in rows])
            assert mean == pytest.approx(rows[0]["baseline"], abs=1.8), rows[0]["metric"]


def test_with_shared_captions_a_perfect_model_has_a_recall_of_100():
    own = np.arange(6)  # Three wordings, each on two images.
    scores = (own[:, None] % 3 == own % 3) + own[:, None] * 0.01
    metrics = values_of(retrieved(scores, own, own % 3))
    assert metrics["text_r1"] == 100
    assert metrics["image_r1"] == 100


def test_a_constant_model_has_a_recall_of_chance():
    image_of = np.arange(60) // 3
    metrics = {r["metric"]: r for r in scores_of(retrieved(np.ones((20, 60)), image_of))}
    assert metrics["image_r5"]["value"] == pytest.approx(100 * 5 / 20)
    assert metrics["text_r1"]["value"] == pytest.approx(100 * 3 / 60)
    assert metrics["image_medr"]["value"] == 10.5
    for metric in (name for name in metrics if "medr" not in name):
        assert metrics[metric]["value"] == pytest.approx(metrics[metric]["baseline"])


@given(st.integers(0, 10**6))
def test_a_recall_is_the_mean_over_every_order_of_the_ties(seed):
    rng = np.random.default_rng(seed)
    image_of = np.array([0, 0, 1, 2, 2, 3])
    scores = rng.integers(0, 3, (4, 6))
    wording_of = rng.integers(0, 5, 6)
    right = np.array([np.isin(wording_of, wording_of[image_of == image]) for image in range(4)])
    metrics = values_of(retrieved(scores, image_of, wording_of))
    for side, queries, hits in (("text", scores, right), ("image", scores.T, right.T)):
        orders = np.array(list(itertools.permutations(range(queries.shape[1]))))
        best = np.argsort(-(queries[:, None] + orders / 10), axis=2)
        ranked = np.take_along_axis(hits[:, None], best, axis=2)
        for k in (1, 5):
            expected = 100 * ranked[:, :, :k].any(axis=2).mean()
            assert metrics[f"{side}_r{k}"] == pytest.approx(expected)


def test_captions_are_identical_but_for_case_and_spacing():
    texts = ["A dog runs .", "a  dog runs.", "a dog runs", "runs a dog.", "3+4", "3-4"]
    assert wordings(texts).tolist() == [0, 0, 1, 2, 3, 4]


def test_the_folds_give_the_mean_of_each_fold_scored_alone():
    rng = np.random.default_rng(0)
    image_of = np.arange(200) // 2
    scores = rng.integers(0, 40, (100, 200)) + 12 * (np.arange(100)[:, None] == image_of)
    metrics = {row["metric"]: row for row in scores_of(retrieved(scores, image_of, fold_size=20))}
    alone = [
        values_of(retrieved(scores[start : start + 20, 2 * start : 2 * start + 40], image_of[:40]))
        for start in range(0, 100, 20)
    ]
    for metric in (name for name in alone[0] if "medr" not in name):
        assert metrics[f"{metric}_1k"]["value"] == pytest.approx(
            np.mean([f[metric] for f in alone])
        )
        assert metrics[f"{metric}_1k"]["value"] > metrics[metric]["value"]
    assert metrics["image_r1_1k"]["baseline"] == pytest.approx(5)
    stored = retrieved(scores, image_of, fold_size=20)
    older = Outcomes(stored.table.drop_columns(["fold_level", "fold_right"]), stored.facts)
    assert values_of(older) == values_of(stored)


def test_the_median_rank():
    metrics = values_of(retrieved(np.array([[9, 5, 5], [1, 2, 4], [1, 3, 1]]), np.arange(3)))
    assert metrics["image_medr"] == 3
    assert metrics["text_medr"] == 2


@pytest.mark.parametrize(
    ("prediction", "answers", "score"),
    [
        ("red", ["red"] * 3 + ["blue"] * 7, 90),
        ("Two.", ["2", "two"] + ["3"] * 8, 60),
        ("Yes", ["yes"] * 10, 0),
        ("Yes", ["yes"] * 9 + ["no"], 100),
        ("the T-shirt", ["t shirt"] + ["tshirt"] * 9, 30),
        ("1,000", ["1000"] * 4 + ["100"] * 6, 100),
        ("dont know", ["don't know"] * 2 + ["no"] * 8, 60),
        ("garbage bin", ["garbage_bin"], 100),
        ("bin", ["garbage_bin"], 0),
    ],
)
def test_the_official_vqa_accuracy(prediction, answers, score):
    assert answer_score(prediction, answers) == pytest.approx(score)


@pytest.mark.parametrize(
    ("typed", "normal"),
    [
        ("3.5 ft.", "3.5 ft"),
        ("None", "0"),
        ("a-b - c", "ab c"),
        ("couldnt've", "couldn't've"),
        ("couldntve", "couldntve"),
        ("somebody'd", "somebodyd"),
        ("5 oclock", "5 o'clock"),
    ],
)
def test_normalisation(typed, normal):
    assert normalise(typed) == normal


def test_soft_targets_and_classes():
    crowd = ["a"] * 1 + ["b"] * 2 + ["c"] * 3 + ["d"] * 4
    targets = soft_targets(crowd, {name: n for n, name in enumerate("abcde")})
    assert targets == pytest.approx({0: 0.3, 1: 0.6, 2: 0.9, 3: 1})
    assert answer_classes(["dog", "Two", "cat", "2", "the dog"], 2) == ("dog", "2")


def test_a_group_is_consistent_only_if_all_its_statements_are_right():
    judged = statement_outcomes([1, 1, 0, 0, 1], [1, 0, 0, 0, 1], ["a", "a", "b", "b", "c"], 0)
    scores = values_of(outcomes_of("statements", statement=judged))
    assert scores == pytest.approx({"accuracy": 80, "consistency": 200 / 3})
