"""ViLEM's recipes, and how a study's `vilem` sections become them. This module loads no torch."""

from dataclasses import replace

from maskmill.core.errors import InputError
from maskmill.core.settings import DualTraining
from maskmill.models.vilem.family import (
    BASELINE,
    MORE_DATA_SUFFIX,
    TEXT_OBJECTIVES,
    VILEM,
)
from maskmill.objectives.registry import nonzero_in_order
from maskmill.study.arms import strategy_of
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import Experiment
from maskmill.study.hardware import SCORING_ALONE, HardwareRequest
from maskmill.study.recipes.caches import StatesRecipe
from maskmill.study.recipes.planner import (
    Cell,
    Stores,
    completed,
    finetune_settings,
    held_out,
    request_of,
    scoring_only,
)
from maskmill.study.recipes.runs import FinetuneRecipe, Imported, Pretraining, VilemRecipe
from maskmill.study.schema import Study, settings_of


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
