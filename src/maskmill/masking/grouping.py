"""Cutting captions into the groups that `pmi` masks together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.pmi import PmiTable
from maskmill.masking.words import WordStream, bounds


class Grouper:
    """Finds a PMI table's n-grams in captions: longest first, then leftmost, without overlaps.

    `vocabulary` is the one that numbers the captions to be grouped. It need not be the table's.
    """

    def __init__(self, table: PmiTable, vocabulary: Sequence[str]) -> None:
        numbers = {word: number for number, word in enumerate(table.vocabulary)}
        self._unknown = len(numbers)
        # This maps the captions' word numbers to the table's. END, which is -1, finds the last
        # entry and becomes an unknown word, so no match crosses into the next caption.
        table_numbers = [numbers.get(word, self._unknown) for word in vocabulary]
        self._renumber = np.array([*table_numbers, self._unknown])
        # A trie per length. Level j has the sorted keys of (node at level j - 1, word j).
        self._tries: dict[int, list[NDArray[np.int64]]] = {}
        # For each length, whether a word begins any n-gram.
        self._is_first_word: dict[int, NDArray[np.bool_]] = {}
        for length, ngrams in sorted(table.ngrams.items(), reverse=True):
            if len(ngrams.words):
                node = ngrams.words[:, 0].astype(np.int64)
                self._tries[length] = []
                self._is_first_word[length] = np.bincount(node, minlength=self._unknown + 1) > 0
                for column in ngrams.words.T[1:]:
                    level, node = np.unique(self._key(node, column), return_inverse=True)
                    self._tries[length].append(level)

    def _key(self, node: NDArray, word: NDArray) -> NDArray[np.int64]:
        """Combine a trie node and the next word into one number."""
        return node * (self._unknown + 1) + word

    def _matches(self, words: NDArray[np.int64], free: NDArray[np.bool_], length: int) -> NDArray:
        """Return where the table's n-grams of `length` start, among the `free` words.

        The matches may overlap each other.
        """
        starts = np.flatnonzero(self._is_first_word[length][words] & free)
        node = words[starts]
        for offset, level in enumerate(self._tries[length], start=1):
            key = self._key(node, words[starts + offset])
            node = np.searchsorted(level, key).clip(max=len(level) - 1)
            is_match = (level[node] == key) & free[starts + offset]
            starts = starts[is_match]
            node = node[is_match]
        return starts

    def joined(self, stream: WordStream) -> NDArray[np.bool_]:
        """Return a mask over `stream`: True at each word that continues a group."""
        words = self._renumber[stream]
        free = np.ones(len(words), bool)
        joined = np.zeros(len(words), bool)
        for length in self._tries:
            starts = self._matches(words, free, length)
            while len(starts):
                # Accept each match that no earlier one overlaps. That rules out the matches that
                # start inside it, and the rest go into the next round.
                is_accepted = np.diff(starts, prepend=-length) >= length
                covered = starts[is_accepted, None] + np.arange(length)
                free[covered] = False
                joined[covered[:, 1:]] = True
                starts = starts[free[starts]]
        return joined


def group_numbers(stream: WordStream, joined: NDArray[np.bool_], width: int) -> NDArray[np.int64]:
    """Return (captions, width): each word's group number from 0, and -1 beyond a caption's end.

    `joined` is the result of `Grouper.joined` for `stream`.
    """
    starts, lengths = bounds(stream)
    groups_so_far = (~joined).cumsum()
    positions = (starts[:, None] + np.arange(width)).clip(max=len(stream) - 1)
    is_word = np.arange(width) < lengths[:, None]
    return np.where(is_word, groups_so_far[positions] - groups_so_far[starts, None], -1)


def grouped_words(stream: WordStream, joined: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return, for each caption, how many of its words share a group with another word."""
    grouped = joined | np.roll(joined, -1)
    return np.add.reduceat(grouped.astype(np.int64), bounds(stream)[0])
