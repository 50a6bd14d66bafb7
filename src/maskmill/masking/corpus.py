"""Counts over the pretraining captions, for a strategy that names the keyword `corpus`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class CorpusCounts:
    """Index the arrays with `captions.token_ids`. Special tokens and padding are not counted."""

    token_counts: NDArray[np.int64]  # how often each token occurs
    caption_counts: NDArray[np.int64]  # in how many captions it occurs
    tokens: int
    captions: int

    @classmethod
    def of(
        cls, blocks: Iterable[tuple[NDArray[np.integer], NDArray[np.integer]]], vocabulary: int
    ) -> "CorpusCounts":
        """Count `blocks` of token ids and word numbers, each of shape (captions, tokens)."""
        token_counts = np.zeros(vocabulary, np.int64)
        caption_counts = np.zeros(vocabulary, np.int64)
        captions = 0
        for token_ids, word_ids in blocks:
            ordered = np.sort(np.where(word_ids >= 0, token_ids, -1), axis=1)
            is_first = np.diff(ordered, axis=1, prepend=-1) != 0
            token_counts += np.bincount(ordered[ordered >= 0], minlength=vocabulary)
            caption_counts += np.bincount(ordered[is_first], minlength=vocabulary)
            captions += len(token_ids)
        token_counts.flags.writeable = caption_counts.flags.writeable = False
        return cls(token_counts, caption_counts, int(token_counts.sum()), captions)
