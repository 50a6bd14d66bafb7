import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskmill.data.text.answers import answer_classes, normalise, soft_targets
from maskmill.errors import MaskmillError
from maskmill.scoring.accuracy import answer_score, statement_scores
from maskmill.scoring.recall import chance_recalls, recalls, retrieval_ranks


def ranks(scores, image_of, blocks=1):
    scores = np.array(scores, np.float32)
    return retrieval_ranks(lambda: np.array_split(scores, blocks), np.array(image_of))


def test_any_own_caption_counts_and_ties_lose():
    scores = [[9, 1, 1, 1, 1, 2, 2, 2, 2, 2], [0, 3, 3, 0, 1, 3, 3, 3, 2, 0]]
    found = recalls(ranks(scores, [0] * 5 + [1] * 5))
    assert (found["text_r1"], found["text_r5"], found["image_r1"]) == (50, 100, 50)


def test_a_constant_score_recalls_nothing():
    assert set(recalls(ranks(np.zeros((11, 11)), range(11))).values()) == {0}


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_ranks_in_blocks_equal_their_definition(seed, blocks):
    rng = np.random.default_rng(seed)
    image_of = rng.permutation([*range(6), *rng.integers(0, 6, 9)])
    scores = rng.integers(0, 4, (6, 15))
    found = ranks(scores, image_of, blocks)
    for caption, image in enumerate(image_of):
        rivals = np.delete(scores[:, caption], image)
        assert found["image"][caption] == 1 + (rivals >= scores[image, caption]).sum()
    for image, row in enumerate(scores):
        own = image_of == image
        assert found["text"][image] == 1 + (row[~own] >= row[own].max()).sum()


def test_a_nan_score_is_an_error():
    with pytest.raises(MaskmillError, match="not finite"):
        ranks([[np.nan, 0], [0, 1]], [0, 1])


def test_chance_is_what_random_scores_get():
    rng, image_of = np.random.default_rng(0), np.repeat(np.arange(20), [2, 5] * 10)
    trials = [recalls(ranks(rng.random((20, 70)), image_of)) for _ in range(400)]
    for metric, chance in chance_recalls(image_of).items():
        assert np.mean([trial[metric] for trial in trials]) == pytest.approx(chance, abs=1.5)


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
    scores = statement_scores([1, 1, 0, 0, 1], [1, 0, 0, 0, 1], ["a", "a", "b", "b", "c"])
    assert scores == pytest.approx({"accuracy": 80, "consistency": 200 / 3})
