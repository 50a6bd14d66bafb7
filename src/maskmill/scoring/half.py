"""All pairs in fp16, and then in fp32 those that could change a recall."""

import copy
import hashlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskmill import distributed
from maskmill.data.store.corpus import Corpus
from maskmill.errors import warn
from maskmill.models.base import Model
from maskmill.runs.result import HalfPrecision
from maskmill.scoring.joint import Gallery, PairScorer, pairs_per_batch
from maskmill.scoring.rechecking import Mask, Question, Recheck

_TOLERANCE = 0.1  # of a score, between two kernels. The recheck's margin takes up what is under it.
_COMPILED_FROM = 2_000_000  # pairs; we assume that compiling takes about a minute


def _timed(model: Model, corpus: Corpus) -> tuple[NDArray[np.float32], float]:
    """Return some scores, and the time for token totals that the model has not met before."""
    size, images = min(len(corpus), pairs_per_batch(model)), corpus.images(corpus.image_rows[:1, 0])
    counts = [max(1, size - fewer) for fewer in range(5)]
    scorers = [PairScorer(model, *corpus.texts(np.arange(n)), half=True) for n in counts]
    scores = [scorer.scores(images) for scorer in scorers[:2]]
    started = time.perf_counter()
    for scorer in scorers[2:]:
        scorer.scores(images)
    return scores[0], time.perf_counter() - started


def accelerated(model: Model, corpus: Corpus, backend: str | None) -> Model:
    """Return a copy with the GPU's faster kernels, if they prove right and faster in fp16."""
    if not (fast := copy.deepcopy(model)).accelerate_scoring(backend):
        return model
    expected, usual = _timed(model, corpus)
    try:
        found, seconds = _timed(fast, corpus)
        if (
            np.allclose(found, expected, rtol=0, atol=_TOLERANCE, equal_nan=True)
            and seconds < usual
        ):
            return fast
        reason = "they are slower" if seconds >= usual else "their results differ"
    except Exception as error:  # Kernels and compilers raise nearly anything.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    warn(f"scoring goes on without the faster kernels, which failed their trial ({reason}).")
    return model


def _recheck_of(gallery: Gallery, corpus: Corpus, questions: list[Question]) -> Recheck:
    ids, lengths = corpus.texts(gallery.captions)
    same_text = np.unique(np.column_stack([lengths, ids]), axis=0, return_inverse=True)[1].ravel()
    scores = np.concatenate(list(gallery.blocks()))
    return Recheck(scores, questions, corpus.image_identities(gallery.images), same_text)


def score_in_half(
    model: Model,
    corpus: Corpus,
    folder: Path,
    captions_per_image: int | None,
    questions: list[Question],
    report: Callable[[int, int], None],
    may_compile: bool,
) -> tuple[NDArray[np.float32], HalfPrecision] | None:
    """Every rank must call this. The first gets the (images, captions) scores.

    Each pass keeps its shards in a folder of its own beside `folder`, which is fp32's. A job that
    resumes therefore never takes one precision's scores for another's.
    """

    def gallery_in(suffix: str, half: bool = False) -> Gallery:
        beside = folder.with_name(f"{folder.name}-{suffix}")
        return Gallery(corpus, beside, captions_per_image, half=half)

    gallery, fast = gallery_in("fp16", half=True), model
    shape = len(gallery.images), len(gallery.captions)
    if model.device.type == "cuda":
        repays = may_compile and shape[0] * shape[1] >= _COMPILED_FROM
        fast = accelerated(model, corpus, "inductor" if repays else None)
    gallery.score_together(fast, report)
    recheck = _recheck_of(gallery, corpus, questions) if distributed.rank() == 0 else None
    while (wanted := _from_leader(recheck, shape)) is not None:
        exact = gallery_in(f"recheck-{hashlib.sha256(np.packbits(wanted).data).hexdigest()[:8]}")
        exact.score_together(model, report, wanted.__getitem__)
        if recheck:
            recheck.patch(wanted, np.concatenate(list(exact.blocks()))[wanted])
    return (recheck.scores, recheck.facts) if recheck else None


def _from_leader(recheck: Recheck | None, shape: tuple[int, int]) -> Mask | None:
    wanted = recheck.wanted() if recheck else None
    packed = distributed.from_leader(None if wanted is None else np.packbits(wanted))
    if packed is None:
        return None
    return np.unpackbits(packed, count=shape[0] * shape[1]).view(bool).reshape(shape)
