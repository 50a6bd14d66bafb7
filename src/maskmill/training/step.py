"""One global batch as objectives see it. Each part is drawn only if an objective asks for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.data.stream import other_examples
from maskmill.errors import InputError
from maskmill.masking import WORD_CLASSES, Captions, Draws, corrupt
from maskmill.masking.draws import permutation
from maskmill.masking.editing import Edited, Editing, select_words
from maskmill.models.base import Model
from maskmill.training.corruption import Corruption

Ints = NDArray[np.int64]


def load_images(
    corpora: Sequence[Corpus], numbers: Ints, augment: NDArray[np.float64] | None = None
) -> list[NDArray]:
    """An image's number is its row in its store, times the number of corpora, plus its corpus."""
    rows, corpus_of = np.divmod(numbers, len(corpora))
    loaded: dict[int, NDArray] = {}
    for number, corpus in enumerate(corpora):
        if len(here := np.flatnonzero(corpus_of == number)):
            images = corpus.images(rows[here], None if augment is None else augment[here])
            loaded |= zip(here.tolist(), images, strict=True)
    return [loaded[place] for place in range(len(numbers))]


@dataclass(frozen=True)
class Step:
    """Implements `objectives.StepData`, which describes its fields.

    examples: places in the corpora laid end to end.
    alone: this rank draws the step without the others, as in a trial.
    """

    corpora: Sequence[Corpus]
    corruption: Corruption
    examples: Ints
    draws: Draws
    seed: int = 0
    step: int = 0
    steps: int = 1
    neighbour_negatives: bool = False
    model: Model | None = None
    alone: bool = False

    @property
    def size(self) -> int:
        return len(self.examples)

    def _by_corpus(self) -> Iterator[tuple[int, Corpus, NDArray[np.bool_], Ints]]:
        """Yield each corpus with its number, the examples that are its, and their places in it."""
        start = 0
        for number, corpus in enumerate(self.corpora):
            here = (start <= self.examples) & (self.examples < start + len(corpus))
            yield number, corpus, here, self.examples[here] - start
            start += len(corpus)

    @cached_property
    def _stored(self) -> Captions:
        """The captions at the store's full width."""
        shape = (self.size, self.corpora[0].store.token_ids.width)
        ids, words, classes, groups = (np.full(shape, -1) for _ in range(4))
        for _, corpus, here, own in self._by_corpus():
            store, rows = corpus.store, corpus.rows[own]
            ids[here] = store.token_ids[rows]
            words[here] = store.word_ids[rows]
            classes[here] = store.classes[rows]
            if corpus.groups is not None:
                groups[here] = corpus.groups[rows]
        has_groups = self.corpora[0].groups is not None
        return Captions(words, classes, groups if has_groups else None, token_ids=ids)

    @cached_property
    def lengths(self) -> Ints:
        return self._stored.maskable.sum(axis=1) + 2

    @cached_property
    def _cut(self) -> Captions:
        """The captions as wide as the longest, without their tokens' text."""
        return self._stored[:, : self.lengths.max()]

    @cached_property
    def captions(self) -> Captions:
        return replace(self._cut, tokens=self.corpora[0].store.tokenizer.spelling[self.token_ids])

    @property
    def token_ids(self) -> Ints:
        return np.asarray(self._cut.token_ids)

    @cached_property
    def images(self) -> Ints:
        numbers = np.empty((self.size, self.corpora[0].image_rows.shape[1]), np.int64)
        for number, corpus, here, own in self._by_corpus():
            numbers[here] = corpus.image_rows[own].astype(np.int64) * len(self.corpora) + number
        return numbers[:, 0] if numbers.shape[1] == 1 else numbers

    @cached_property
    def other_images(self) -> Ints:
        wrong = np.empty(self.size, np.int64)
        for number, corpus, here, own in self._by_corpus():
            image_of = corpus.image_rows[:, 0]
            others = other_examples(image_of, own, self.draws[here], 1)[:, 0]
            wrong[here] = image_of[others].astype(np.int64) * len(self.corpora) + number
        if not self.neighbour_negatives:
            return wrong
        # The stream is shuffled, so a neighbour's image is random too.
        beside = self.images[np.minimum(np.arange(self.size) ^ 1, self.size - 1)]
        return np.where(beside != self.images, beside, wrong)

    @cached_property
    def matches(self) -> NDArray[np.bool_]:
        return permutation(self.size, self.seed, self.step, "matches") < self.size // 2

    def other_texts(self, count: int) -> tuple[Ints, Ints]:
        ids = np.empty((self.size, count, self._stored.word_ids.shape[1]), np.int64)
        lengths = np.empty((self.size, count), np.int64)
        for _, corpus, here, own in self._by_corpus():
            others = other_examples(corpus.image_rows[:, 0], own, self.draws[here], count)
            found_ids, found_lengths = corpus.texts(others.ravel())
            ids[here] = found_ids.reshape(len(own), count, ids.shape[2])
            lengths[here] = found_lengths.reshape(len(own), count)
        return ids, lengths

    def values(self, column: str) -> list:
        found: dict[int, object] = {}
        for _, corpus, here, own in self._by_corpus():
            found |= zip(np.flatnonzero(here).tolist(), corpus.values(column, own), strict=True)
        return [found[row] for row in range(self.size)]

    @property
    def has_masks(self) -> bool:
        masking, editing = self.corruption.masking, self.corruption.editing
        return masking.has_masks if masking else bool(editing and editing.rate)

    @cached_property
    def selected(self) -> NDArray[np.bool_]:
        masking, editing = self.corruption.masking, self.corruption.editing
        if masking:
            # Spelling every token costs time, and only a user's strategy reads the text.
            captions = self._cut if isinstance(masking.strategy, str) else self.captions
            return masking.select(
                captions,
                self.draws,
                self.step,
                self.steps,
                lambda rows: load_images(self.corpora, self.images[rows]),
                self.model,
                self.alone,
            )
        return select_words(self._cut.maskable, editing.rate if editing else 0, self.draws)

    @cached_property
    def edited(self) -> Edited:
        editing, width = self.corruption.editing or Editing(0), self.token_ids.shape[1]
        wanted = np.pad(self.selected, ((0, 0), (0, self._stored.word_ids.shape[1] - width)))
        edited = Edited(self.token_ids.copy(), *np.zeros((2, *self.selected.shape), bool))
        for _, corpus, here, own in self._by_corpus():
            if corpus.edits is None:
                raise InputError(
                    'step.edited needs the editor. Give the class `needs = ["edits"]`.'
                )
            rows = corpus.rows[own]
            allowed = wanted[here] & corpus.edits.eligible(rows, editing.function_words)
            found = corpus.edits.replace(rows, allowed, self.draws[here], editing.synonyms)
            edited.token_ids[here] = found.token_ids[:, :width]
            edited.changed[here] = found.changed[:, :width]
            edited.synonym[here] = found.synonym[:, :width]
        return edited

    @cached_property
    def corrupted(self) -> Ints:
        shares, tokenizer = self.corruption.shares, self.corpora[0].store.tokenizer
        assert shares is not None
        edited = self.edited.token_ids if shares.edit else None
        known = (tokenizer.mask_id, tokenizer.ordinary_ids, shares, edited)
        return corrupt(self.token_ids, self.selected, self.draws, *known)

    def logged_counts(self) -> dict[str, int]:
        """Count the tokens that were selected, or in a run that only edits, those changed."""
        corruption = self.corruption
        if corruption == Corruption():  # as in finetuning a model that fuses
            return {}
        only_edits = corruption.shares is None
        spoilt = self.edited.changed if only_edits and self.has_masks else self.selected
        counts = {
            "selected": int(spoilt.sum()),
            "maskable": int((self.lengths - 2).sum()),
            "unmasked_captions": int((~spoilt.any(axis=1)).sum()),
        }
        if only_edits:
            return counts | {"synonyms": int(self.edited.synonym.sum()) if self.has_masks else 0}
        classes = np.asarray(self._cut.classes)
        for what, tokens in (("all", classes >= 0), ("selected", spoilt & (classes >= 0))):
            by_class = np.bincount(classes[tokens], minlength=len(WORD_CLASSES)).tolist()
            counts |= {f"{what} {name}": n for name, n in zip(WORD_CLASSES, by_class, strict=True)}
        return counts
