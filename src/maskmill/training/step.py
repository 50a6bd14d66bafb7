"""One global batch as objectives see it. Each part is computed only when it is first used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin
from maskmill.core.settings import PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.data.stream import other_examples
from maskmill.masking import WORD_CLASSES, Captions, Draws, corrupt
from maskmill.masking.draws import permutation
from maskmill.masking.editing import Edited, Editing, select_words
from maskmill.models.base import Model
from maskmill.training.corruption import Masking

Ints = NDArray[np.int64]


def load_images(
    corpora: Sequence[Corpus], numbers: Ints, augment: NDArray[np.float64] | None = None
) -> list[NDArray]:
    """Return the images with these numbers, in order.

    An image's number is `its row in its store * len(corpora) + its corpus's index`.
    augment: (images, DRAWS_PER_IMAGE) uniform draws, or None for no augmentation.
    """
    rows, corpus_of = np.divmod(numbers, len(corpora))
    loaded: dict[int, NDArray] = {}
    for index, corpus in enumerate(corpora):
        positions = np.flatnonzero(corpus_of == index)
        if len(positions):
            images = corpus.images(rows[positions], None if augment is None else augment[positions])
            loaded |= zip(positions.tolist(), images, strict=True)
    return [loaded[position] for position in range(len(numbers))]


@dataclass(frozen=True)
class Step:
    """One global batch. It implements `objectives.StepData`, which documents the properties.

    masking: selects the tokens. If None, `editing` picks words at its own rate, as ViLEM does.
    examples: (examples,) indices into the concatenated corpora.
    step, steps: the number of this step, and how many steps the run has.
    editing: for a run that edits words in place of masking them: which words, and into what.
    image_strategy: the user's code, if `settings.image_masking` names some.
    model: for a masking strategy that looks at the model or at images.
    alone: this rank draws the step without the other ranks, as in a trial pass.
    """

    corpora: Sequence[Corpus]
    masking: Masking | None
    examples: Ints
    draws: Draws
    seed: int = 0
    step: int = 0
    steps: int = 1
    settings: PretrainSettings = field(default_factory=PretrainSettings)
    editing: Editing | None = None
    image_strategy: Plugin | None = None
    model: Model | None = None
    alone: bool = False

    @property
    def size(self) -> int:
        return len(self.examples)

    def _by_corpus(self) -> Iterator[tuple[int, Corpus, NDArray[np.bool_], Ints]]:
        """Yield (index, corpus, in_corpus, local) for each corpus.

        in_corpus: (examples,), True for the examples that come from this corpus.
        local: those examples' indices within the corpus.
        """
        start = 0
        for index, corpus in enumerate(self.corpora):
            in_corpus = (start <= self.examples) & (self.examples < start + len(corpus))
            yield index, corpus, in_corpus, self.examples[in_corpus] - start
            start += len(corpus)

    @cached_property
    def _full_width(self) -> Captions:
        """The captions, padded to the store's full width."""
        shape = (self.size, self.corpora[0].store.token_ids.width)
        ids, words, classes, groups = (np.full(shape, -1) for _ in range(4))
        for _, corpus, in_corpus, local in self._by_corpus():
            store = corpus.store
            rows = corpus.rows[local]
            ids[in_corpus] = store.token_ids[rows]
            words[in_corpus] = store.word_ids[rows]
            classes[in_corpus] = store.classes[rows]
            if corpus.groups is not None:
                groups[in_corpus] = corpus.groups[rows]
        has_groups = self.corpora[0].groups is not None
        return Captions(words, classes, groups if has_groups else None, token_ids=ids)

    @cached_property
    def lengths(self) -> Ints:
        return self._full_width.maskable.sum(axis=1) + 2  # with [CLS] and [SEP]

    @cached_property
    def _trimmed(self) -> Captions:
        """The captions, padded only to the longest one, and without their tokens' text."""
        return self._full_width[:, : self.lengths.max()]

    @cached_property
    def captions(self) -> Captions:
        return replace(
            self._trimmed, tokens=self.corpora[0].store.tokenizer.spelling[self.token_ids]
        )

    @property
    def token_ids(self) -> Ints:
        return np.asarray(self._trimmed.token_ids)

    @cached_property
    def images(self) -> Ints:
        numbers = np.empty((self.size, self.corpora[0].image_rows.shape[1]), np.int64)
        for index, corpus, in_corpus, local in self._by_corpus():
            numbers[in_corpus] = (
                corpus.image_rows[local].astype(np.int64) * len(self.corpora) + index
            )
        return numbers[:, 0] if numbers.shape[1] == 1 else numbers

    @cached_property
    def other_images(self) -> Ints:
        wrong = np.empty(self.size, np.int64)
        for index, corpus, in_corpus, local in self._by_corpus():
            image_of = corpus.image_rows[:, 0]
            others = other_examples(image_of, local, self.draws[in_corpus], 1)[:, 0]
            wrong[in_corpus] = image_of[others].astype(np.int64) * len(self.corpora) + index
        if not self.settings.neighbour_negatives:
            return wrong
        # The stream is shuffled, so a neighbour's image is random too. `^ 1` pairs 0 with 1, 2 with
        # 3, and so on.
        neighbours = self.images[np.minimum(np.arange(self.size) ^ 1, self.size - 1)]
        return np.where(neighbours != self.images, neighbours, wrong)

    @cached_property
    def matches(self) -> NDArray[np.bool_]:
        return permutation(self.size, self.seed, self.step, "matches") < self.size // 2

    def other_texts(self, count: int) -> tuple[Ints, Ints]:
        ids = np.empty((self.size, count, self._full_width.word_ids.shape[1]), np.int64)
        lengths = np.empty((self.size, count), np.int64)
        for _, corpus, in_corpus, local in self._by_corpus():
            others = other_examples(corpus.image_rows[:, 0], local, self.draws[in_corpus], count)
            other_ids, other_lengths = corpus.texts(others.ravel())
            ids[in_corpus] = other_ids.reshape(len(local), count, ids.shape[2])
            lengths[in_corpus] = other_lengths.reshape(len(local), count)
        return ids, lengths

    def values(self, column: str) -> list:
        by_row: dict[int, object] = {}
        for _, corpus, in_corpus, local in self._by_corpus():
            rows = np.flatnonzero(in_corpus).tolist()
            by_row |= zip(rows, corpus.values(column, local), strict=True)
        return [by_row[row] for row in range(self.size)]

    @property
    def has_masks(self) -> bool:
        return self.masking.has_masks if self.masking else bool(self.editing and self.editing.rate)

    @cached_property
    def selected(self) -> NDArray[np.bool_]:
        masking = self.masking
        editing = self.editing
        if masking:
            # Spelling every token costs time, and only a user's strategy reads the text.
            captions = self._trimmed if isinstance(masking.strategy, str) else self.captions
            return masking.select(
                captions,
                self.draws,
                self.step,
                self.steps,
                lambda rows: load_images(self.corpora, self.images[rows]),
                self.model,
                self.alone,
            )
        return select_words(self._trimmed.maskable, editing.rate if editing else 0, self.draws)

    @cached_property
    def edited(self) -> Edited:
        editing = self.editing or Editing(0)
        width = self.token_ids.shape[1]
        padding = self._full_width.word_ids.shape[1] - width
        selected = np.pad(self.selected, ((0, 0), (0, padding)))
        edited = Edited(self.token_ids.copy(), *np.zeros((2, *self.selected.shape), bool))
        for _, corpus, in_corpus, local in self._by_corpus():
            if corpus.edits is None:
                raise InputError(
                    'step.edited needs the editor. Give the class `needs = ["edits"]`.'
                )
            rows = corpus.rows[local]
            allowed = selected[in_corpus] & corpus.edits.eligible(rows, editing.function_words)
            replaced = corpus.edits.replace(rows, allowed, self.draws[in_corpus], editing.synonyms)
            edited.token_ids[in_corpus] = replaced.token_ids[:, :width]
            edited.changed[in_corpus] = replaced.changed[:, :width]
            edited.synonym[in_corpus] = replaced.synonym[:, :width]
        return edited

    @cached_property
    def corrupted(self) -> Ints:
        shares = self.settings.corruption
        tokenizer = self.corpora[0].store.tokenizer
        if tokenizer.mask_id is None:
            raise InputError("step.corrupted needs a tokenizer with a mask token. Use another one.")
        edited = self.edited.token_ids if shares.edit else None
        return corrupt(
            self.token_ids,
            self.selected,
            self.draws,
            tokenizer.mask_id,
            tokenizer.ordinary_ids,
            shares,
            edited,
        )

    @cached_property
    def masked_texts(self) -> tuple[Ints, Ints]:
        """The captions that `masked_inputs` get, and their lengths.

        They are `corrupted` or, if the tokenizer has no mask token, without the selected tokens.
        """
        tokenizer = self.corpora[0].store.tokenizer
        if tokenizer.mask_id is not None:
            return self.corrupted, self.lengths
        lengths = self.lengths - self.selected.sum(axis=1)
        closed_up = np.take_along_axis(self.token_ids, self.selected.argsort(1, kind="stable"), 1)
        is_token = np.arange(closed_up.shape[1]) < lengths[:, None]
        return np.where(is_token, closed_up, tokenizer.pad_id), lengths

    def logged_counts(self) -> dict[str, int]:
        """Return this batch's token counts for the log, or none if the run corrupts nothing.

        "selected" counts the selected tokens or, in a run that only edits, the changed ones. A run
        that masks also gets "all CLASS" and "selected CLASS" for each word class.
        """
        if not (self.masking or self.editing):  # as in finetuning a model that fuses
            return {}
        only_edits = self.editing and not self.settings.masked_inputs
        affected = self.edited.changed if only_edits and self.has_masks else self.selected
        counts = {
            "selected": int(affected.sum()),
            "maskable": int((self.lengths - 2).sum()),
            "unmasked_captions": int((~affected.any(axis=1)).sum()),
        }
        if only_edits:
            return counts | {"synonyms": int(self.edited.synonym.sum()) if self.has_masks else 0}
        classes = np.asarray(self._trimmed.classes)
        for group, tokens in (("all", classes >= 0), ("selected", affected & (classes >= 0))):
            by_class = np.bincount(classes[tokens], minlength=len(WORD_CLASSES)).tolist()
            counts |= {f"{group} {name}": n for name, n in zip(WORD_CLASSES, by_class, strict=True)}
        return counts
