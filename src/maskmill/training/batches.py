"""The batch builder: given a step's number, it builds the micro-batches for the objectives."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, user_errors
from maskmill.core.settings import PretrainSettings, TrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import evenly_spaced
from maskmill.data.stream import Stream, require_two_images
from maskmill.masking.editing import Editing
from maskmill.masking.trial import require_repeatable, try_image_strategy
from maskmill.models.base import Model
from maskmill.models.packing import Batch, pad_texts, sample_patches
from maskmill.objectives.api import HasArrays, HasViews, PerExample, View
from maskmill.objectives.registry import declared_needs
from maskmill.training.corruption import Masking
from maskmill.training.images import ImageLoader, square_patch
from maskmill.training.step import Step
from maskmill.training.views import check_views, pack_views, with_corrupted_texts

# Both are spread over a run, in search of something that a user's strategy selects.
_STEPS_TRIED = 500
_IMAGES_TRIED = 100
_UNPAIRED = {"embed", "encode_patches", "hidden_patches"}
_FINETUNING = PretrainSettings(max_patches=sys.maxsize)  # It shows every patch of an image.


@dataclass
class Batches:
    """Builds the batches of any step from the corpora, concatenated and shuffled every epoch."""

    corpora: Sequence[Corpus]
    objectives: Mapping[str, torch.nn.Module]
    settings: TrainSettings
    seed: int
    masking: Masking | None = None  # `Step` describes this field and the next two.
    editing: Editing | None = None
    image_strategy: Plugin | None = None
    caps_embedded: bool = False  # `max_patches` also holds for the images outside of pairs.
    usable: NDArray[np.int64] | None = None  # the examples to train on; None means all

    def __post_init__(self) -> None:
        for corpus in self.corpora:
            if corpus.store.facts["kind"] == "captions":
                require_two_images(corpus.image_rows[:, 0], corpus.store.folder)
        settings = self.settings
        size = sum(map(len, self.corpora)) if self.usable is None else len(self.usable)
        self.stream = Stream(size, settings.batch_size, self.seed)
        self.steps = settings.total_steps(size)
        self.pretraining = settings if isinstance(settings, PretrainSettings) else _FINETUNING
        self.needs = {name for each in self.objectives.values() for name in declared_needs(each)}
        has_only_views = all(isinstance(each, HasViews) for each in self.objectives.values())
        # Whether an objective reads each example's own caption and image, outside of any pair.
        self.reads_unpaired = not has_only_views or bool(self.needs & _UNPAIRED)

    @property
    def in_process(self) -> bool:
        """Whether the strategy needs the model or keeps a state, so that no worker can run it."""
        masking = self.masking
        if not (masking and isinstance(masking.strategy, Plugin)):
            return False
        has_state = getattr(masking.strategy.load(), "repeatable", True) is False
        return masking.runs_beside_model or has_state

    def draw(self, step: int, model: Model | None = None, alone: bool = False) -> Step:
        """Return the global batch of this step. No image is read yet."""
        positions, draws = self.stream.step(step)
        return Step(
            self.corpora,
            self.masking,
            positions if self.usable is None else self.usable[positions],
            draws,
            self.seed,
            step,
            self.steps,
            self.pretraining,
            self.editing,
            self.image_strategy,
            model,
            alone,
        )

    def check_own_strategy(self, model: Model) -> None:
        """Refuse a user's strategy that selects no token of these captions, or is not repeatable.

        Its rate-matched form would mask at random, under the name of an idea that never applied.
        """
        masking = self.masking
        if not (masking and masking.has_masks and isinstance(masking.strategy, Plugin)):
            return
        unmatched = replace(masking, matched=False)

        def selected(step: int) -> NDArray[np.bool_]:
            return replace(self.draw(step, model, alone=True), masking=unmatched).selected

        tried = np.unique(np.linspace(0, self.steps - 1, _STEPS_TRIED).astype(int)).tolist()
        selecting = next((step for step in tried if selected(step).any()), None)
        if selecting is None:
            raise InputError(
                f"{masking.strategy.file}: {masking.strategy} selects no token in {len(tried):,} "
                f"batches of these captions, at the rate {masking.rate:g}. `maskmill mask` shows "
                "what it selects. To train without masks, use the arm no_mlm."
            )
        require_repeatable(masking.strategy, lambda: selected(selecting))

    def check_own_image_strategy(self) -> None:
        """Refuse a user's strategy that hides no patch of these images, or is not repeatable."""
        strategy = self.image_strategy
        masking = self.pretraining.image_masking
        if not (strategy and masking):
            return
        corpus = self.corpora[0]
        images = corpus.images(corpus.image_rows[evenly_spaced(len(corpus), _IMAGES_TRIED), 0])
        if not try_image_strategy(strategy, masking.rate, images, square_patch(corpus)):
            raise InputError(
                f"{strategy.file}: {strategy} hides no patch of {len(images)} of these images, at "
                f"the rate {masking.rate:g}. To train on whole images, set that rate to 0."
            )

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

    Every rank masks all the step's captions, which is cheap and saves exchanging the counts.
    """

    def __init__(
        self, batches: Batches, step: int, model: Model | None = None, alone: bool = False
    ) -> None:
        self._batches = batches
        self.step = batches.draw(step, model, alone)
        self.token_counts = self.step.logged_counts()
        self._views: dict[str, list[View]] = {}
        self._loss_divisors: dict[str, int] = {}
        for name, objective in batches.objectives.items():
            with user_errors(name):
                if isinstance(objective, HasViews):
                    self._views[name] = objective.views(self.step, self.step.draws)
                if isinstance(objective, PerExample):
                    self._loss_divisors[name] = _checked_count(name, objective.count(self.step))
        check_views(self._views, self.step)
        for name in self._views.keys() & self.step.settings.masked_inputs:
            self._views[name] = with_corrupted_texts(name, self._views[name], self.step)

    def micro_batch(self, rows: slice, with_pairs: bool = True) -> Batch:
        """Return these `rows` of the step. Without its pairs, the batch can only be embedded."""
        batches = self._batches
        step = self.step
        settings = step.settings
        rows = slice(*rows.indices(step.size))
        images = ImageLoader(step, rows, getattr(batches.settings, "augment", False))
        inputs, read, reads = pack_views(self._views if with_pairs else {}, step, rows, images)
        texts = corrupted = visible = hidden = None
        if batches.reads_unpaired:
            texts = pad_texts(step.token_ids[rows], step.lengths[rows])
            if settings.masked_inputs:
                corrupted = pad_texts(*(part[rows] for part in step.masked_texts))
            own = images.load(step.images[rows])[:, 0]
            visible = images.visible(own)
            if batches.caps_embedded:
                draws = step.draws[rows].uniform("embedded patches", visible.mask.shape[1])
                visible = sample_patches(visible, settings.max_patches, draws)
            hidden = images.hidden(own) if "hidden_patches" in batches.needs else None
        arrays = {
            name: {key: torch.tensor(value) for key, value in objective.arrays(step, rows).items()}
            for name, objective in batches.objectives.items()
            if isinstance(objective, HasArrays)
        }
        for corpus in step.corpora:
            corpus.selection.release()
        return Batch(
            step.step,
            rows.start,
            rows.stop - rows.start,
            inputs,
            read,
            reads,
            texts,
            visible,
            arrays,
            torch.tensor(step.images),
            self._loss_divisors,
            self.token_counts,
            settings.masked_inputs,
            corrupted,
            hidden,
            images.patch_counts(),
        )


def _checked_count(name: str, count: object) -> int:
    if not isinstance(count, int | np.integer) or count < 0:
        raise InputError(f"{name}: `count` returned {count!r}. Return a whole number, 0 or more.")
    return int(count)
