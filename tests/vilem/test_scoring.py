"""The scores of ViLEM's study: contrasts, average precision, reranking and clips."""

import numpy as np
import pytest
from helpers import SCENE_IMAGES, build_store, column, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from outcomes import outcomes_of, retrieved, values_of

from maskmill.core.settings import TextSettings
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.images.video import frames
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.models.vilem.model import DualEncoder, VilemBlueprint
from maskmill.models.vilem.settings import EncoderSettings, ImageEncoderSettings, VilemSettings
from maskmill.scoring.choosing import contrast_outcomes, joint_scorer, option_scores
from maskmill.scoring.detection import average_precision
from maskmill.scoring.dual import embed_clips, embed_images
from maskmill.scoring.joint import Gallery
from maskmill.scoring.recall import retrieval_ranks
from maskmill.scoring.shortlists import DualScores, Shortlists


def same_ranks(one, other):
    return all(np.array_equal(one[side], other[side]) for side in ("image", "text"))


def contrast_scores(scores):
    return values_of(outcomes_of("contrasts", case=contrast_outcomes(scores)))


def test_winoground_s_probes():
    random = contrast_scores(np.random.default_rng(0).random((40_000, 2)))
    assert list(random.values()) == pytest.approx([25, 25, 16.7], abs=1)
    assert set(contrast_scores(np.ones((4, 2))).values()) == {0}
    # Each image prefers its caption, and both captions prefer the first image.
    assert list(contrast_scores(np.array([[9, 1], [2, 8]])).values()) == [100, 0, 0]


def test_average_precision_and_median_rank():
    positive = np.array([1, 0, 1, 0], bool)
    assert average_precision(np.array([4, 3, 2, 1]), positive) == pytest.approx(250 / 3)
    assert average_precision(np.zeros(8), np.arange(8) < 2) == 25
    scores = np.array([[9, 5, 5], [1, 2, 4], [1, 3, 1]])
    metrics = values_of(retrieved(scores, np.arange(3), data="clips", scorer="dual"))
    assert metrics["video_medr"] == 3
    assert metrics["text_medr"] == 2
    assert round(metrics["r_sum"]) == 467


@given(st.integers(0, 10**6), st.integers(1, 14))
def test_reranking_is_a_sort_of_the_shortlist_and_then_of_the_rest(seed, k):
    rng = np.random.default_rng(seed)
    image_of = np.arange(12) // 2
    # Small integers, so that scores tie.
    images = rng.integers(0, 4, (6, 3)).astype(np.float32)
    texts = rng.integers(0, 4, (12, 3)).astype(np.float32)
    dual = DualScores(images, texts)
    joint = rng.integers(0, 9, (6, 12)).astype(np.float32)
    dual_scores = dual.rows(slice(None))

    def ranks(k):
        shortlists = Shortlists(dual, k)
        known = np.where(shortlists.wanted(slice(None)), joint, np.nan)
        return shortlists.ranks(lambda: (known[:4], known[4:]), image_of)

    def naive_rank(dual_row, joint_row, right):
        """Rank one query: shortlisted items by joint score, then the others by dual score."""
        keys = []
        for dual_score, joint_score in zip(dual_row, joint_row, strict=True):
            is_shortlisted = (dual_row >= dual_score).sum() <= k
            keys.append((1, joint_score) if is_shortlisted else (0, dual_score))
        best = max(key for key, own in zip(keys, right, strict=True) if own)
        tied = [own for key, own in zip(keys, right, strict=True) if key == best]
        # In a random order, a wrong item comes before all n right ones once in n + 1 times.
        return 1 + sum(key > best for key in keys) + (len(tied) - sum(tied)) / (sum(tied) + 1)

    own = image_of == np.arange(6)[:, None]
    expected = {
        "text": list(map(naive_rank, dual_scores, joint, own)),
        "image": list(map(naive_rank, dual_scores.T, joint.T, own.T)),
    }
    assert same_ranks(ranks(k), expected)
    assert same_ranks(ranks(1), retrieval_ranks(dual.blocks, image_of))
    assert same_ranks(ranks(10**9), retrieval_ranks(lambda: [joint], image_of))


def test_a_shortlist_s_pairs_get_the_scores_of_all_pairs_and_no_other_is_scored(
    scene_stores, tmp_path
):
    corpus = Corpus(scene_stores["scenes"], ["test"], SCENE_IMAGES)
    model = tiny_model(Heads(rank=True))
    wanted = np.random.default_rng(0).random((12, 60)) < 0.1
    all_pairs = Gallery(corpus, tmp_path / "a", images_per_shard=5)
    shortlisted = Gallery(corpus, tmp_path / "b", images_per_shard=5)
    all_pairs.score(model)
    shortlisted.score(model, wanted=wanted.__getitem__)
    expected = np.where(wanted, np.vstack([*all_pairs.blocks()]), np.nan)
    np.testing.assert_allclose(np.vstack([*shortlisted.blocks()]), expected, atol=1e-5)


def test_swapped_scenes_have_the_same_words_and_vilt_scores_each_with_both_images(tmp_path):
    from maskmill.scoring.joint import PairScorer

    store = build_store(tmp_path, "scene_contrasts", sizes={"dev": 1, "test": 100})
    words = [load_tokenizer("scenes").words(text) for text in column(store, "text", "test")]
    for caption, swapped in zip(words[::2], words[1::2], strict=True):
        assert caption != swapped
        assert sorted(caption) == sorted(swapped)
    corpus = Corpus(store, ["dev"], SCENE_IMAGES)
    model = tiny_model(Heads(itm=True))
    grid = PairScorer(model, *corpus.texts(np.arange(2))).scores(
        corpus.images(corpus.image_rows[0])
    )
    scorer = joint_scorer(model, *(array[:, None] for array in corpus.texts(np.arange(2))))
    captions = np.array([[0], [0], [1], [1]])
    scores = option_scores(scorer, corpus, corpus.image_rows.ravel(), captions, lambda *_: None)
    np.testing.assert_allclose(scores.reshape(2, 2), [grid[:, 0], grid[::-1, 1]], atol=1e-5)


def test_a_clip_is_a_video_file_and_one_frame_equals_image_retrieval(tmp_path):
    store = build_store(tmp_path, "scene_clips", sizes={"dev": 1, "test": 1})
    pixels = np.stack(frames(store.image(0), 8))
    colours_per_frame = [len(np.unique(frame.reshape(-1, 3), axis=0)) for frame in pixels]
    assert colours_per_frame == [2, 2, 3, 3, 3, 3, 2, 2]
    settings = VilemSettings(
        ImageEncoderSettings(None, 8, 1, 1, size=32), EncoderSettings(None, 8, 1, 1)
    )
    model = DualEncoder(VilemBlueprint(settings, TextSettings(), 9, False)).initialise(0)
    by_frame = embed_images(model, [pixels])
    np.testing.assert_allclose(embed_clips(model, pixels[:, None]), by_frame, atol=1e-6)
    np.testing.assert_allclose(
        embed_clips(model, [pixels])[0],
        by_frame.sum(0) / np.linalg.norm(by_frame.sum(0)),
        atol=1e-6,
    )
