"""Timing retrieval with a dual encoder, with reranking, and over all pairs.

`time_retrieval` times encoding, scoring and ranking, but not loading. Results are copied from the
device while the clock runs, so the time includes waiting for the device.
"""

import statistics
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.models.packing import pack_examples, to_device
from maskmill.scoring.dual import BATCH, FRAMES, batches, embed_images, embed_texts
from maskmill.scoring.joint import Gallery, PairScorer, pairs_per_batch, sparse_scores
from maskmill.scoring.recall import retrieval_ranks
from maskmill.scoring.shortlists import DualScores, Shortlists

_ENOUGH_SECONDS = 1.0
TimedCall = Callable[[], object]


def _seconds_of(call: TimedCall) -> float:
    started = perf_counter()
    call()
    return perf_counter() - started


def _estimate_seconds(
    prepare: Callable[[int], TimedCall], total: int = 1, least: int = 1
) -> tuple[float, bool]:
    """Return the seconds that `total` items take, and whether that is extrapolated from fewer.

    `prepare(n)` loads the first n items, and returns the call to time. n doubles from `least` until
    the call is long enough, which also warms it up. The median of three more calls is used.
    """
    count = min(least, total)
    call = prepare(count)
    while _seconds_of(call) < _ENOUGH_SECONDS and count < total:
        count = min(2 * count, total)
        call = prepare(count)
    median = statistics.median(_seconds_of(call) for _ in range(3))
    return median * total / count, count < total


def scoring_passes(
    model: Model, corpus: Corpus, scorer: str, most_texts: int, half: bool = False
) -> Callable[[], int]:
    """Return a function that loads and scores the corpus's first texts, and returns its passes.

    A pass is one fused pair or, for the dual scorer, one image or frame with its texts.
    """
    kind = corpus.store.facts["kind"]
    rows = corpus.image_rows[:, 0]
    texts = corpus.texts(np.arange(min(len(corpus), most_texts)))
    at_once = BATCH if scorer == "dual" else pairs_per_batch(model)
    examples = np.arange(min(len(corpus), most_texts, at_once))

    def embed() -> int:
        images = np.unique(rows[examples])
        embed_texts(model, texts[0][examples], texts[1][examples])
        if kind != "clips":
            return len(embed_images(model, [corpus.images(images)]))
        from maskmill.data.images.video import frames

        clip = frames(corpus.store.image(int(images[0])), FRAMES)
        return len(embed_images(model, [[corpus.prepare(frame) for frame in clip]]))

    def fuse() -> int:
        if kind == "captions":
            return PairScorer(model, *texts, half=half).scores(corpus.images(rows[:2])).size
        images = corpus.images(corpus.image_rows[examples].ravel())
        inputs = to_device(pack_examples(*corpus.texts(examples), images), model.device)
        if kind == "contrasts":  # The model has no modality for a second image.
            pairs = inputs.pairs._replace(modality=inputs.pairs.modality.clamp(max=1))
            inputs = inputs._replace(pairs=pairs)
        return len(model.pooled(inputs).cpu())

    return torch.inference_mode()(embed if scorer == "dual" else fuse)


def time_retrieval(
    dual: Model, joint: Model, corpus: Corpus, gallery: Gallery, scores: DualScores, k: int
) -> dict[str, dict[str, object]]:
    """Return each method's seconds, and the number of pairs that it fuses.

    `gallery` must already hold the joint model's scores. `scores` are the dual model's.
    """
    images = gallery.images
    texts = corpus.texts(gallery.captions)
    shortlists = Shortlists(scores, k)
    dual_corpus = Corpus(corpus.store, corpus.splits, dual.images, form=dual.image_form)

    def encode_images(count: int) -> TimedCall:
        loaded = [dual_corpus.images(numbers) for numbers in batches(images[:count])]
        return lambda: embed_images(dual, loaded)

    def encode_texts(count: int) -> TimedCall:
        return lambda: embed_texts(dual, texts[0][:count], texts[1][:count])

    def shortlisted_pairs(count: int) -> TimedCall:
        loaded = corpus.images(images[:count])
        wanted = shortlists.wanted(slice(count))
        return lambda: sparse_scores(joint, *texts, loaded, wanted)

    def all_pairs(count: int) -> TimedCall:
        loaded = corpus.images(images[:count])
        return lambda: PairScorer(joint, *texts).scores(loaded)

    blocks = list(gallery.blocks())
    image_of = gallery.image_of
    encoding = [
        _estimate_seconds(encode_images, len(images), BATCH),
        _estimate_seconds(encode_texts, len(image_of), BATCH),
    ]
    parts = {
        "dual": [
            *encoding,
            _estimate_seconds(lambda _: lambda: retrieval_ranks(scores.blocks, image_of)),
        ],
        "rerank": [
            *encoding,
            _estimate_seconds(shortlisted_pairs, len(images)),
            _estimate_seconds(
                lambda _: lambda: Shortlists(scores, k).ranks(lambda: blocks, image_of)
            ),
        ],
        "all_pairs": [
            _estimate_seconds(all_pairs, len(images)),
            _estimate_seconds(lambda _: lambda: retrieval_ranks(lambda: blocks, image_of)),
        ],
    }
    listed = (shortlists.wanted(slice(n, n + BATCH)) for n in range(0, len(images), BATCH))
    passes = {"dual": 0, "rerank": int(np.sum([wanted.sum() for wanted in listed]))}
    return {
        method: {
            "seconds": sum(seconds for seconds, _ in timed),
            "extrapolated": any(is_extrapolated for _, is_extrapolated in timed),
            "joint_passes": passes.get(method, len(images) * len(image_of)),
        }
        for method, timed in parts.items()
    }
