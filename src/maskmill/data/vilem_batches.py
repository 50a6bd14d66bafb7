"""ViLEM's batches: each image with its caption, once clean and once with words edited."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskmill.data.augment import DRAWS_PER_IMAGE
from maskmill.data.corpus import Corpus
from maskmill.data.editing.cache import Edits
from maskmill.data.squares import Squares
from maskmill.data.stream import Stream, require_two_images
from maskmill.masking.editing import Editing


class VilemBatch(NamedTuple):
    images: Tensor  # as `Squares` gives them
    ids: Tensor  # (examples, tokens)
    present: Tensor  # (examples, tokens): not padding
    edited_ids: Tensor  # (examples, tokens)
    words: Tensor  # the flat places of the tokens between [CLS] and [SEP]
    edits: Tensor  # the flat places of the edited ones
    # Of the whole optimiser step.
    step: int
    first: int  # this micro-batch's place in it
    step_images: Tensor  # (step's examples,): equal for captions of one image
    step_edits: int


@dataclass(frozen=True)
class Paired:
    corpus: Corpus
    squares: Squares
    edits: Edits | None = None


def _flat(marked: NDArray[np.bool_]) -> Tensor:
    return torch.from_numpy(np.flatnonzero(marked))


class VilemBatches:
    """The corpora end to end, shuffled together. Without `editing`, no word is edited."""

    def __init__(
        self,
        sources: Sequence[Paired],
        editing: Editing | None,
        batch_size: int,
        seed: int,
        augment: bool = False,
    ) -> None:
        for source in sources:
            require_two_images(source.corpus.image_rows[:, 0], source.corpus.store.folder)
        self._sources, self._editing, self._augment = sources, editing, augment
        self._starts = np.cumsum([0] + [len(source.corpus) for source in sources])
        self.stream = Stream(int(self._starts[-1]), batch_size, seed)

    def _images(self, source_of: NDArray, numbers: NDArray, draws: NDArray) -> Tensor:
        order = np.argsort(source_of, kind="stable")
        taken = [
            source.squares.take(numbers[here], draws[here] if self._augment else None)
            for n, source in enumerate(self._sources)
            if (here := source_of == n).any()
        ]
        return torch.from_numpy(np.concatenate(taken)[np.argsort(order)])

    def step(self, step: int, parts: list[slice]) -> tuple[list[VilemBatch], dict[str, int]]:
        """This rank's micro-batches, and the counts of the whole global batch."""
        examples, draws = self.stream.step(step)
        source_of = np.searchsorted(self._starts, examples, side="right") - 1
        shape = (len(examples), self._sources[0].corpus.store.token_ids.width)
        clean, edited = np.empty(shape, np.int64), np.empty(shape, np.int64)
        lengths, numbers, synonyms = np.empty(shape[0], np.int64), np.empty(shape[0], np.int64), 0
        for n, source in enumerate(self._sources):
            here, corpus = source_of == n, source.corpus
            own = examples[here] - self._starts[n]
            clean[here], lengths[here] = corpus.texts(own)
            edited[here], numbers[here] = clean[here], corpus.image_rows[own, 0]
            if self._editing and source.edits:
                result = source.edits.edit(corpus.rows[own], self._editing, draws[here])
                edited[here], synonyms = result.token_ids, synonyms + int(result.synonym.sum())
            corpus.selection.release()
        changed, augment = edited != clean, draws.uniform("augment", DRAWS_PER_IMAGE)
        batches = []
        for part in parts:
            columns, ends = np.arange(width := lengths[part].max()), lengths[part, None]
            batch = VilemBatch(
                self._images(source_of[part], numbers[part], augment[part]),
                torch.tensor(clean[part, :width]),
                torch.from_numpy(columns < ends),
                torch.tensor(edited[part, :width]),
                words=_flat((columns > 0) & (columns < ends - 1)),
                edits=_flat(changed[part, :width]),
                step=step,
                first=part.start,
                step_images=torch.from_numpy(numbers * len(self._sources) + source_of),
                step_edits=int(changed.sum()),
            )
            batches.append(batch)
        return batches, {
            "selected": int(changed.sum()),
            "maskable": int((lengths - 2).sum()),
            "unmasked_captions": int((~changed.any(axis=1)).sum()),
            "synonyms": synonyms,
        }
