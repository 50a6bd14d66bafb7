import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SCENE_IMAGES

from benchmarks.batching import pretraining_batches, ranking_batches
from maskmill.core.errors import InputError
from maskmill.core.settings import FinetuneSettings, PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.data.stream import BatchSplit, Stream, other_examples
from maskmill.masking import Draws
from maskmill.models.packing import pack_pairs


@pytest.fixture
def corpus(scene_stores):
    return Corpus(scene_stores["scenes"], ["train"], SCENE_IMAGES)


def sequences(inputs):
    """Return each pair's token ids, and the bytes of its patches."""
    # The rows are the text tokens, then the image's class token, then the patches.
    class_row = len(inputs.texts.ids)
    pairs = []
    for rows in inputs.pairs.sources.tensor_split(inputs.pairs.starts[1:]):
        token_ids = inputs.texts.ids[rows[rows < class_row]]
        patches = inputs.images.patches[rows[rows > class_row] - class_row - 1]
        pairs.append((token_ids.tolist(), patches.numpy().tobytes()))
    return pairs


def targets(batch, objective):
    return batch.reads[objective][objective].targets


def pretrain_batch(corpora, rate=0.5, step=0, **settings):
    settings = PretrainSettings(batch_size=21, **settings)
    batches = pretraining_batches(corpora, "uniform", rate, settings)
    (batch,), counts = batches.step(step, [slice(0, 21)])
    return batch, counts


def test_every_epoch_holds_every_example_once_in_an_order_of_its_own():
    stream = Stream(size=10, batch_size=4, seed=0)
    seen = np.concatenate([stream.step(step)[0] for step in range(5)])
    assert sorted(seen[:10]) == list(range(10))
    assert sorted(seen[10:]) == list(range(10))
    assert (seen[:10] != seen[10:]).any()
    assert (Stream(10, 4, 0).step(3)[0] == seen[12:16]).all()
    assert (Stream(10, 4, 1).step(0)[0] != seen[:4]).any()


def test_a_negative_is_never_of_the_true_image():
    image_of = np.array([0] * 9 + [1, 2])
    examples = np.zeros(2000, int)
    others = other_examples(image_of, examples, Draws.keyed(0, 0, np.arange(2000)), 3)
    assert np.bincount(image_of[others].ravel()) / 6000 == pytest.approx([0, 0.5, 0.5], abs=0.03)


@pytest.mark.parametrize(
    ("layout", "message"),
    [((4096, 32, 48), "Set micro_batch to 32 or 64"), ((256, 3, None), "devices to 2 or 4")],
)
def test_a_batch_that_does_not_divide_is_refused_with_values_that_would(layout, message):
    with pytest.raises(InputError, match=message):
        BatchSplit(*layout)


def test_mlm_gets_corrupted_text_and_the_true_image_and_matching_gets_clean_text(corpus):
    batch, counts = pretrain_batch([corpus])
    pairs = sequences(batch.inputs)
    examples = Stream(len(corpus), 21, 0).step(0)[0]
    ids, lengths = corpus.texts(examples)
    images = [image.tobytes() for image in corpus.images(corpus.image_rows[examples, 0])]
    assert [image for _, image in pairs[:21]] == images
    assert [text for text, _ in pairs[21:]] == [
        row[:n].tolist() for row, n in zip(ids, lengths, strict=True)
    ]
    is_match = [shown == true for (_, shown), true in zip(pairs[21:], images, strict=True)]
    assert is_match == targets(batch, "itm").bool().tolist()
    assert targets(batch, "itm").sum() == 10
    selected = batch.inputs.pairs.sources[batch.read[: len(targets(batch, "mlm"))]]
    corrupted, clean = batch.inputs.texts.ids.chunk(2)
    assert torch.equal(clean[selected], targets(batch, "mlm"))
    assert set(torch.nonzero(corrupted != clean)[:, 0].tolist()) < set(selected.tolist())
    assert counts["selected"] == len(targets(batch, "mlm"))
    assert counts["maskable"] == (lengths - 2).sum()


def test_configs_with_one_seed_share_their_order_and_negatives(corpus):
    low = sequences(pretrain_batch([corpus], 0.15)[0].inputs)
    high = sequences(pretrain_batch([corpus], 0.6)[0].inputs)
    assert low[21:] == high[21:]
    assert low[:21] != high[:21]


def test_a_wrong_image_comes_from_the_caption_s_own_data_set(corpus, scene_stores):
    other = Corpus(scene_stores["scenes"], ["dev", "test"], SCENE_IMAGES)
    other_images = {image.tobytes() for image in other.images(other.image_rows[:, 0])}
    origins = [
        image in other_images for _, image in sequences(pretrain_batch([corpus, other])[0].inputs)
    ]
    assert origins[:21] == origins[21:]
    assert len(set(origins)) == 2


def test_patches_are_sampled_uniformly_without_replacement_and_small_images_keep_all():
    image_of = np.tile([0, 1], 2000)
    draws = Draws.keyed(0, 0, np.arange(4000)).uniform("patches", 10)
    pairs = pack_pairs(np.array([2]), np.array([10, 3]), 0 * image_of, image_of, sample=(4, draws))
    # Two tokens, the class token, ten patches and three patches.
    expected = [1] * 3 + [0.2] * 10 + [0.5] * 3
    assert (pairs.sources.bincount() / 4000).tolist() == pytest.approx(expected, abs=0.03)
    assert all(
        len(set(rows.tolist())) == len(rows)
        for rows in pairs.sources.tensor_split(pairs.starts[1:])
    )


def test_the_two_passes_sample_their_own_patches_of_images_embedded_once(corpus):
    batch, _ = pretrain_batch([corpus], max_patches=2)
    pairs = sequences(batch.inputs)
    assert {len(image) for _, image in pairs} == {2 * 768}
    assert any(
        mlm_pair[1] != itm_pair[1]
        for mlm_pair, itm_pair, is_match in zip(
            pairs[:21], pairs[21:], targets(batch, "itm"), strict=True
        )
        if is_match
    )
    assert len(batch.inputs.images.patches) <= 4 * (21 + 11)


def test_retrieval_pairs_an_image_with_its_caption_first_and_augments_by_example(corpus):
    settings = FinetuneSettings(batch_size=6, negatives=2)

    def pairs(settings, *parts):
        batches = ranking_batches(corpus, settings).step(0, list(parts))[0]
        return [pair for batch in batches for pair in sequences(batch.inputs)]

    plain = pairs(settings, slice(0, 6))
    augmented = replace(settings, augment=True)
    ids, lengths = corpus.texts(Stream(len(corpus), 6, 0).step(0)[0])
    assert [text for text, _ in plain[::3]] == [
        row[:n].tolist() for row, n in zip(ids, lengths, strict=True)
    ]
    assert [image for _, image in plain[::3]] == [image for _, image in plain[2::3]]
    in_two_parts = pairs(augmented, slice(0, 2), slice(2, 6))
    assert pairs(augmented, slice(0, 6)) == in_two_parts
    assert in_two_parts != plain


def test_the_control_parts_captions_from_their_images_and_survives_pickling(corpus):
    control = pickle.loads(
        pickle.dumps(Corpus(corpus.store, ["train"], SCENE_IMAGES, shuffled=True))
    )
    assert sorted(control.image_rows[:, 0]) == sorted(corpus.image_rows[:, 0])
    assert (control.image_rows == corpus.image_rows).mean() < 0.1
