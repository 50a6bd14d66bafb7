"""Cutting captions into the groups that `pmi` masks together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.pmi import PmiTable
from maskmill.masking.words import Stream, bounds


class Grouper:
    """Accepts a caption's table matches longest first, then leftmost, without overlaps.

    `vocabulary` is the one that numbers the captions to be grouped.
    """

    def __init__(self, table: PmiTable, vocabulary: Sequence[str]) -> None:
        numbers = {word: number for number, word in enumerate(table.vocabulary)}
        self._unknown = len(numbers)
        # END, which is -1, finds the last entry, so no match crosses into the next caption.
        self._renumber = np.array(
            [*(numbers.get(w, len(numbers)) for w in vocabulary), len(numbers)]
        )
        # A trie per length. Level j has the sorted keys of (node at level j - 1, word j).
        self._tries: dict[int, list[NDArray[np.int64]]] = {}
        self._opens: dict[int, NDArray[np.bool_]] = {}
        for length, kept in sorted(table.ngrams.items(), reverse=True):
            if len(kept.words):
                node, self._tries[length] = kept.words[:, 0].astype(np.int64), []
                self._opens[length] = np.bincount(node, minlength=self._unknown + 1) > 0
                for column in kept.words.T[1:]:
                    level, node = np.unique(self._key(node, column), return_inverse=True)
                    self._tries[length].append(level)

    def _key(self, node: NDArray, word: NDArray) -> NDArray[np.int64]:
        return node * (self._unknown + 1) + word

    def _matches(self, words: NDArray[np.int64], free: NDArray[np.bool_], length: int) -> NDArray:
        starts = np.flatnonzero(self._opens[length][words] & free)
        node = words[starts]
        for offset, level in enumerate(self._tries[length], start=1):
            key = self._key(node, words[starts + offset])
            node = np.searchsorted(level, key).clip(max=len(level) - 1)
            found = (level[node] == key) & free[starts + offset]
            starts, node = starts[found], node[found]
        return starts

    def joined(self, stream: Stream) -> NDArray[np.bool_]:
        """True at each word that is in the group of the word before it."""
        words = self._renumber[stream]
        free, joined = np.ones(len(words), bool), np.zeros(len(words), bool)
        for length in self._tries:
            starts = self._matches(words, free, length)
            while len(starts):
                # A match that no earlier one overlaps is certain, and rules out those inside it.
                inside = starts[np.diff(starts, prepend=-length) >= length, None] + np.arange(
                    length
                )
                free[inside], joined[inside[:, 1:]] = False, True
                starts = starts[free[starts]]
        return joined


def group_numbers(stream: Stream, joined: NDArray[np.bool_], width: int) -> NDArray[np.int64]:
    """(captions, width): each word's group number from 0, and -1 beyond a caption's end."""
    (starts, lengths), opened = bounds(stream), (~joined).cumsum()
    places = (starts[:, None] + np.arange(width)).clip(max=len(stream) - 1)
    return np.where(np.arange(width) < lengths[:, None], opened[places] - opened[starts, None], -1)


def grouped_words(stream: Stream, joined: NDArray[np.bool_]) -> NDArray[np.int64]:
    """How many of each caption's words share their group with another word."""
    grouped = joined | np.roll(joined, -1)
    return np.add.reduceat(grouped.astype(np.int64), bounds(stream)[0])
