"""The batch builder: given a step's number, it builds the micro-batches for the objectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, user_errors
from maskmill.core.settings import TrainSettings
from maskmill.data.images.augment import DRAWS_PER_IMAGE
from maskmill.data.store.corpus import Corpus
from maskmill.data.stream import Stream, require_two_images
from maskmill.masking.trial import require_repeatable
from maskmill.models.base import Model
from maskmill.models.packing import Batch, pad_images, pad_texts, sample_patches
from maskmill.objectives.api import HasArrays, HasViews, PerExample, View
from maskmill.training.corruption import Corruption
from maskmill.training.step import Step, load_images
from maskmill.training.views import check_views, pack_views

_STEPS_TRIED = 500  # spread over a run, in search of a token that a user's strategy selects


@dataclass(frozen=True)
class BatchOptions:
    """How a run's examples are chosen, corrupted and paired."""

    corruption: Corruption = field(default_factory=Corruption)
    embeds: bool = False  # An objective embeds each clean caption and its image separately.
    augment: bool = False  # Each example gets its own random augmentation of its image.
    max_patches: int | None = None  # A pair with more patches keeps a random sample of this many.
    caps_embedded: bool = False  # `max_patches` also holds for the images that are embedded.
    neighbour_negatives: bool = False  # Wrong images come from the adjacent example in the batch.
    usable: NDArray[np.int64] | None = None  # the examples to train on; None means all


class _ImageLoader:
    """Loads the images of one micro-batch, each once however many pairs show it."""

    def __init__(self, step: Step, rows: slice, augment: bool) -> None:
        self._step = step
        self._rows = rows
        self._augment = augment
        self._index_of: dict[tuple[int, ...], int] = {}
        self.loaded: list[NDArray] = []

    def load(self, numbers: NDArray[np.integer] | None, count: int) -> NDArray[np.int64]:
        """Load the images of `count` examples, and return their indices in `self.loaded`.

        numbers: (count,) or (count, images per example) image numbers. None gives every example
            an empty image, which has no patches.
        Returns (count, images per example).
        """
        if numbers is None:
            if () not in self._index_of:  # The empty tuple is the key of the empty image.
                any_image = load_images(self._step.corpora, self._step.images[:1].ravel())[0]
                self._index_of[()] = len(self.loaded)
                self.loaded.append(any_image[:0, :0])
            return np.full((count, 1), self._index_of[()])
        numbers = numbers.reshape(count, -1)
        flat = numbers.ravel()
        draws = None
        keys: list[tuple[int, ...]] = [(number,) for number in flat.tolist()]
        if self._augment:  # Each example then has its own version of an image, under its own key.
            draws_per_example = DRAWS_PER_IMAGE * numbers.shape[1]
            draws = self._step.draws[self._rows].uniform("augment", draws_per_example)
            draws = draws.reshape(len(flat), -1)
            keys = [(*key, n) for n, key in enumerate(keys)]
        missing = {key: n for n, key in enumerate(keys) if key not in self._index_of}
        to_load = np.array(list(missing.values()), np.int64)  # positions in `flat`
        self._index_of |= {key: len(self.loaded) + n for n, key in enumerate(missing)}
        augment = None if draws is None else draws[to_load]
        self.loaded += load_images(self._step.corpora, flat[to_load].astype(np.int64), augment)
        return np.array([self._index_of[key] for key in keys]).reshape(numbers.shape)


