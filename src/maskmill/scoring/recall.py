"""Recall@k in both directions, from a score matrix that need not fit in memory."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from maskmill.errors import MaskmillError

KS = (1, 5, 10)
Ints = NDArray[np.int64]


def retrieval_ranks(
    blocks: Callable[[], Iterable[NDArray[np.floating]]], image_of: Ints
) -> dict[str, Ints]:
    """The rank of the right "image" for each caption, and of the best right "text" for each image.

    blocks: yields the (images, captions) scores, some rows at a time. It is called twice.
    image_of: each caption's row.
    A rank is 1 + the wrong candidates that score at least as high, so ties lose.
    """
    true_score = np.empty(len(image_of))
    text_ranks, start = [], 0
    for block in blocks():
        if not np.isfinite(block).all():
            raise MaskmillError("The model gave a score that is not finite, so it has no recall.")
        own = image_of == np.arange(start, start + len(block))[:, None]
        rows, columns = np.nonzero(own)
        true_score[columns] = block[rows, columns]
        best = np.where(own, block, -np.inf).max(axis=1, keepdims=True)
        text_ranks.append(1 + ((block >= best) & ~own).sum(axis=1))
        start += len(block)
    # The right image counts itself, which supplies the 1.
    image_ranks = np.zeros(len(image_of), np.int64)
    for block in blocks():
        image_ranks += (block >= true_score).sum(axis=0)
    return {"image": image_ranks, "text": np.concatenate(text_ranks)}


def recalls(ranks: dict[str, Ints]) -> dict[str, float]:
    """In percent. A metric is named for what is retrieved: image_r1 has captions as queries."""
    return {f"{side}_r{k}": 100 * float((r <= k).mean()) for side, r in ranks.items() for k in KS}


def chance_recalls(image_of: Ints) -> dict[str, float]:
    """What a random ranking gets on average."""
    own, total = np.bincount(image_of).tolist(), len(image_of)
    chance = {f"image_r{k}": 100 * min(1, k / len(own)) for k in KS}
    for k in KS:
        top = min(k, total)
        missed = np.mean([math.comb(total - n, top) / math.comb(total, top) for n in own])
        chance[f"text_r{k}"] = 100 * float(1 - missed)
    return chance
