"""Scoring all pairs in fp16, and then rescoring in fp32 the pairs that could change a recall.

A query's outcome depends on how its wrong items compare with its best right item. So all right
pairs are rechecked first, and then each wrong item within a margin of the best right score. A query
with ten wrong items clearly above that score misses at every recall, and is left alone. Outcomes up
to retrieval rank 10 then equal fp32's, provided that no error exceeds the margin. The error is
measured on every rechecked pair, but that is no proof for the other pairs.
"""

import copy
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskmill.core import distributed
from maskmill.core.errors import warn
from maskmill.core.result import HalfPrecision
from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.scoring.joint import Gallery, PairScorer, pairs_per_batch
from maskmill.scoring.recall import KS, Ints, PairMask

# Two kernels' scores may differ by this much. The recheck's margin absorbs smaller differences.
_TOLERANCE = 0.1
_MIN_PAIRS_TO_COMPILE = 2_000_000  # We assume that compiling takes about a minute.
EXACT_RANKS = max(KS)
_SAMPLED_PAIRS = 4096  # The error is also measured on at most this many random pairs.
_MARGIN = 4  # The margin is set to this many times the largest error seen.
_LEAST_MARGIN = 2  # It is widened when it falls under this many times the largest error.
_ROUNDING = 1e-5  # The margin always covers fp32's own rounding.
Mask = NDArray[np.bool_]  # (images, captions)


@dataclass(frozen=True)
class RankingRule:
    """One way of ranking: which pairs are right, and which are candidates."""

    right: PairMask
    among: PairMask | None = None  # None makes every pair a candidate.


class Recheck:
    """Corrects a matrix of fp16 scores in rounds: call `next_pairs`, score those, and `patch`.

    scores: (images, captions). It is patched in place.
    same_image, same_text: (images,) and (captions,) ids, which are equal for identical items.
        Identical pairs are rechecked together, so that they still tie.
    """

    def __init__(
        self,
        scores: NDArray[np.float32],
        rules: list[RankingRule],
        same_image: Ints,
        same_text: Ints,
    ) -> None:
        self.scores = scores
        self._rules = rules
        self._same = (same_image, same_text)
        self._is_exact = np.zeros(scores.shape, bool)
        self._overflowed = ~np.isfinite(scores).all(axis=1)
        self._margin = 0.0  # It stays 0 until the first round is patched.
        self._error = 0.0  # the largest so far
        self._widenings = 0

    def _with_equals(self, pairs: Mask) -> Mask:
        """Add the pairs that are identical to a chosen one, and drop those already rechecked."""
        # `pairs.T` is a view, so the second pass changes the columns of `pairs`.
        for matrix, ids in zip((pairs, pairs.T), self._same, strict=True):
            order = np.argsort(ids, kind="stable")
            for identical in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
                if len(identical) > 1:
                    matrix[identical] = matrix[identical].any(axis=0)
        return pairs & ~self._is_exact

    def _first_round(self) -> Mask:
        """Return all pairs of the images that overflowed, a random sample, and the right pairs."""
        pairs = np.zeros_like(self._is_exact)
        images = np.arange(len(self.scores))
        pairs[self._overflowed] = True
        sample_size = min(_SAMPLED_PAIRS, pairs.size // 50)
        pairs.flat[np.random.default_rng(0).integers(0, pairs.size, sample_size)] = True
        for rule in self._rules:
            pairs |= rule.right(images)
        return pairs

    def _near_ties(self) -> Iterator[Mask]:
        """Yield, for each rule and direction, the pairs within the margin of the best right one.

        Queries that have EXACT_RANKS items clearly above their best right item are left out.
        """
        images = np.arange(len(self.scores))
        for rule in self._rules:
            right = rule.right(images)
            among = rule.among(images) if rule.among else True
            for axis in (0, 1):
                best = self.scores.max(axis, keepdims=True, where=right & among, initial=-np.inf)
                above = (self.scores > best + self._margin) & among
                can_hit = above.sum(axis, keepdims=True) < EXACT_RANKS
                yield (self.scores >= best - self._margin) & among & ~above & can_hit

    def next_pairs(self) -> Mask | None:
        """Return the pairs to score in fp32 next, or None when the outcomes are settled."""
        if not self._margin:
            return self._with_equals(self._first_round())
        pairs = np.zeros_like(self._is_exact)
        for near in self._near_ties():
            pairs |= near
        pairs = self._with_equals(pairs)
        return pairs if pairs.any() else None

    def patch(self, pairs: Mask, exact: NDArray[np.float32]) -> None:
        """Store the fp32 scores of `pairs`, and set or widen the margin by their largest error.

        exact: (True entries of `pairs`,), in row-major order.
        """
        errors = np.abs(self.scores[pairs] - exact)
        is_compared = np.isfinite(errors) & ~np.repeat(self._overflowed, pairs.sum(axis=1))
        self._error = max(self._error, float(errors.max(where=is_compared, initial=0)))
        self.scores[pairs] = exact
        self._is_exact |= pairs
        if not self._margin or self._margin < _LEAST_MARGIN * self._error:
            if self._margin:
                self._widenings += 1
            self._margin = max(_MARGIN * self._error, _ROUNDING)

    @property
    def facts(self) -> HalfPrecision:
        """The summary of the recheck that result.json records."""
        return {
            "margin": self._margin,
            "largest_error": self._error,
            "widenings": self._widenings,
            "pairs": self.scores.size,
            "rechecked_pairs": int(self._is_exact.sum()),
            "overflowed_images": int(self._overflowed.sum()),
            "exact_ranks": EXACT_RANKS,
        }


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
