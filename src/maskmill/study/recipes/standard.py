"""The planner of every family that the study's `model`, `images` and `pretrain` configure."""

from dataclasses import replace
from typing import cast

from maskmill.core.errors import InputError
from maskmill.core.settings import (
    CorruptionSettings,
    FinetuneSettings,
    ImageSettings,
    ModelSettings,
    PretrainSettings,
    plain,
)
from maskmill.masking.strategies import NO_MLM
from maskmill.objectives.registry import nonzero_in_order
from maskmill.study.arms import EDITED_SUFFIX, strategy_of
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import Experiment
from maskmill.study.hardware import SCORING_ALONE, HardwareRequest
from maskmill.study.recipes.caches import FeaturesRecipe
from maskmill.study.recipes.planner import (
    Cell,
    Stores,
    completed,
    finetune_settings,
    held_out,
    request_of,
    scoring_only,
)
from maskmill.study.recipes.runs import (
    FinetuneRecipe,
    Imported,
    Pretraining,
    PretrainRecipe,
    Scorer,
)
from maskmill.study.schema import Study, settings_of

_MASKING_SETTINGS = ("corruption", "mlm_image", "final_rate")


def _images(study: Study) -> ImageSettings:
    """Drop the pixel settings if a backbone is used, so that they rename no run."""
    return ImageSettings(backbone=study.images.backbone) if study.images.backbone else study.images


def _features_version(study: Study) -> int | None:
    return FeaturesRecipe.recipe_version if study.images.backbone else None


def _weights_without_masks(experiment: Experiment) -> dict[str, float]:
    """Return the objectives' weights for a run that selects no token.

    All such runs share one recipe. MLM keeps its head, and its loss is 0.
    """
    weights = experiment.objectives | {"edit_detection": 0.0, "mlm": 0.0}
    if not nonzero_in_order(weights):
        raise InputError(f"grid: {NO_MLM} leaves {experiment.family_name} no objective. Remove it.")
    return nonzero_in_order(weights | {"mlm": experiment.family.objectives.get("mlm", 0.0)})


def _zero_shot_scorer(experiment: Experiment, name: str, parent: Pretraining | Imported) -> Scorer:
    """Choose the scorer for zero-shot scores, refusing one that pretraining did not train."""
    scorer = experiment.scorer(name, finetuned=False)
    has_matching = isinstance(parent, Imported) or "itm" in parent.weights
    if experiment.trains_embeddings if scorer == "dual" else has_matching:
        return scorer
    objective = "contrastive" if scorer == "dual" else "itm"
    raise InputError(
        f"tasks.{name}: {experiment.name} cannot be scored without finetuning, as it is not "
        f"pretrained with the objective {objective}. Add that objective, change the task's "
        "`scorer`, `zero_shot` or `finetune`, or leave this cell out with grid.exclude."
    )


def _finetuned_scorer(experiment: Experiment, name: str) -> Scorer:
    scorer = experiment.scorer(name, finetuned=True)
    if scorer == "dual" and "embed" not in experiment.family.abilities:
        raise InputError(f"tasks.{name}.scorer: {experiment.family_name} has no embeddings.")
    return scorer


class StandardPlanner:
    """Implements `Planner` for ViLT and for a user's own families."""

    def pretraining(
        self, experiment: Experiment, stores: Stores, rate: float, seed: int
    ) -> Pretraining:
        study = experiment.study
        arm = experiment.arm
        weights = experiment.objectives
        settings = settings_of(study.pretrain, PretrainSettings)
        if not experiment.selects_words:
            arm = NO_MLM
            rate = 0.0
            weights = _weights_without_masks(experiment)
            defaults = {key: getattr(PretrainSettings, key) for key in _MASKING_SETTINGS}
            settings = replace(settings, **defaults)
        edited = arm.endswith(EDITED_SUFFIX)
        if edited:
            keep = settings.corruption.keep
            settings = replace(settings, corruption=CorruptionSettings(0.0, 0.0, keep, 1 - keep))
        settings = replace(settings, alignment_weight=weights.get("alignment", 0.0))
        needs_editor = settings.corruption.edit or any(experiment.needs(n).edits for n in weights)
        model = experiment.model_settings
        trained = tuple(stores[name] for name in study.pretrain.data)
        has_own_settings = experiment.family.settings is not ModelSettings
        recipe = PretrainRecipe(
            strategy=strategy_of(arm),
            rate=rate,
            matched=arm != NO_MLM and experiment.matched,
            seed=seed,
            stores=trained,
            images=_images(study),
            model=ModelSettings() if has_own_settings else cast(ModelSettings, model),
            settings=settings,
            held_out=held_out(study, stores, trained),
            features_version=_features_version(study),
            edited=edited,
            editor=study.editor if needs_editor else None,
            family=experiment.family_name,
            caps_embedded=experiment.trains_embeddings and experiment.drops_patches,
            family_settings=plain(model) if has_own_settings else None,
        )
        return completed(recipe, experiment, weights)

    def pretraining_request(self, study: Study) -> HardwareRequest:
        return request_of(study, "pretrain", study.pretrain)

    def cells(
        self,
        experiment: Experiment,
        stores: Stores,
        parent: Pretraining | Imported,
        task: str,
        seeds: list[int],
    ) -> list[Cell]:
        study = experiment.study
        section = study.tasks[task]
        store = stores[section.data]
        request = request_of(study, f"tasks.{task}", section)
        settings = finetune_settings(section, store)
        # A family with settings of its own keeps those of its pretraining.
        dropout = study.model.dropout if experiment.family.settings is ModelSettings else 0.0
        recipe = FinetuneRecipe(
            parent,
            store,
            _images(study),
            dropout,
            settings,
            None,
            _features_version(study),
            recipe_version=store.task_version,
        )

        def zero_shot_cell(name: str) -> Cell:
            is_dual = _zero_shot_scorer(experiment, task, parent) == "dual"
            scored = replace(
                recipe, settings=scoring_only(settings), scorer="dual" if is_dual else None
            )
            # Only joint retrieval, which scores every pair, is worth several devices.
            scores_all_pairs = store.source.kind == "captions" and not is_dual
            return Cell(name, scored, request if scores_all_pairs else SCORING_ALONE, experiment)

        if not experiment.is_finetuned(task):
            return [zero_shot_cell(task)]
        finetuned = recipe
        if _finetuned_scorer(experiment, task) == "dual":
            # The dual scorer reads neither setting, so neither may rename the run.
            dual_settings = replace(settings, negatives=FinetuneSettings.negatives, text_only=False)
            finetuned = replace(recipe, settings=dual_settings, scorer="dual")
        cells = [Cell(task, replace(finetuned, seed=seed), request, experiment) for seed in seeds]
        return [*cells, zero_shot_cell(task + ZERO_SHOT_SUFFIX)] if section.zero_shot else cells

    def caveats(self, study: Study) -> list[str]:
        backbone = study.images.backbone
        if not backbone:
            return []
        return [
            f"Frozen backbone: the {backbone.grid} x {backbone.grid} feature grid of "
            f"{backbone.name} stands in for image patches, unlike in the paper's ViLT."
        ]
