"""Cutting captions into the groups that `pmi` masks together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.pmi import PmiTable


class Grouper:
    """Accepts a caption's table matches longest first, then leftmost, without overlaps."""

    def __init__(self, table: PmiTable) -> None:
        self._numbers = {word: number for number, word in enumerate(table.vocabulary)}
        self._unknown = len(self._numbers)
        # A trie per length. Level j has the sorted keys of (node at level j - 1, word j).
        self._tries: dict[int, list[NDArray[np.int64]]] = {}
        for length, kept in sorted(table.ngrams.items(), reverse=True):
            if len(kept.words):
                node, self._tries[length] = kept.words[:, 0].astype(np.int64), []
                for column in kept.words.T[1:]:
                    level, node = np.unique(self._key(node, column), return_inverse=True)
                    self._tries[length].append(level)

    def _key(self, node: NDArray, word: NDArray) -> NDArray[np.int64]:
        return node * (self._unknown + 1) + word

    def _matches(self, words: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
        windows = words.shape[1] - length + 1
        node, found = words[:, :windows], np.ones((len(words), windows), bool)
        for offset, level in enumerate(self._tries[length], start=1):
            key = self._key(node, words[:, offset : offset + windows])
            node = np.searchsorted(level, key).clip(max=len(level) - 1)
            found &= level[node] == key
        return found

    def group(self, captions: Sequence[Sequence[str]]) -> NDArray[np.int64]:
        """(captions, words): each word's group number from 0, and -1 beyond a caption's end."""
        lengths = np.array([len(caption) for caption in captions], np.int64)
        exists: NDArray[np.bool_] = np.arange(lengths.max(initial=1)) < lengths[:, None]
        words: NDArray[np.int64] = np.full(exists.shape, self._unknown)
        words[exists] = [self._numbers.get(w, self._unknown) for c in captions for w in c]
        taken, opens = np.zeros_like(exists), np.ones_like(exists)
        for length in (n for n in self._tries if n <= words.shape[1]):
            for start, found in enumerate(self._matches(words, length).T):
                accepted = found & ~taken[:, start : start + length].any(axis=1)
                taken[accepted, start : start + length] = True
                opens[accepted, start + 1 : start + length] = False
        return np.where(exists, opens.cumsum(axis=1) - 1, -1)


def count_grouped(groups: NDArray[np.int64]) -> int:
    """How many words share their group with another word."""
    joined = np.pad((groups[:, 1:] == groups[:, :-1]) & (groups[:, 1:] >= 0), ((0, 0), (1, 1)))
    return int((joined[:, 1:] | joined[:, :-1]).sum())
