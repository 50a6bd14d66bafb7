"""Retrieval ranks and recalls, from a score matrix that need not fit in memory.

The matrix is (images, captions), and is read in blocks of rows. In this module a "rank" is a
position in a query's ranking.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import Diverged

KS = (1, 5, 10)  # the k of each recall@k
SIDES = ("image", "text")  # what is retrieved: the queries of "image" are captions
Ints = NDArray[np.int64]
# Each call yields the whole score matrix, in blocks of shape (some images, captions).
Blocks = Callable[[], Iterable[NDArray[np.floating]]]
# Given some images' rows in the matrix, it returns a mask of shape (those images, captions).
PairMask = Callable[[Ints], NDArray[np.bool_]]


@dataclass(frozen=True)
class Standing:
    """How each query's items compare with its best right item. Every field is (queries,)."""

    higher: Ints  # wrong items that score higher
    tied: Ints  # wrong items that score the same
    level: Ints  # right items that score the same, the best one included
    right: Ints  # all right items

    @property
    def rank(self) -> NDArray[np.float64]:
        """The first right item's rank, from 1, averaged over the orders of the tied items."""
        return 1 + self.higher + self.tied / (self.level + 1)

    def hit(self, k: int) -> NDArray[np.float64]:
        """Return each query's chance of a right item in the top k, with ties in a random order."""
        # Fill the top k's free places from the tied items. A miss draws a wrong item every time.
        missed = np.ones(len(self.higher))
        for drawn in range(k):
            has_room = self.higher + drawn < k
            left = np.maximum(self.tied + self.level - drawn, 1)
            missed *= np.where(has_room, np.maximum(self.tied - drawn, 0) / left, 1)
        return 1 - missed

    def by_chance(self, candidates: int) -> "Standing":
        """Return the standing of the same queries if all their `candidates` items tied."""
        return Standing(np.zeros_like(self.right), candidates - self.right, self.right, self.right)


def own_pairs(image_of: Ints) -> PairMask:
    """Mark each caption with its own image. `image_of` is (captions,): each caption's image."""
    return lambda images: images[:, None] == image_of


def pairs_by_wording(image_of: Ints, wording_of: Ints) -> PairMask:
    """Mark each caption with every image that has a caption of the same wording."""

    def pairs(images: Ints) -> NDArray[np.bool_]:
        rows, captions = np.nonzero(own_pairs(image_of)(images))
        has_wording = np.zeros((len(images), wording_of.max() + 1), bool)
        has_wording[rows, wording_of[captions]] = True
        return has_wording[:, wording_of]

    return pairs


def within_folds(image_of: Ints, size: int) -> PairMask:
    """Mark the pairs whose image and caption are in the same fold of `size` consecutive images."""
    return lambda images: images[:, None] // size == image_of // size


def _counts(scores: NDArray, right: NDArray[np.bool_], best: NDArray, axis: int) -> Ints:
    """Return (4, queries): the fields of `Standing`, with a query's items along `axis`."""
    same = scores == best
    masks = (scores > best, same & ~right, same & right, right)
    return np.stack([mask.sum(axis=axis) for mask in masks])


def standing(blocks: Blocks, side: str, right: PairMask, among: PairMask | None = None) -> Standing:
    """Compare each query's items with its best right item.

    side: what is retrieved, "image" or "text". For "image", `blocks` is called twice.
    right: marks the right pairs.
    among: marks the pairs that are candidates. None means all.
    """

    def marked_blocks() -> Iterator[tuple[NDArray, NDArray[np.bool_], NDArray]]:
        """Yield each block's scores, its mask of right pairs, and its scores with -inf if wrong."""
        start = 0
        for block in blocks():
            if not np.isfinite(block).all():
                raise Diverged("The model gave a score that is not finite, so it has no recall.")
            images = np.arange(start, start + len(block))
            start += len(block)
            is_candidate = among(images) if among else True
            scores = np.where(is_candidate, block, -np.inf) if among else block
            is_right = right(images) & is_candidate
            yield scores, is_right, np.where(is_right, scores, -np.inf)

    if side == "text":  # A query is a row, so each block holds whole queries.
        counts = [
            _counts(scores, is_right, right_scores.max(axis=1, keepdims=True), 1)
            for scores, is_right, right_scores in marked_blocks()
        ]
        return Standing(*np.hstack(counts))
    # A query is a column, which spans all blocks. One pass finds its best score, and one counts.
    best = np.max([right_scores.max(axis=0) for _, _, right_scores in marked_blocks()], axis=0)
    counts = [_counts(scores, is_right, best, 0) for scores, is_right, _ in marked_blocks()]
    return Standing(*np.sum(counts, axis=0))


def retrieval_ranks(blocks: Blocks, image_of: Ints) -> dict[str, NDArray[np.float64]]:
    """Return the rank of each caption's own "image", and of each image's best own "text"."""
    return {side: standing(blocks, side, own_pairs(image_of)).rank for side in SIDES}


def recalls(blocks: Mapping[str, Blocks], right: PairMask) -> dict[str, float]:
    """Return each recall@k in percent, given the scores that order each side's items.

    A metric is named for what is retrieved, so image_r1 has captions as queries.
    """
    standings = {side: standing(scores, side, right) for side, scores in blocks.items()}
    return {
        f"{side}_r{k}": 100 * float(standings[side].hit(k).mean()) for side in standings for k in KS
    }


def retrieval_outcomes(
    blocks: Mapping[str, Blocks], image_of: Ints, wording_of: Ints, fold_size: int | None = None
) -> dict[str, dict[str, Ints]]:
    """Return each side's columns of outcomes.

    blocks: by side, the scores that order its items.
    image_of, wording_of: (captions,), each caption's image and the id of its wording.
    fold_size: also rank within folds of this many images.

    The recalls come from the `fair_` columns, for which a caption is right for every image that
    has one of its wording. The columns without a prefix count only its own image.
    """
    by_side = {}
    right = pairs_by_wording(image_of, wording_of)
    for side, scores in blocks.items():
        strict = standing(scores, side, own_pairs(image_of))
        fair = standing(scores, side, right)
        columns = {"higher": strict.higher, "tied": strict.tied, "right": strict.right}
        columns |= {f"fair_{name}": counts for name, counts in vars(fair).items()}
        if fold_size:
            folded = standing(scores, side, right, within_folds(image_of, fold_size))
            images = image_of if side == "image" else np.arange(len(strict.higher))
            columns |= {"fold": images // fold_size}
            columns |= {f"fold_{name}": counts for name, counts in vars(folded).items()}
        by_side[side] = columns
    return by_side