class Batches:
    """Builds the batches of any step from the corpora, concatenated and shuffled every epoch."""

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
        self.corpora = corpora
        self._objectives = dict(objectives)
        self._options = options
        size = sum(map(len, corpora)) if options.usable is None else len(options.usable)
        self.stream = Stream(size, settings.batch_size, seed)
        self.steps = settings.total_steps(size)

    @property
    def needs_model(self) -> bool:
        """Whether the strategy needs the model, so that no loader worker can build batches."""
        masking = self._options.corruption.masking
        return bool(masking and masking.runs_beside_model)

    def draw(self, step: int, model: Model | None = None, alone: bool = False) -> Step:
        """Return the global batch of this step. No image is read yet."""
        options = self._options
        positions, draws = self.stream.step(step)
        return Step(
            self.corpora,
            options.corruption,
            positions if options.usable is None else options.usable[positions],
            draws,
            self.stream.seed,
            step,
            self.steps,
            options.neighbour_negatives,
            model,
            alone,
        )

    def check_own_strategy(self, model: Model) -> None:
        """Refuse a user's strategy that selects no token of these captions, or is not repeatable.

        Its rate-matched form would mask at random, under the name of an idea that never applied.
        """
        corruption = self._options.corruption
        masking = corruption.masking
        if not (masking and masking.has_masks and isinstance(masking.strategy, Plugin)):
            return
        unmatched = replace(corruption, masking=replace(masking, matched=False))

        def selected(step: int) -> NDArray[np.bool_]:
            return replace(self.draw(step, model, alone=True), corruption=unmatched).selected

        tried = np.unique(np.linspace(0, self.steps - 1, _STEPS_TRIED).astype(int)).tolist()
        selecting = next((step for step in tried if selected(step).any()), None)
        if selecting is None:
            raise InputError(
                f"{masking.strategy.file}: {masking.strategy} selects no token in {len(tried):,} "
                f"batches of these captions, at the rate {masking.rate:g}. `maskmill mask` shows "
                "what it selects. To train without masks, use the arm no_mlm."
            )
        require_repeatable(masking.strategy, lambda: selected(selecting))

    def step(
        self, step: int, parts: list[slice], model: Model | None = None, alone: bool = False
    ) -> tuple[list[Batch], dict[str, int]]:
        """Return a micro-batch for each slice in `parts`, and the step's token counts."""
        whole = StepBatches(self, step, model, alone)
        return [whole.micro_batch(part) for part in parts], whole.token_counts


class StepBatches:
    """Builds the micro-batches of one step. An image is read only when a micro-batch shows it.

    model: for a masking strategy that looks at the model or at images.
    alone: the other ranks take no part, as in a trial pass.

    Every rank masks the whole global batch, which is cheap and saves exchanging the counts.
    """

    def __init__(
        self, batches: Batches, step: int, model: Model | None = None, alone: bool = False
    ) -> None:
        self._batches = batches
        self.step = batches.draw(step, model, alone)
        self.token_counts = self.step.logged_counts()
        self._views: dict[str, list[View]] = {}
        self._loss_divisors: dict[str, int] = {}
        for name, objective in batches._objectives.items():
            with user_errors(name):
                if isinstance(objective, HasViews):
                    self._views[name] = objective.views(self.step, self.step.draws)
                if isinstance(objective, PerExample):
                    self._loss_divisors[name] = _checked_count(name, objective.count(self.step))
        check_views(self._views, self.step)

    def micro_batch(self, rows: slice, with_pairs: bool = True) -> Batch:
        """Return these `rows` of the step. Without its pairs, the batch can only be embedded."""
        step = self.step
        options = self._batches._options
        rows = slice(*rows.indices(step.size))
        size = rows.stop - rows.start
        images = _ImageLoader(step, rows, options.augment)
        views = self._views if with_pairs else {}
        inputs, read, reads = pack_views(
            views, step, rows, images.load, images.loaded, options.max_patches
        )
        texts = own_images = None
        if options.embeds:
            texts = pad_texts(step.token_ids[rows], step.lengths[rows])
            indices = images.load(step.images[rows], size)[:, 0]
            own_images = pad_images([images.loaded[n] for n in indices], step.corpora[0].form)
            if options.caps_embedded and options.max_patches:
                draws = step.draws[rows].uniform("embedded patches", own_images.mask.shape[1])
                own_images = sample_patches(own_images, options.max_patches, draws)
        arrays = {
            name: {key: torch.tensor(value) for key, value in objective.arrays(step, rows).items()}
            for name, objective in self._batches._objectives.items()
            if isinstance(objective, HasArrays)
        }
        for corpus in step.corpora:
            corpus.selection.release()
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
            torch.from_numpy(step.images.copy()),
            self._loss_divisors,
            self.token_counts,
        )


def _checked_count(name: str, count: object) -> int:
    if not isinstance(count, int | np.integer) or count < 0:
        raise InputError(f"{name}: `count` returned {count!r}. Return a whole number, 0 or more.")
    return int(count)
