"""Scoring all pairs in fp16, and then rescoring in fp32 the pairs that could change a recall."""

import copy
import hashlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskmill.core import distributed
from maskmill.core.errors import warn
from maskmill.core.result import HalfPrecision
from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.scoring.joint import Gallery, PairScorer, pairs_per_batch
from maskmill.scoring.rechecking import Mask, RankingRule, Recheck

# Two kernels' scores may differ by this much. The recheck's margin absorbs smaller differences.
_TOLERANCE = 0.1
_MIN_PAIRS_TO_COMPILE = 2_000_000  # We assume that compiling takes about a minute.


def _trial(model: Model, corpus: Corpus) -> tuple[NDArray[np.float32], float]:
    """Score one image against some captions. Return the scores, and the seconds of three batches.

    Two batches warm up first. Each timed batch has a new number of tokens, so that the time
    includes whatever a kernel spends on a shape that it has not met.
    """
    size = min(len(corpus), pairs_per_batch(model))
    images = corpus.images(corpus.image_rows[:1, 0])
    counts = [max(1, size - fewer) for fewer in range(5)]
    scorers = [PairScorer(model, *corpus.texts(np.arange(n)), half=True) for n in counts]
    scores = [scorer.scores(images) for scorer in scorers[:2]]
    started = time.perf_counter()
    for scorer in scorers[2:]:
        scorer.scores(images)
    return scores[0], time.perf_counter() - started


def accelerated(model: Model, corpus: Corpus, backend: str | None) -> Model:
    """Return a copy of `model` with the GPU's faster kernels, if they pass a trial in fp16.

    They must give the same scores in less time. Otherwise, return `model` itself.
    `backend` is torch.compile's, or None for no compiling.
    """
    fast = copy.deepcopy(model)
    if not fast.accelerate_scoring(backend):
        return model
    expected, usual_seconds = _trial(model, corpus)
    try:
        scores, seconds = _trial(fast, corpus)
        agrees = np.allclose(scores, expected, rtol=0, atol=_TOLERANCE, equal_nan=True)
        if agrees and seconds < usual_seconds:
            return fast
        reason = "they are slower" if seconds >= usual_seconds else "their results differ"
    except Exception as error:  # Kernels and compilers raise nearly anything.
        first_line = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line}"
    warn(f"scoring goes on without the faster kernels, which failed their trial ({reason}).")
    return model


def _make_recheck(gallery: Gallery, corpus: Corpus, rules: list[RankingRule]) -> Recheck:
    ids, lengths = corpus.texts(gallery.captions)
    same_text = np.unique(np.column_stack([lengths, ids]), axis=0, return_inverse=True)[1].ravel()
    scores = np.concatenate(list(gallery.blocks()))
    return Recheck(scores, rules, corpus.image_identities(gallery.images), same_text)


def score_in_half(
    model: Model,
    corpus: Corpus,
    folder: Path,
    captions_per_image: int | None,
    rules: list[RankingRule],
    report: Callable[[int, int], None],
    may_compile: bool,
) -> tuple[NDArray[np.float32], HalfPrecision] | None:
    """Return the (images, captions) scores, and the facts of their recheck.

    Every process must call this. All but process 0 get None.

    `folder` is where fp32 scoring keeps its shards. Each pass here uses a folder of its own beside
    that one, so a job that resumes never mistakes one precision's scores for another's.
    """

    def gallery_in(suffix: str, half: bool = False) -> Gallery:
        pass_folder = folder.with_name(f"{folder.name}-{suffix}")
        return Gallery(corpus, pass_folder, captions_per_image, half=half)

    gallery = gallery_in("fp16", half=True)
    fast = model
    shape = len(gallery.images), len(gallery.captions)
    if model.device.type == "cuda":
        should_compile = may_compile and shape[0] * shape[1] >= _MIN_PAIRS_TO_COMPILE
        fast = accelerated(model, corpus, "inductor" if should_compile else None)
    gallery.score_together(fast, report)
    recheck = _make_recheck(gallery, corpus, rules) if distributed.rank() == 0 else None
    while (pairs := _next_pairs_to_recheck(recheck, shape)) is not None:
        digest = hashlib.sha256(np.packbits(pairs).data).hexdigest()[:8]
        exact = gallery_in(f"recheck-{digest}")
        exact.score_together(model, report, pairs.__getitem__)
        if recheck:
            recheck.patch(pairs, np.concatenate(list(exact.blocks()))[pairs])
    return (recheck.scores, recheck.facts) if recheck else None


def _next_pairs_to_recheck(recheck: Recheck | None, shape: tuple[int, int]) -> Mask | None:
    """Return, on every process, the pairs that process 0's `recheck` needs next, or None."""
    pairs = recheck.next_pairs() if recheck else None
    packed = distributed.broadcast_from_rank0(None if pairs is None else np.packbits(pairs))
    if packed is None:
        return None
    return np.unpackbits(packed, count=shape[0] * shape[1]).view(bool).reshape(shape)
