"""Cutting many texts into words, with one call of the tokenizer per distinct spelling."""

import itertools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maskmill.masking.words import END, Stream, ranges


class Lexicon:
    """`words_of` must treat what lies between two spaces on its own, as BERT's splitter does."""

    def __init__(self, words_of: Callable[[str], list[str]]) -> None:
        self._words_of = words_of
        self._numbers: dict[str, int] = {}
        self._spelt: dict[str, tuple[int, ...]] = {}

    @property
    def vocabulary(self) -> list[str]:
        return list(self._numbers)

    def _spell(self, piece: str) -> tuple[int, ...]:
        if piece not in self._spelt:
            numbers, words = self._numbers, self._words_of(piece)
            self._spelt[piece] = tuple(numbers.setdefault(word, len(numbers)) for word in words)
        return self._spelt[piece]

    def number(self, texts: pa.Array) -> Stream:
        pieces = pc.split_pattern(texts, " ")
        coded = pieces.flatten().dictionary_encode()
        spelt = [*map(self._spell, coded.dictionary.to_pylist()), (END,)]
        sizes = np.fromiter(map(len, spelt), np.int64)
        codes = np.insert(coded.indices.to_numpy(), pieces.offsets.to_numpy()[1:], len(spelt) - 1)
        words = np.fromiter(itertools.chain.from_iterable(spelt), np.int32)
        return words[ranges((sizes.cumsum() - sizes)[codes], sizes[codes])]
