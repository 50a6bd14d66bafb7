"""The joint scorer: its scores, its batches and its shards."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import SCENE_IMAGES, TINY, noise_image, tiny_model

from maskmill.data.images.patches import to_patches
from maskmill.data.store import reading
from maskmill.data.store.corpus import Corpus
from maskmill.models.api import Heads
from maskmill.models.packing import pack_examples
from maskmill.scoring.joint import Gallery, PairScorer


@pytest.fixture
def corpus(scene_stores):
    return Corpus(scene_stores["scenes"], ["test"], SCENE_IMAGES)


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 3, 100])
@pytest.mark.parametrize(("layers", "text_init"), [(1, None), (2, None), (2, "bert"), (3, None)])
def test_a_score_is_the_pair_s_own_whatever_its_batch(corpus, batch, layers, text_init):
    model = tiny_model(Heads(rank=True), replace(TINY, layers=layers, text_init=text_init))
    for parameter in model.parameters():  # so that no bias is 0
        parameter += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    ids, lengths = corpus.texts(np.array([0, 1, 2, 3, 4, 5, 6, 0]))
    images = [to_patches(noise_image(*size), SCENE_IMAGES) for size in ((32, 32), (90, 50))]
    images.append(images[0][:0, :0])  # no patches, as in a text-only task
    scores = PairScorer(model, ids, lengths, batch).scores(images)
    alone = [
        [
            model.match_scores(model.pooled(pack_examples(ids[[n]], lengths[[n]], [image]))).item()
            for n in range(8)
        ]
        for image in images
    ]
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, alone, atol=1e-5)
    assert (scores[:, 0] == scores[:, 7]).all()


def test_each_image_is_decoded_and_embedded_once(corpus, tmp_path):
    model = tiny_model(Heads(rank=True))
    with (
        patch.object(reading, "decode", wraps=reading.decode) as decode,
        patch.object(model.transformer, "embed", wraps=model.transformer.embed) as embed,
        patch("maskmill.scoring.joint.pairs_per_batch", return_value=7),
    ):
        Gallery(corpus, tmp_path, images_per_shard=5).score(model)
    assert decode.call_count == 12
    assert embed.call_count == 12


def test_processes_share_the_shards_and_a_stopped_job_keeps_its_own(corpus, tmp_path):
    model = tiny_model(Heads(rank=True))
    whole = Gallery(corpus, tmp_path / "a")
    shared = Gallery(corpus, tmp_path / "b", images_per_shard=5)
    whole.score(model)
    shared.score(model, process_rank=0, world_size=2)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "b").iterdir()}
    assert len(written) == 2
    shared.score(model)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert [len(block) for block in shared.blocks()] == [5, 5, 2]
    assert (np.vstack(list(shared.blocks())) == np.vstack(list(whole.blocks()))).all()


def test_a_study_may_score_each_image_s_first_captions(corpus, tmp_path):
    gallery = Gallery(corpus, tmp_path, captions_per_image=2)
    assert gallery.image_of.tolist() == np.repeat(np.arange(12), 2).tolist()
    assert [name[-2:] for name in corpus.values("id", gallery.captions)] == ["#0", "#1"] * 12
