"""Which scores of a half-precision pass must be computed again in fp32 to get fp32's recalls.

A query's outcome depends on how its wrong items compare with its best right one. So all right
pairs are rechecked, and then each wrong item within a margin of that score. A query with ten wrong
items clearly above is lost at every recall, and is left alone. The outcomes up to rank 10 are then
fp32's, provided that no error exceeds the margin. That is measured on every rechecked pair, and not
proved.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.runs.result import HalfPrecision
from maskmill.scoring.recall import KS, Ints, Pairs

EXACT_RANKS = max(KS)
_SAMPLE = 4096  # random pairs on which the error is measured, beside the right ones
_MARGIN = 4  # times the largest error seen
_LEAST_MARGIN = 2  # times the same: under this it is widened
_ROUNDING = 1e-5  # of fp32 itself
Mask = NDArray[np.bool_]  # (images, captions)


@dataclass(frozen=True)
class Question:
    """One way of ranking: which pairs are right, and which are candidates."""

    right: Pairs
    among: Pairs | None = None


class Recheck:
    """`scores` is (images, captions), and is patched in place.

    Images with one number in `same_image` are equal, and so are captions with one in `same_text`.
    Equal pairs are rechecked together, so that they still tie.
    """

    def __init__(
        self,
        scores: NDArray[np.float32],
        questions: list[Question],
        same_image: Ints,
        same_text: Ints,
    ) -> None:
        self.scores, self._questions, self._same = scores, questions, (same_image, same_text)
        self._is_exact = np.zeros(scores.shape, bool)
        self._overflowed = ~np.isfinite(scores).all(axis=1)
        self._margin, self._error, self._widenings = 0.0, 0.0, 0

    def _with_equals(self, wanted: Mask) -> Mask:
        for lines, numbers in zip((wanted, wanted.T), self._same, strict=True):
            order = np.argsort(numbers, kind="stable")
            for equal in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
                if len(equal) > 1:
                    lines[equal] = lines[equal].any(axis=0)
        return wanted & ~self._is_exact

    def _first(self) -> Mask:
        wanted, images = np.zeros_like(self._is_exact), np.arange(len(self.scores))
        wanted[self._overflowed] = True
        wanted.flat[
            np.random.default_rng(0).integers(0, wanted.size, min(_SAMPLE, wanted.size // 50))
        ] = True
        for question in self._questions:
            wanted |= question.right(images)
        return wanted

    def _near_ties(self) -> Iterator[Mask]:
        images = np.arange(len(self.scores))
        for question in self._questions:
            right, among = (
                question.right(images),
                question.among(images) if question.among else True,
            )
            for axis in (0, 1):
                best = self.scores.max(axis, keepdims=True, where=right, initial=-np.inf)
                above = (self.scores > best + self._margin) & among
                is_open = above.sum(axis, keepdims=True) < EXACT_RANKS
                yield (self.scores >= best - self._margin) & among & ~above & is_open

    def wanted(self) -> Mask | None:
        """Return the pairs to score in fp32 next, or None when the outcomes are settled."""
        if not self._margin:
            return self._with_equals(self._first())
        wanted = np.zeros_like(self._is_exact)
        for near in self._near_ties():
            wanted |= near
        wanted = self._with_equals(wanted)
        return wanted if wanted.any() else None

    def patch(self, wanted: Mask, exact: NDArray[np.float32]) -> None:
        """`exact` has the fp32 scores of the `wanted` pairs, row by row."""
        errors = np.abs(self.scores[wanted] - exact)
        is_compared = np.isfinite(errors) & ~np.repeat(self._overflowed, wanted.sum(axis=1))
        self._error = max(self._error, float(errors.max(where=is_compared, initial=0)))
        self.scores[wanted] = exact
        self._is_exact |= wanted
        if not self._margin or self._margin < _LEAST_MARGIN * self._error:
            self._widenings += bool(self._margin)
            self._margin = max(_MARGIN * self._error, _ROUNDING)

    @property
    def facts(self) -> HalfPrecision:
        return {
            "margin": self._margin,
            "largest_error": self._error,
            "widenings": self._widenings,
            "pairs": self.scores.size,
            "rechecked_pairs": int(self._is_exact.sum()),
            "overflowed_images": int(self._overflowed.sum()),
            "exact_ranks": EXACT_RANKS,
        }
