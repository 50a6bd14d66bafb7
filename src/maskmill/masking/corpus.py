"""Counts over the pretraining captions, for a strategy that names the keyword `corpus`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class CorpusCounts:
    """Token frequencies in a corpus. Special tokens and padding are not counted.

    The arrays have the shape (vocabulary,). Index them with `captions.token_ids`.
    """

    token_counts: NDArray[np.int64]  # how often each token occurs
    caption_counts: NDArray[np.int64]  # in how many captions it occurs
    tokens: int  # the total number of tokens
    captions: int  # the total number of captions

    @classmethod
    def of(
        cls, blocks: Iterable[tuple[NDArray[np.integer], NDArray[np.integer]]], vocabulary: int
    ) -> "CorpusCounts":
        """Count `blocks` of token ids and word numbers, each of shape (captions, tokens)."""
        token_counts = np.zeros(vocabulary, np.int64)
        caption_counts = np.zeros(vocabulary, np.int64)
        captions = 0
        for token_ids, word_ids in blocks:
            sorted_ids = np.sort(np.where(word_ids >= 0, token_ids, -1), axis=1)
            is_first = np.diff(sorted_ids, axis=1, prepend=-1) != 0
            token_counts += np.bincount(sorted_ids[sorted_ids >= 0], minlength=vocabulary)
            caption_counts += np.bincount(sorted_ids[is_first], minlength=vocabulary)
            captions += len(token_ids)
        token_counts.flags.writeable = False
        caption_counts.flags.writeable = False
        return cls(token_counts, caption_counts, int(token_counts.sum()), captions)
