"""A dual encoder's scores, and reranking the best of them with a joint model's."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.scoring.recall import SIDES, Blocks, Ints, own_pairs, standing
from maskmill.tensors import load_tensors, save_tensors

_ROWS = 256
_BELOW_ANY_LOGIT = -1e6


class DualScores:
    """The dot products of two sets of embeddings, a few images at a time."""

    def __init__(self, images: NDArray[np.float32], texts: NDArray[np.float32]) -> None:
        self.images, self.texts = images, texts
        self._columns = texts.astype(np.float64).T

    def rows(self, chosen: slice | NDArray[np.integer]) -> NDArray[np.float32]:
        """Summed in fp64 and rounded, so that a score does not depend on the rows beside it."""
        return (self.images[chosen].astype(np.float64) @ self._columns).astype(np.float32)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        return (self.rows(slice(n, n + _ROWS)) for n in range(0, len(self.images), _ROWS))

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


def _best(scores: NDArray, count: int) -> NDArray:
    """The `count` highest of each column, the lowest of them first. Too few are made up by -inf."""
    padded = np.pad(scores, ((max(0, count - len(scores)), 0), (0, 0)), constant_values=-np.inf)
    return np.partition(padded, -count, axis=0)[-count:]


class Shortlists:
    """Each query's best k items. Items that tie across the cut are all left off, so ties lose."""

    def __init__(self, dual: DualScores, k: int) -> None:
        self._dual, k = dual, min(k, max(len(dual.images), len(dual.texts)))
        by_image, by_text = [], np.empty((0, len(dual.texts)), np.float32)
        for block in dual.blocks():
            by_image.append(_best(block.T, k + 1)[0])
            by_text = _best(np.vstack([by_text, block]), k + 1)
        self._cut_of_image, self._cut_of_text = np.concatenate(by_image), by_text[0]

    def _listed(self, rows: slice) -> tuple[NDArray, dict[str, NDArray[np.bool_]]]:
        scores = self._dual.rows(rows)
        cuts = {"image": self._cut_of_text, "text": self._cut_of_image[rows, None]}
        return scores, {side: scores > cut for side, cut in cuts.items()}

    def wanted(self, rows: slice) -> NDArray[np.bool_]:
        """(images, captions): the pairs that the joint model must score."""
        return np.logical_or(*self._listed(rows)[1].values())

    def reordered(self, joint: Blocks) -> dict[str, Blocks]:
        """By side, scores that put the shortlist first, in the joint model's order."""

        def merged(side: str) -> Iterator[NDArray]:
            start = 0
            for block in joint():
                scores, listed = self._listed(slice(start, start := start + len(block)))
                yield np.where(listed[side], block, scores.astype(np.float64) + _BELOW_ANY_LOGIT)

        return {side: partial(merged, side) for side in SIDES}

    def ranks(self, joint: Blocks, image_of: Ints) -> dict[str, Ints]:
        by_side = self.reordered(joint).items()
        return {side: standing(blocks, side, own_pairs(image_of)).rank for side, blocks in by_side}
