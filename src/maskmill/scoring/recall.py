"""Where the right item stands for each query, in a score matrix that need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.errors import MaskmillError

KS = (1, 5, 10)
SIDES = ("image", "text")  # what is retrieved: the queries of "image" are captions
Ints = NDArray[np.int64]
Blocks = Callable[[], Iterable[NDArray[np.floating]]]  # yields (some images, captions) of scores
Pairs = Callable[[Ints], NDArray[np.bool_]]  # for some images' numbers: (those images, captions)


@dataclass(frozen=True)
class Standing:
    """For each query, counts of items, held against the score of its best right item."""

    higher: Ints  # wrong items that score higher
    tied: Ints  # wrong items that score the same
    level: Ints  # right items that score the same, the best one included
    right: Ints  # all right items

    @property
    def rank(self) -> Ints:
        """From 1. Ties lose."""
        return 1 + self.higher + self.tied


def own_pairs(image_of: Ints) -> Pairs:
    """`image_of` has each caption's image."""
    return lambda images: images[:, None] == image_of


def pairs_by_wording(image_of: Ints, wording_of: Ints) -> Pairs:
    """A caption is right for every image that has a caption of the same wording."""

    def pairs(images: Ints) -> NDArray[np.bool_]:
        rows, captions = np.nonzero(own_pairs(image_of)(images))
        has_wording = np.zeros((len(images), wording_of.max() + 1), bool)
        has_wording[rows, wording_of[captions]] = True
        return has_wording[:, wording_of]

    return pairs


def within_folds(image_of: Ints, size: int) -> Pairs:
    """The pairs that lie in the same stretch of `size` images."""
    return lambda images: images[:, None] // size == image_of // size


def _counts(scores: NDArray, right: NDArray[np.bool_], best: NDArray, axis: int) -> Ints:
    same = scores == best
    kinds = (scores > best, same & ~right, same & right, right)
    return np.stack([kind.sum(axis=axis) for kind in kinds])


def standing(blocks: Blocks, side: str, right: Pairs, among: Pairs | None = None) -> Standing:
    """`among` limits each query's candidates. For "image", `blocks` is called twice."""

    def marked() -> Iterator[tuple[NDArray, NDArray[np.bool_], NDArray]]:
        """Yield the scores, which of them are right, and the right ones alone."""
        start = 0
        for block in blocks():
            if not np.isfinite(block).all():
                raise MaskmillError(
                    "The model gave a score that is not finite, so it has no recall."
                )
            images = np.arange(start, start + len(block))
            start += len(block)
            scores = np.where(among(images), block, -np.inf) if among else block
            is_right = right(images)
            yield scores, is_right, np.where(is_right, scores, -np.inf)

    if side == "text":
        rows = [_counts(s, ok, own.max(axis=1, keepdims=True), 1) for s, ok, own in marked()]
        return Standing(*np.hstack(rows))
    best = np.max([own.max(axis=0) for _, _, own in marked()], axis=0)
    return Standing(*np.sum([_counts(scores, ok, best, 0) for scores, ok, _ in marked()], axis=0))


def retrieval_ranks(blocks: Blocks, image_of: Ints) -> dict[str, Ints]:
    """The rank of the right "image" for each caption, and of the best "text" for each image."""
    return {side: standing(blocks, side, own_pairs(image_of)).rank for side in SIDES}


def recalls(ranks: dict[str, Ints]) -> dict[str, float]:
    """In percent. A metric is named for what is retrieved: image_r1 has captions as queries."""
    return {f"{side}_r{k}": 100 * float((r <= k).mean()) for side, r in ranks.items() for k in KS}


def expected_hit(k: int, higher: NDArray, tied: NDArray, level: NDArray) -> NDArray[np.float64]:
    """The chance that a right item is among the best k, if ties are put in a random order."""
    missed = np.ones(len(higher))
    for drawn in range(k):
        has_room = higher + drawn < k
        wrong_share = np.maximum(tied - drawn, 0) / np.maximum(tied + level - drawn, 1)
        missed *= np.where(has_room, wrong_share, 1)
    return 1 - missed


def chance_hit(k: int, right: NDArray, candidates: int) -> NDArray[np.float64]:
    """The same for a random ranking, in which every item ties."""
    return expected_hit(k, np.zeros_like(right), candidates - right, right)
