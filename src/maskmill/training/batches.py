"""The batch builder: from a step's number to the micro-batches that its objectives asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.images.augment import DRAWS_PER_IMAGE
from maskmill.data.store.corpus import Corpus
from maskmill.data.stream import Stream, require_two_images
from maskmill.errors import InputError
from maskmill.models.base import Model
from maskmill.models.packing import Batch, pad_images, pad_texts
from maskmill.objectives.api import HasArrays, HasViews, PerExample, View
from maskmill.plugins import user_errors
from maskmill.settings import TrainSettings
from maskmill.training.corruption import Corruption
from maskmill.training.step import Step, load_images
from maskmill.training.views import check_views, pack_views

# One rank's micro-batches, and the counts of the whole global batch that are logged.
StepBatches = tuple[list[Batch], dict[str, int]]


@dataclass(frozen=True)
class BatchOptions:
    corruption: Corruption = field(default_factory=Corruption)
    embeds: bool = False  # an objective needs each clean caption and its image apart
    augment: bool = False
    max_patches: int | None = None
    neighbour_negatives: bool = False
    usable: NDArray[np.int64] | None = None  # the examples to train on, if not all


class _Images:
    """The images of one micro-batch. Each is read once, however many pairs show it."""

    def __init__(self, step: Step, rows: slice, augment: bool) -> None:
        self._step, self._rows, self._augment = step, rows, augment
        self._place_of: dict[tuple[int, ...], int] = {}
        self.loaded: list[NDArray] = []

    def places(self, numbers: NDArray[np.integer] | None, count: int) -> NDArray[np.int64]:
        """Load (examples, images each) of numbers, and return their places in `loaded`."""
        if numbers is None:
            if () not in self._place_of:
                one = load_images(self._step.corpora, self._step.images[:1].ravel())[0]
                self._place_of[()] = len(self.loaded)
                self.loaded.append(one[:0, :0])
            return np.full((count, 1), self._place_of[()])
        numbers = numbers.reshape(count, -1)
        flat, draws = numbers.ravel(), None
        keys: list[tuple[int, ...]] = [(number,) for number in flat.tolist()]
        if self._augment:  # Each example then has its own version of an image.
            each = DRAWS_PER_IMAGE * numbers.shape[1]
            draws = self._step.draws[self._rows].uniform("augment", each).reshape(len(flat), -1)
            keys = [(*key, n) for n, key in enumerate(keys)]
        new = {key: n for n, key in enumerate(keys) if key not in self._place_of}
        wanted = np.array(list(new.values()), np.int64)
        self._place_of |= {key: len(self.loaded) + n for n, key in enumerate(new)}
        augment = None if draws is None else draws[wanted]
        self.loaded += load_images(self._step.corpora, flat[wanted].astype(np.int64), augment)
        return np.array([self._place_of[key] for key in keys]).reshape(numbers.shape)


class Batches:
    """The corpora laid end to end and shuffled together, as one endless stream of steps."""

    def __init__(
        self,
        corpora: Sequence[Corpus],
        objectives: Mapping[str, object],
        settings: TrainSettings,
        seed: int,
        options: BatchOptions,
    ) -> None:
        for corpus in corpora:
            if corpus.store.facts["kind"] == "captions":
                require_two_images(corpus.image_rows[:, 0], corpus.store.folder)
        self.corpora, self._objectives, self._options = corpora, dict(objectives), options
        size = sum(map(len, corpora)) if options.usable is None else len(options.usable)
        self.stream = Stream(size, settings.batch_size, seed)
        self.steps = settings.total_steps(size)

    @property
    def needs_model(self) -> bool:
        masking = self._options.corruption.masking
        return bool(masking and masking.runs_beside_model)

    def draw(self, step: int, model: Model | None = None, alone: bool = False) -> Step:
        options, (places, draws) = self._options, self.stream.step(step)
        return Step(
            self.corpora,
            options.corruption,
            places if options.usable is None else options.usable[places],
            draws,
            self.stream.seed,
            step,
            self.steps,
            options.neighbour_negatives,
            model,
            alone,
        )

    def step(
        self, step: int, parts: list[slice], model: Model | None = None, alone: bool = False
    ) -> StepBatches:
        """Every rank masks the whole batch, which is cheap and saves exchanging the counts."""
        drawn = self.draw(step, model, alone)
        logged = drawn.logged_counts()
        views: dict[str, list[View]] = {}
        counts: dict[str, int] = {}
        for name, objective in self._objectives.items():
            with user_errors(name):
                if isinstance(objective, HasViews):
                    views[name] = objective.views(drawn, drawn.draws)
                if isinstance(objective, PerExample):
                    counts[name] = _checked_count(name, objective.count(drawn))
        check_views(views, drawn)
        batches = [
            self._micro_batch(drawn, slice(*p.indices(drawn.size)), views, counts) for p in parts
        ]
        for corpus in self.corpora:
            corpus.selection.release()
        return batches, logged

    def _micro_batch(
        self, step: Step, rows: slice, views: dict[str, list[View]], counts: dict[str, int]
    ) -> Batch:
        size, images = rows.stop - rows.start, _Images(step, rows, self._options.augment)
        inputs, read, reads = pack_views(
            views, step, rows, images.places, images.loaded, self._options.max_patches
        )
        texts = own_images = None
        if self._options.embeds:
            texts = pad_texts(step.token_ids[rows], step.lengths[rows])
            places = images.places(step.images[rows], size)[:, 0]
            own_images = pad_images([images.loaded[n] for n in places], self.corpora[0].form)
        arrays = {
            name: {key: torch.from_numpy(value) for key, value in each.arrays(step, rows).items()}
            for name, each in self._objectives.items()
            if isinstance(each, HasArrays)
        }
        return Batch(
            step.step,
            rows.start,
            size,
            inputs,
            read,
            reads,
            texts,
            own_images,
            arrays,
            torch.from_numpy(step.images),
            counts,
        )


def _checked_count(name: str, count: object) -> int:
    if not isinstance(count, int | np.integer) or count < 0:
        raise InputError(f"{name}: `count` returned {count!r}. Return a whole number, 0 or more.")
    return int(count)
