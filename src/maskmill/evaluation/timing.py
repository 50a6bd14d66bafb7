"""The time that retrieval takes: with a dual encoder, with reranking, and over all pairs.

Encoding, scoring and ranking are timed, and loading is not. Results are copied from the device
inside the clock, which waits for it.
"""

import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from maskmill.data.corpus import Corpus
from maskmill.data.squares import Squares
from maskmill.evaluation.all_pairs import Gallery, PairScorer, sparse_scores
from maskmill.evaluation.embedding import BATCH, batches, embed_images, embed_texts
from maskmill.evaluation.recall import retrieval_ranks
from maskmill.evaluation.shortlists import DualScores, Shortlists
from maskmill.vilem.model import DualEncoder
from maskmill.vilt.model import Vilt

_ENOUGH_SECONDS = 1.0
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


def time_retrieval(
    dual: DualEncoder, joint: Vilt, corpus: Corpus, gallery: Gallery, scores: DualScores, k: int
) -> dict[str, dict[str, Any]]:
    """By method. `gallery` holds the joint model's scores already, and `scores` the dual one's."""
    images, texts, shortlists = (
        gallery.images,
        corpus.texts(gallery.captions),
        Shortlists(scores, k),
    )
    squares = Squares(corpus.store, dual.blueprint.model.image.size)

    def encode_images(count: int) -> Work:
        loaded = [squares.take(some) for some in batches(images[:count])]
        return lambda: embed_images(dual, loaded)

    def encode_texts(count: int) -> Work:
        return lambda: embed_texts(dual, texts[0][:count], texts[1][:count])

    def some_pairs(count: int) -> Work:
        loaded, wanted = corpus.patches(images[:count]), shortlists.wanted(slice(count))
        return lambda: sparse_scores(joint, *texts, loaded, wanted)

    def all_pairs(count: int) -> Work:
        loaded = corpus.patches(images[:count])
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
