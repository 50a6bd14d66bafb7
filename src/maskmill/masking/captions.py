"""What a masking strategy may know about a batch of captions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError

# In the order in which `noun_verb` takes them (Uniform Masking, section 2.3).
WORD_CLASSES = ("NOUN", "PROPN", "VERB", "ADJ", "ADV", "OTHER")


def class_number(tag: str) -> int:
    """Return the index in WORD_CLASSES of a universal part-of-speech tag.

    Any tag that is not listed counts as OTHER. That includes AUX, which is not a VERB.
    """
    return WORD_CLASSES.index(tag if tag in WORD_CLASSES else "OTHER")


@dataclass(frozen=True)
class Captions:
    """A batch of tokenized captions. Every array has the shape (batch, tokens).

    word_ids: each token's word number within its caption, from 0.
    classes: each token's index in WORD_CLASSES. Only `noun_verb` reads it.
    group_ids: each token's PMI group number within its caption, from 0. Only `pmi` reads it.
    tokens: each token as text, such as "##board". Only a user's own strategy reads it.
    token_ids: each token's number in the vocabulary.

    The first three are -1 at [CLS], [SEP] and padding. The last two hold those tokens as well.
    """

    word_ids: NDArray[np.integer]
    classes: NDArray[np.integer] | None = None
    group_ids: NDArray[np.integer] | None = None
    tokens: NDArray[np.str_] | None = None
    token_ids: NDArray[np.integer] | None = None

    def __getitem__(self, rows: NDArray | slice | tuple[slice, slice]) -> "Captions":
        optional = (self.classes, self.group_ids, self.tokens, self.token_ids)
        sliced: list = [None if array is None else array[rows] for array in optional]
        return Captions(self.word_ids[rows], *sliced)

    @property
    def maskable(self) -> NDArray[np.bool_]:
        """True at every token but [CLS], [SEP] and padding."""
        return self.word_ids >= 0

    @property
    def token_numbers(self) -> NDArray[np.int64]:
        """Each maskable token's number within its caption, from 0, and -1 at the others."""
        return np.where(self.maskable, self.maskable.cumsum(axis=1) - 1, -1)

    @cached_property
    def tags(self) -> NDArray[np.str_]:
        """Each token's class by name, and "" where it has none."""
        if self.classes is None:
            raise InputError("`tags` needs each token's word class: give Captions its `classes`.")
        return np.array([*WORD_CLASSES, ""])[self.classes]

    @cached_property
    def words(self) -> NDArray[np.str_]:
        """The whole word that each token is a piece of, and "" where there is none."""
        if self.tokens is None:
            raise InputError("`words` needs each token's text: give Captions its `tokens`.")
        word_ids = self.word_ids[self.maskable]
        pieces = self.tokens[self.maskable].tolist()
        rows = np.nonzero(self.maskable)[0]
        begins_word = (np.diff(word_ids, prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 0)
        words: list[str] = []
        for piece, is_first in zip(pieces, begins_word.tolist(), strict=True):
            if is_first:
                words.append(piece)
            else:
                words[-1] += piece.removeprefix("##")
        word_index = np.full(self.word_ids.shape, -1)  # -1 finds the "" at the end.
        word_index[self.maskable] = begins_word.cumsum() - 1
        return np.array([*words, ""])[word_index]


def per_token(values: NDArray, unit_ids: NDArray[np.integer], fill: int) -> NDArray:
    """Give each token the value of its unit (token, word or group), and `fill` if it has none.

    values: (batch, units), where column j belongs to a caption's unit j.
    unit_ids: (batch, tokens), each token's unit number, or -1.
    Returns (batch, tokens).
    """
    row_starts = np.arange(len(values))[:, None] * values.shape[1]
    token_values = values.take(row_starts + np.maximum(unit_ids, 0))
    return np.where(unit_ids >= 0, token_values, fill).astype(values.dtype)
