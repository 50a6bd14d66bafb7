"""What a masking strategy may know about a batch of captions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maskmill.errors import InputError

# In the order in which `noun_verb` takes them (Uniform Masking, section 2.3).
WORD_CLASSES = ("NOUN", "PROPN", "VERB", "ADJ", "ADV", "OTHER")


def class_number(tag: str) -> int:
    """The place of a universal part-of-speech tag in WORD_CLASSES. AUX is not VERB."""
    return WORD_CLASSES.index(tag if tag in WORD_CLASSES else "OTHER")


@dataclass(frozen=True)
class Captions:
    """Arrays of shape (batch, tokens), with -1 at [CLS], [SEP] and padding.

    word_ids: each token's word number within its caption, from 0.
    classes: each token's place in WORD_CLASSES. Only `noun_verb` reads it.
    group_ids: each token's PMI group number within its caption, from 0. Only `pmi` reads it.
    tokens: each token as text, such as "##board". Only a user's own strategy reads it.
    token_ids: each token's number in the vocabulary. Special tokens and padding have theirs.
    """

    word_ids: NDArray[np.integer]
    classes: NDArray[np.integer] | None = None
    group_ids: NDArray[np.integer] | None = None
    tokens: NDArray[np.str_] | None = None
    token_ids: NDArray[np.integer] | None = None

    def __getitem__(self, rows: NDArray | slice | tuple[slice, slice]) -> "Captions":
        optional = (self.classes, self.group_ids, self.tokens, self.token_ids)
        taken: list = [None if array is None else array[rows] for array in optional]
        return Captions(self.word_ids[rows], *taken)

    @property
    def maskable(self) -> NDArray[np.bool_]:
        return self.word_ids >= 0

    @property
    def token_numbers(self) -> NDArray[np.int64]:
        """Each maskable token's number within its caption, from 0."""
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
        ids, pieces = self.word_ids[self.maskable], self.tokens[self.maskable].tolist()
        rows = np.nonzero(self.maskable)[0]
        begins = (np.diff(ids, prepend=-1) != 0) | (np.diff(rows, prepend=-1) != 0)
        spelled: list[str] = []
        for piece, first in zip(pieces, begins.tolist(), strict=True):
            spelled.append(piece if first else spelled.pop() + piece.removeprefix("##"))
        numbers = np.full(self.word_ids.shape, -1)
        numbers[self.maskable] = begins.cumsum() - 1
        return np.array([*spelled, ""])[numbers]


def per_token(values: NDArray, unit_ids: NDArray[np.integer], fill: int) -> NDArray:
    """Give each token the value of its unit (token, word or group), and `fill` if it has none."""
    starts = np.arange(len(values))[:, None] * values.shape[1]
    spread = values.take(starts + np.maximum(unit_ids, 0))
    return np.where(unit_ids >= 0, spread, fill).astype(values.dtype)
