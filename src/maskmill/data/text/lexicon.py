"""Cutting many texts into words, with one call of the tokenizer per distinct spelling."""

import itertools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskmill.masking.words import END, WordStream, ranges


class Lexicon:
    """Splits texts into words, and numbers the words in the order in which they first appear.

    words_of: splits a text into words. It must treat what lies between two spaces on its own, as
        BERT's splitter does, because its result for each such chunk is cached.
    """

    def __init__(self, words_of: Callable[[str], list[str]]) -> None:
        self._words_of = words_of
        self._numbers: dict[str, int] = {}
        self._cache: dict[str, tuple[int, ...]] = {}

    @property
    def vocabulary(self) -> list[str]:
        """The words seen so far, in the order of their numbers."""
        return list(self._numbers)

    def _word_numbers(self, chunk: str) -> tuple[int, ...]:
        if chunk not in self._cache:
            numbers = self._numbers
            words = self._words_of(chunk)
            self._cache[chunk] = tuple(numbers.setdefault(word, len(numbers)) for word in words)
        return self._cache[chunk]

    def number(self, texts: pa.Array) -> WordStream:
        """Return the word numbers of `texts`, with END after each text."""
        chunks = pc.split_pattern(texts, " ")
        coded = chunks.flatten().dictionary_encode()
        # The word numbers of each distinct chunk. One more entry stands for the end of a text.
        entries = [*map(self._word_numbers, coded.dictionary.to_pylist()), (END,)]
        sizes = np.fromiter(map(len, entries), np.int64)
        text_ends = chunks.offsets.to_numpy()[1:]
        codes = np.insert(coded.indices.to_numpy(), text_ends, len(entries) - 1)
        words = np.fromiter(itertools.chain.from_iterable(entries), np.int32)
        starts = sizes.cumsum() - sizes
        return words[ranges(starts[codes], sizes[codes])]
