"""The time that retrieval takes: with a dual encoder, with reranking, and over all pairs.

Encoding, scoring and ranking are timed, and loading is not. Results are copied from the device
inside the clock, which waits for it.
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
_TIMED_CAPTIONS = 1000
Work = Callable[[], object]


def _once(work: Work) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def _timed(prepare: Callable[[int], Work], total: int = 1, least: int = 1) -> tuple[float, bool]:
    """Seconds for `total` items, and whether they are scaled up from fewer. `prepare(n)` loads
    the first n and returns their work. Finding n warms up, and the median of three follows."""
    count = min(least, total)
    while _once(work := prepare(count)) < _ENOUGH_SECONDS and count < total:
        count = min(2 * count, total)
    return statistics.median(_once(work) for _ in range(3)) * total / count, count < total


@torch.inference_mode()
def seconds_per_pass(
    model: Model, corpus: Corpus, scorer: str, budget: float, half: bool = False
) -> float:
    """Time scoring for about `budget` seconds, with its loading. A pass is one fused pair, or for
    the dual scorer one image or frame with its texts."""
    kind, rows = corpus.store.facts["kind"], corpus.image_rows[:, 0]
    texts = corpus.texts(np.arange(min(len(corpus), _TIMED_CAPTIONS)))
    some = np.arange(min(len(corpus), BATCH if scorer == "dual" else pairs_per_batch(model)))

    def embed() -> int:
        images = np.unique(rows[some])
        embed_texts(model, texts[0][some], texts[1][some])
        if kind != "clips":
            return len(embed_images(model, [corpus.images(images)]))
        from maskmill.data.images.video import frames

        clip = frames(corpus.store.image(int(images[0])), FRAMES)
        return len(embed_images(model, [[corpus.prepare(frame) for frame in clip]]))

    def fuse() -> int:
        if kind == "captions":
            return PairScorer(model, *texts, half=half).scores(corpus.images(rows[:2])).size
        images = corpus.images(corpus.image_rows[some].ravel())
        inputs = to_device(pack_examples(*corpus.texts(some), images), model.device)
        if kind == "contrasts":  # The model has no modality for a second image.
            pairs = inputs.pairs._replace(modality=inputs.pairs.modality.clamp(max=1))
            inputs = inputs._replace(pairs=pairs)
        return len(model.pooled(inputs).cpu())

    started, passes = perf_counter(), 0
    while not passes or perf_counter() - started < budget:
        passes += embed() if scorer == "dual" else fuse()
    return (perf_counter() - started) / passes


def time_retrieval(
    dual: Model, joint: Model, corpus: Corpus, gallery: Gallery, scores: DualScores, k: int
) -> dict[str, dict[str, object]]:
    """By method. `gallery` holds the joint model's scores already, and `scores` the dual one's."""
    images, texts, shortlists = (
        gallery.images,
        corpus.texts(gallery.captions),
        Shortlists(scores, k),
    )
    pixels = Corpus(corpus.store, corpus.splits, dual.images, form=dual.image_form)

    def encode_images(count: int) -> Work:
        loaded = [pixels.images(some) for some in batches(images[:count])]
        return lambda: embed_images(dual, loaded)

    def encode_texts(count: int) -> Work:
        return lambda: embed_texts(dual, texts[0][:count], texts[1][:count])

    def some_pairs(count: int) -> Work:
        loaded, wanted = corpus.images(images[:count]), shortlists.wanted(slice(count))
        return lambda: sparse_scores(joint, *texts, loaded, wanted)

    def all_pairs(count: int) -> Work:
        loaded = corpus.images(images[:count])
        return lambda: PairScorer(joint, *texts).scores(loaded)

    blocks, image_of = list(gallery.blocks()), gallery.image_of
    encoding = [
        _timed(encode_images, len(images), BATCH),
        _timed(encode_texts, len(image_of), BATCH),
    ]
    parts = {
        "dual": [*encoding, _timed(lambda _: lambda: retrieval_ranks(scores.blocks, image_of))],
        "rerank": [
            *encoding,
            _timed(some_pairs, len(images)),
            _timed(lambda _: lambda: Shortlists(scores, k).ranks(lambda: blocks, image_of)),
        ],
        "all_pairs": [
            _timed(all_pairs, len(images)),
            _timed(lambda _: lambda: retrieval_ranks(lambda: blocks, image_of)),
        ],
    }
    listed = (shortlists.wanted(slice(n, n + BATCH)) for n in range(0, len(images), BATCH))
    passes = {"dual": 0, "rerank": int(np.sum([wanted.sum() for wanted in listed]))}
    return {
        method: {
            "seconds": sum(seconds for seconds, _ in timed),
            "extrapolated": any(scaled for _, scaled in timed),
            "joint_passes": passes.get(method, len(images) * len(image_of)),
        }
        for method, timed in parts.items()
    }
