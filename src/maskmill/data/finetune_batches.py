"""Finetuning batches for retrieval, questions and statements."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskmill.data.answers import soft_targets
from maskmill.data.augment import DRAWS_PER_IMAGE
from maskmill.data.corpus import Corpus
from maskmill.data.packing import Inputs, pack, pack_examples
from maskmill.data.sources.base import Kind
from maskmill.data.stream import Stream, other_examples, require_two_images
from maskmill.masking import Draws
from maskmill.settings import FinetuneSettings


class FinetuneBatch(NamedTuple):
    inputs: Inputs
    targets: Tensor  # (examples,) class numbers, or (examples, answers) soft targets
    step_examples: int


class FinetuneBatches:
    """`answers` are the classes of a question task. Questions with none of them are left out."""

    def __init__(
        self,
        corpus: Corpus,
        kind: Kind,
        settings: FinetuneSettings,
        seed: int,
        answers: tuple[str, ...] = (),
    ) -> None:
        self._corpus, self._kind, self._settings = corpus, kind, settings
        self._classes = {answer: number for number, answer in enumerate(answers)}
        self._usable: NDArray[np.int64] | None = None
        if kind == "captions":
            require_two_images(corpus.image_rows[:, 0], corpus.store.folder)
        if kind == "questions":
            given = corpus.each("answers")
            self._usable = np.flatnonzero([bool(soft_targets(a, self._classes)) for a in given])
        size = len(corpus if self._usable is None else self._usable)
        self.stream = Stream(size, settings.batch_size, seed)

    def _targets(self, examples: NDArray[np.int64]) -> Tensor:
        if self._kind == "statements":
            return torch.tensor(self._corpus.values("label", examples))
        targets = np.zeros((len(examples), len(self._classes)), np.float32)
        for row, answers in enumerate(self._corpus.values("answers", examples)):
            for number, worth in soft_targets(answers, self._classes).items():
                targets[row, number] = worth
        return torch.from_numpy(targets)

    def _micro_batch(self, examples: NDArray[np.int64], draws: Draws) -> FinetuneBatch:
        corpus, settings = self._corpus, self._settings
        image_rows = corpus.image_rows[examples]
        augment = None
        if settings.augment:
            each = DRAWS_PER_IMAGE * image_rows.shape[1]
            augment = draws.uniform("augment", each).reshape(-1, DRAWS_PER_IMAGE)
        images = corpus.patches(image_rows.ravel(), augment)
        if self._kind != "captions":
            inputs = pack_examples(*corpus.texts(examples), images)
            return FinetuneBatch(inputs, self._targets(examples), settings.batch_size)
        # Each image meets its own caption first, then the negatives.
        negatives = other_examples(corpus.image_rows[:, 0], examples, draws, settings.negatives)
        captions = np.hstack([examples[:, None], negatives])
        pair = np.arange(captions.size)
        inputs = pack(*corpus.texts(captions.ravel()), images, pair, pair // captions.shape[1])
        first = torch.zeros(len(examples), dtype=torch.long)
        return FinetuneBatch(inputs, first, settings.batch_size)

    def step(self, step: int, parts: list[slice]) -> tuple[list[FinetuneBatch], dict[str, int]]:
        places, draws = self.stream.step(step)
        examples = places if self._usable is None else self._usable[places]
        self._corpus.selection.release()
        return [self._micro_batch(examples[part], draws[part]) for part in parts], {}
