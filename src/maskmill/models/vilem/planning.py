"""ViLEM's recipes, and how a study's `vilem` sections become them. This module loads no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from maskmill.errors import InputError
from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX
from maskmill.models.api import Family
from maskmill.models.vilem.cost import Flops, parameters
from maskmill.models.vilem.family import (
    BASELINE,
    EDITING_OPTIONS,
    MORE_DATA_SUFFIX,
    TEXT_OBJECTIVES,
    VILEM,
)
from maskmill.models.vilem.settings import ImageEncoderSettings, VilemSettings
from maskmill.objectives.registry import nonzero_in_order
from maskmill.planning.cache_recipes import CachedImages, EditsRecipe, Encoder, StoreRecipe
from maskmill.planning.cost import CLIP_FRAMES, Cost, Work, seconds_to_load
from maskmill.planning.hardware import SCORING_ALONE, HardwareRequest
from maskmill.planning.planner import (
    Cell,
    Stores,
    completed,
    finetune_settings,
    held_out,
    request_of,
    scoring_only,
)
from maskmill.planning.recipe_base import network_files
from maskmill.planning.recipes import Feeding, FinetuneRecipe, Imported, Pretraining
from maskmill.plugins import resolve
from maskmill.settings import DualTraining, ImageSettings, opt_in
from maskmill.study.arms import strategy_of
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import Experiment
from maskmill.study.schema import Study, settings_of

# Per parameter: two checkpoints, each with the weight, its momentum copy and AdamW's two moments.
_CHECKPOINT_BYTES = 32


@dataclass(frozen=True)
class StatesRecipe(CachedImages):
    """The cached outputs of a frozen ViLEM image encoder, for the images of one store."""

    store: StoreRecipe
    image: ImageEncoderSettings
    depths: tuple[int, ...]  # the blocks whose patch states are kept, counted from 1
    recipe_version: int = 1
    raw: bool = opt_in(False)  # the model's `raw_states`

    @property
    def label(self) -> str:
        return f"{self.store.label}-states"

    def model_files(self) -> list[str]:
        return network_files(self.image.init)

    def encoder(self, models: Path) -> Encoder:
        load = cast(Callable[..., Encoder], resolve("maskmill.models.vilem.build:frozen_encoder"))
        return load(self.image, self.depths, models, self.raw)


@dataclass(frozen=True, kw_only=True)
class VilemRecipe(Pretraining):
    """One pretraining run of ViLEM.

    Without a `strategy`, each word that can be edited is selected with probability `rate`.
    """

    scorer = "dual"

    variant: str  # BASELINE, or a key of EDITING_OPTIONS; not one of a study's `variants`
    more_data: bool  # whether `stores` includes the study's vilem.more_data
    model: VilemSettings
    settings: DualTraining
    editor: str | None = field()  # Unlike the base class's field, this is always in the run's name.
    states_version: int | None = opt_in(None)  # StatesRecipe's, if the image encoder is frozen
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        if self.strategy:
            name = f"{self.variant}_{self.strategy}"
            return name + MATCHED_SUFFIX if self.matched else name
        return self.variant + MORE_DATA_SUFFIX if self.more_data else self.variant

    @property
    def family_name(self) -> str:
        return "vilem"

    @property
    def editing(self) -> Editing | None:
        """How this run edits words, or None for the baseline."""
        if self.variant == BASELINE:
            return None
        return Editing(self.rate, **EDITING_OPTIONS[self.variant])

    @property
    def weights(self) -> dict[str, float]:
        return nonzero_in_order(self.objectives or self.dual_finetuning()[0])

    @property
    def image_settings(self) -> ImageSettings:
        return ImageSettings(self.model.image.size, self.model.image.patch)

    @property
    def feeding(self) -> Feeding:
        return Feeding(
            self.strategy, editing=self.editing or Editing(0), augment=self.settings.augment
        )

    def model_settings(self, family: Family) -> object:
        return self.model

    def model_files(self) -> list[str]:
        return network_files(self.model.image.init, self.model.text.init)

    def cached_images(self, store: StoreRecipe, images: ImageSettings) -> CachedImages | None:
        is_cached = self.model.image.frozen and store.source.kind == "captions"
        states = StatesRecipe(store, self.model.image, self.model.depths, raw=self.model.raw_states)
        return states if is_cached else None

    def task_edits(self, store: StoreRecipe) -> EditsRecipe | None:
        return EditsRecipe(store, self.editor) if self.editor and store.tagged else None

    def dual_finetuning(self) -> tuple[dict[str, float], Editing | None]:
        pretrained_with = self.objectives or VILEM.objectives
        on_text = [name for name in TEXT_OBJECTIVES if self.editing and name in pretrained_with]
        return dict.fromkeys(["contrastive", *on_text], 1.0), self.editing or Editing(0)


class VilemPlanner:
    """ViLEM's implementation of `Planner`."""

    def pretraining(
        self, experiment: Experiment, stores: Stores, rate: float, seed: int
    ) -> Pretraining:
        """Return the recipe that pretrains the experiment's arm at this rate and seed."""
        study = experiment.study
        arm = experiment.arm
        weights = experiment.objectives
        assert study.vilem is not None
        # An arm is either one of ViLEM's own, or a masking strategy that picks the words to edit.
        is_own_arm = arm in VILEM.arms
        more_data = is_own_arm and arm.endswith(MORE_DATA_SUFFIX)
        variant = arm.removesuffix(MORE_DATA_SUFFIX) if is_own_arm else "vilem"
        strategy = None
        if not experiment.selects_words:
            variant = BASELINE
            rate = 0.0
            weights = nonzero_in_order(weights | dict.fromkeys(TEXT_OBJECTIVES, 0.0))
            if not weights:
                raise InputError(f"grid: {arm} is left with no objective. Remove this arm.")
        elif not is_own_arm and (strategy_of(arm) != "uniform" or experiment.matched):
            # Plain uniform masking needs no strategy, since that is how ViLEM itself picks words.
            strategy = strategy_of(arm)
        data_names = study.pretrain.data + (study.vilem.more_data if more_data else ())
        training_stores = tuple(stores[name] for name in data_names)
        recipe = VilemRecipe(
            variant=variant,
            more_data=more_data,
            strategy=strategy,
            matched=bool(strategy) and experiment.matched,
            rate=rate,
            seed=seed,
            stores=training_stores,
            model=study.vilem.model,
            settings=settings_of(study.vilem.pretrain, DualTraining),
            editor=None if variant == BASELINE else study.editor,
            held_out=held_out(study, stores, training_stores),
            states_version=StatesRecipe.recipe_version if study.vilem.image.frozen else None,
        )
        return completed(recipe, experiment, weights)

    def pretraining_request(self, study: Study) -> HardwareRequest:
        assert study.vilem is not None
        return request_of(study, "vilem.pretrain", study.vilem.pretrain)

    def cells(
        self,
        experiment: Experiment,
        stores: Stores,
        parent: Pretraining | Imported,
        task: str,
        seeds: list[int],
    ) -> list[Cell]:
        """Return the runs that score `parent` on `task`.

        If the task has no `vilem` section to say how to finetune, the pretrained model is scored.
        """
        assert isinstance(parent, VilemRecipe)
        section = experiment.study.tasks[task]
        images = parent.image_settings
        store = stores[section.data]
        settings = finetune_settings(section, store)
        scoring = replace(scoring_only(settings), text_only=False)
        not_finetuned = FinetuneRecipe(
            parent, store, images, parent.model.dropout, scoring, seed=None
        )
        if store.source.kind != "captions" or not section.finetune:
            return [Cell(task, not_finetuned, SCORING_ALONE, experiment)]
        zero_shot = Cell(task + ZERO_SHOT_SUFFIX, not_finetuned, SCORING_ALONE, experiment)
        if not section.vilem:
            return [zero_shot]
        recipe = replace(
            not_finetuned,
            images=replace(images, size=section.vilem.size or images.size),
            settings=replace(scoring, train_splits=settings.train_splits),
            dual=settings_of(section.vilem, DualTraining),
        )
        request = request_of(experiment.study, f"tasks.{task}.vilem", section.vilem)
        cells = [Cell(task, replace(recipe, seed=seed), request, experiment) for seed in seeds]
        return [*cells, zero_shot] if section.zero_shot else cells

    def caveats(self, study: Study) -> list[str]:
        if not (study.vilem and study.vilem.image.frozen):
            return []
        return [f"Frozen image encoder: ViLEM does not train its {study.vilem.image.init}."]

    def work(self, run: Pretraining | FinetuneRecipe, cost: Cost) -> Work:
        """Estimate the examples, FLOPs, disk space and loading time of one run."""
        settings: DualTraining | None  # None for a run that only scores
        if isinstance(run, FinetuneRecipe):
            pretraining = cast(VilemRecipe, run.parent)
            data = [(run.store, run.settings.train_splits)]
            side = run.images.size
            settings = run.dual
            weights_files = 1 if run.dual and cost.plan.site.keep_finetuned_weights else 0
        else:
            pretraining = cast(VilemRecipe, run)
            data = [(store, store.source.train_splits) for store in pretraining.stores]
            side = pretraining.model.image.size
            settings = pretraining.settings
            weights_files = 1 + len(pretraining.snapshots)

        model = pretraining.model
        texts, tokens, _ = cost.average(run, data)
        vocabulary = cost.vocabulary(run)
        edits = bool(pretraining.editing)
        flops = Flops(model, side, tokens, vocabulary, pretraining.rate, edits)
        examples = settings.total_steps(texts) * settings.batch_size if settings else 0

        scored_images = scoring_flop = 0.0
        if isinstance(run, FinetuneRecipe):
            size = cost.size(run, run.store)
            splits = run.settings.splits
            frames = CLIP_FRAMES if run.store.source.kind == "clips" else 1
            scored_images = size.images(splits) * frames
            scoring_flop = scored_images * flops.image + size.texts(splits) * flops.text

        parameter_count = parameters(model, vocabulary, edits)
        kept_bytes = 1e7 + 4 * parameter_count * weights_files
        checkpoint_bytes = _CHECKPOINT_BYTES * parameter_count
        seconds_per_image = seconds_to_load(
            ImageSettings(side), bool(settings and settings.augment)
        )
        training_flop = examples * flops.training(texts)
        # A frozen encoder's states come from the cache, so no image is decoded.
        loading_seconds = 0.0 if model.image.frozen else examples * seconds_per_image
        return Work(
            examples,
            training_flop,
            scored_images,
            scoring_flop,
            kept_bytes,
            checkpoint_bytes,
            loading_seconds,
        )


PLANNER = VilemPlanner()
