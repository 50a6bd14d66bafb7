"""ViLEM's recipes, and how a study's `vilem` sections become them. This module loads no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from maskmill.errors import InputError
from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX, NO_MLM
from maskmill.models.api import Family
from maskmill.models.vilem.cost import Flops, parameters
from maskmill.models.vilem.family import BASELINE, MORE_DATA_SUFFIX, SWITCHES, VILEM
from maskmill.models.vilem.settings import ImageEncoderSettings, VilemSettings
from maskmill.objectives.registry import in_order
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
from maskmill.planning.recipes import (
    CachedImages,
    EditsRecipe,
    Encoder,
    Feeding,
    FinetuneRecipe,
    Imported,
    Pretraining,
    StoreRecipe,
    network_files,
)
from maskmill.plugins import resolve
from maskmill.settings import DualTraining, ImageSettings, opt_in
from maskmill.study.arms import is_matched, strategy_of
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import Experiment
from maskmill.study.schema import Study, settings_of

_CHECKPOINT_BYTES = 32  # a parameter: two checkpoints, with the momentum copy and AdamW's moments


@dataclass(frozen=True)
class StatesRecipe(CachedImages):
    """The outputs of ViLEM's image encoder, where that is frozen."""

    store: StoreRecipe
    image: ImageEncoderSettings
    depths: tuple[int, ...]
    recipe_version: int = 1
    raw: bool = opt_in(False)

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
    """Without a `strategy`, each word that can be edited is selected with probability `rate`."""

    scorer = "dual"

    variant: str
    more_data: bool
    model: VilemSettings
    settings: DualTraining
    editor: str | None = field()  # This is in the name whatever its value.
    states_version: int | None = opt_in(None)
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        if self.strategy:
            return f"{self.variant}_{self.strategy}{MATCHED_SUFFIX * self.matched}"
        return self.variant + MORE_DATA_SUFFIX * self.more_data

    @property
    def family_name(self) -> str:
        return "vilem"

    @property
    def editing(self) -> Editing | None:
        return None if self.variant == BASELINE else Editing(self.rate, **SWITCHES[self.variant])

    @property
    def weights(self) -> dict[str, float]:
        return in_order(self.objectives or self.dual_finetuning()[0])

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
        weights = dict(VILEM.objectives) if self.editing else {"contrastive": 1.0}
        return weights, self.editing or Editing(0)


class VilemPlanner:
    def pretraining(
        self, experiment: Experiment, stores: Stores, rate: float, seed: int
    ) -> Pretraining:
        study, arm, weights = experiment.study, experiment.arm, experiment.objectives
        assert study.vilem is not None
        more_data, strategy = arm in VILEM.arms and arm.endswith(MORE_DATA_SUFFIX), None
        variant = arm.removesuffix(MORE_DATA_SUFFIX) if arm in VILEM.arms else "vilem"
        if arm == NO_MLM or variant == BASELINE or not experiment.uses_masks:
            variant, rate = BASELINE, 0.0
            if not (weights := in_order(weights | {"edit_detection": 0.0})):
                raise InputError(f"grid: {arm} is left with no objective. Remove it.")
        elif arm not in VILEM.arms and (strategy_of(arm) != "uniform" or is_matched(arm)):
            strategy = strategy_of(arm)  # Uniform masking is ViLEM's own way to pick words.
        names = study.pretrain.data + (study.vilem.more_data if more_data else ())
        trained = tuple(stores[name] for name in names)
        recipe = VilemRecipe(
            variant=variant,
            more_data=more_data,
            strategy=strategy,
            matched=bool(strategy) and is_matched(arm),
            rate=rate,
            seed=seed,
            stores=trained,
            model=settings_of(study.vilem, VilemSettings),
            settings=settings_of(study.vilem.pretrain, DualTraining),
            editor=None if variant == BASELINE else study.editor,
            held_out=held_out(study, stores, trained),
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
        """A task that does not say how ViLEM is finetuned scores it as it was pretrained."""
        assert isinstance(parent, VilemRecipe)
        section, images = experiment.study.tasks[task], parent.image_settings
        settings = finetune_settings(section, store := stores[section.data])
        scoring = replace(scoring_only(settings), text_only=False)
        untrained = FinetuneRecipe(parent, store, images, parent.model.dropout, scoring, seed=None)
        if store.source.kind != "captions" or not section.finetune:
            return [Cell(task, untrained, SCORING_ALONE, experiment)]
        zero_shot = Cell(task + ZERO_SHOT_SUFFIX, untrained, SCORING_ALONE, experiment)
        if not section.vilem:
            return [zero_shot]
        recipe = replace(
            untrained,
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
        arm = cast(VilemRecipe, run.parent if isinstance(run, FinetuneRecipe) else run)
        data = [(store, store.source.train_splits) for store in arm.stores]
        side, settings, is_kept = (
            arm.model.image.size,
            cast(DualTraining | None, arm.settings),
            True,
        )
        if isinstance(run, FinetuneRecipe):
            data, side, settings = (
                [(run.store, run.settings.train_splits)],
                run.images.size,
                run.dual,
            )
            is_kept = bool(run.dual) and cost.plan.site.keep_finetuned_weights
        texts, tokens, _ = cost.average(run, data)
        vocabulary, edits = cost.vocabulary(run), bool(arm.editing)
        flops = Flops(arm.model, side, tokens, vocabulary, arm.rate, edits)
        items = settings.total_steps(texts) * settings.batch_size if settings else 0
        passes = scoring = 0.0
        if isinstance(run, FinetuneRecipe):
            size, splits = cost.size(run, run.store), run.settings.splits
            passes = size.images(splits) * (CLIP_FRAMES if run.store.source.kind == "clips" else 1)
            scoring = passes * flops.image + size.texts(splits) * flops.text
        count = parameters(arm.model, vocabulary, edits)
        copies = 1 + len(arm.snapshots) if run is arm else int(is_kept)
        kept, checkpoints = 1e7 + 4 * count * copies, _CHECKPOINT_BYTES * count
        each = seconds_to_load(ImageSettings(side), bool(settings and settings.augment))
        training, loading = (
            items * flops.training(texts),
            items * each * (not arm.model.image.frozen),
        )
        return Work(items, training, passes, scoring, kept, checkpoints, loading)


PLANNER = VilemPlanner()
