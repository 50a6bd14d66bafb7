"""A dual encoder's scores, and reranking the best of them with a joint model's."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core.tensors import load_tensors, save_tensors
from maskmill.scoring.recall import SIDES, Blocks, Ints, own_pairs, standing

_IMAGES_PER_BLOCK = 256
_BELOW_ANY_LOGIT = -1e6


class DualScores:
    """A dual encoder's (images, captions) scores, computed a few images at a time.

    images, texts: (items, embedding). A score is the dot product of two embeddings.
    """

    def __init__(self, images: NDArray[np.float32], texts: NDArray[np.float32]) -> None:
        self.images = images
        self.texts = texts
        self._columns = texts.astype(np.float64).T

    def rows(self, chosen: slice | NDArray[np.integer]) -> NDArray[np.float32]:
        """Return the (chosen images, captions) scores.

        They are summed in fp64 and then rounded, so a score does not depend on the rows beside it.
        """
        return (self.images[chosen].astype(np.float64) @ self._columns).astype(np.float32)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """Yield all scores in order, as blocks of shape (some images, captions)."""
        starts = range(0, len(self.images), _IMAGES_PER_BLOCK)
        return (self.rows(slice(start, start + _IMAGES_PER_BLOCK)) for start in starts)

    @staticmethod
    def path(run: Path, split: str) -> Path:
        return run / f"embeddings-{split}.safetensors"

    def save(self, run: Path, split: str) -> None:
        tensors = {"images": torch.from_numpy(self.images), "texts": torch.from_numpy(self.texts)}
        save_tensors(self.path(run, split), "embeddings", tensors, {})

    @classmethod
    def load(cls, run: Path, split: str) -> "DualScores":
        tensors, _ = load_tensors(cls.path(run, split), "embeddings")
        return cls(tensors["images"].numpy(), tensors["texts"].numpy())


def _top_per_column(scores: NDArray, count: int) -> NDArray:
    """Return (count, columns): each column's highest scores, with the lowest of them in row 0.

    A column with fewer than `count` scores is padded with -inf.
    """
    padded = np.pad(scores, ((max(0, count - len(scores)), 0), (0, 0)), constant_values=-np.inf)
    return np.partition(padded, -count, axis=0)[-count:]


class Shortlists:
    """Each query's top k items under the dual encoder.

    An item is listed if it scores above the query's cutoff, which is its (k + 1)-th best score. So
    items that tie across the cutoff are all left off.
    """

    def __init__(self, dual: DualScores, k: int) -> None:
        self._dual = dual
        k = min(k, max(len(dual.images), len(dual.texts)))
        image_cutoffs = []
        top_per_text = np.empty((0, len(dual.texts)), np.float32)
        for block in dual.blocks():
            image_cutoffs.append(_top_per_column(block.T, k + 1)[0])
            top_per_text = _top_per_column(np.vstack([top_per_text, block]), k + 1)
        self._cutoff_of_image = np.concatenate(image_cutoffs)
        self._cutoff_of_text = top_per_text[0]

    def _scores_and_masks(self, rows: slice) -> tuple[NDArray, dict[str, NDArray[np.bool_]]]:
        """Return these images' dual scores, and by side a mask of the shortlisted pairs."""
        scores = self._dual.rows(rows)
        cutoffs = {"image": self._cutoff_of_text, "text": self._cutoff_of_image[rows, None]}
        return scores, {side: scores > cutoff for side, cutoff in cutoffs.items()}

    def wanted(self, rows: slice) -> NDArray[np.bool_]:
        """Return the (images in `rows`, captions) mask of the pairs that the joint model scores."""
        _, listed = self._scores_and_masks(rows)
        return listed["image"] | listed["text"]

    def reordered(self, joint: Blocks) -> dict[str, Blocks]:
        """Return, by side, scores that put each shortlist first, in the joint model's order.

        The other items follow in the dual encoder's order.
        """

        def merged(side: str) -> Iterator[NDArray]:
            start = 0
            for block in joint():
                scores, listed = self._scores_and_masks(slice(start, start + len(block)))
                start += len(block)
                yield np.where(listed[side], block, scores.astype(np.float64) + _BELOW_ANY_LOGIT)

        return {side: partial(merged, side) for side in SIDES}

    def ranks(self, joint: Blocks, image_of: Ints) -> dict[str, NDArray[np.float64]]:
        """Return each query's retrieval rank after reranking, by side."""
        by_side = self.reordered(joint).items()
        return {side: standing(blocks, side, own_pairs(image_of)).rank for side, blocks in by_side}
