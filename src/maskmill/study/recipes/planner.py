"""From an arm to its recipes: its pretraining run, and the runs that score it on a task."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.plugin_inputs import with_option_files
from maskmill.core.settings import (
    CorruptionSettings,
    DualTraining,
    FinetuneSettings,
    ModelSettings,
    PretrainSettings,
    plain,
)
from maskmill.data.sources.base import CHOOSING
from maskmill.masking.strategies import NO_MLM
from maskmill.models.api import MORE_DATA_SUFFIX, TEXT_OBJECTIVES
from maskmill.objectives.registry import nonzero_in_order
from maskmill.study.arms import EDITED_SUFFIX, strategy_of
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import NOT_FOR_EDITING, Experiment
from maskmill.study.hardware import SCORING_ALONE, HardwareRequest
from maskmill.study.recipes.caches import FeaturesRecipe, PmiRecipe, StatesRecipe, StoreRecipe
from maskmill.study.recipes.runs import (
    AnyParent,
    Baseline,
    FinetuneRecipe,
    Imported,
    Pretraining,
    Scorer,
    config_name,
)
from maskmill.study.schema import Study, TaskSection, settings_of
from maskmill.study.training import canonical

Stores = dict[str, StoreRecipe]  # by the study's names for them
# The settings that only some kinds of task read.
_TASK_KINDS_BY_SETTING = {"negatives": ("captions", *CHOOSING), "min_answer_count": ("questions",)}
_MASKING_SETTINGS = ("corruption", "mlm_image", "final_rate")


@dataclass(frozen=True)
class Cell:
    """A scored run, under the names that this study gives its arm, its variant and its task."""

    task: str
    recipe: FinetuneRecipe
    request: HardwareRequest
    experiment: Experiment

    @property
    def strategy(self) -> str:
        """The arm as the results list it, such as uniform+no_image."""
        if isinstance(self.recipe.parent, Imported):
            return self.recipe.parent.name
        return self.experiment.name

    @property
    def config(self) -> str:
        """The arm and its rate as a file name, such as uniform-0.6."""
        parent = self.recipe.parent
        if not isinstance(parent, Pretraining):
            return self.strategy
        name = config_name(self.strategy, parent.rate)
        return f"shuffled-{name}" if parent.shuffled else name


def request_of(experiment: Experiment, task: str | None = None) -> HardwareRequest:
    """Return the hardware that the study asks for an arm's pretraining, or for one of its tasks."""
    section = experiment.finetuning(task) if task else experiment.pretraining
    place = experiment.place("tasks", task) if task else experiment.place("pretrain")
    compute = experiment.study.compute
    devices = section.devices or compute.devices
    micro_batch = section.micro_batch or compute.micro_batch
    return HardwareRequest(".".join(place), section.batch_size, devices, micro_batch)


def _held_out(
    study: Study, stores: Stores, trained: Sequence[StoreRecipe]
) -> tuple[StoreRecipe, ...]:
    """Return the other data sets whose evaluation images pretraining must not see."""
    if all(store.source.generated for store in trained):
        return ()
    names = study.pretrain.keep_out
    if names is None:
        names = tuple(task.data for task in study.tasks.values())
    listed = [stores[name] for name in names]
    others = {
        store.name: store for store in listed if store not in trained and not store.source.generated
    }
    return tuple(others[name] for name in sorted(others))


def _with_user_code(
    recipe: Pretraining, experiment: Experiment, weights: dict[str, float]
) -> Pretraining:
    """Add the user's strategy, objectives and family. `weights` has the objectives' weights."""
    study = experiment.study
    own = experiment.loaded.own.get(recipe.strategy or "")
    if own:
        given = study.pretrain.strategy_options
        options = {key: value for key, value in given.items() if own.takes(key)}
        recipe = replace(
            recipe,
            code=own.code,
            helpers=with_option_files(own, options.values()).helpers or None,
            keywords=own.keywords,
            strategy_options=options or None,
        )
    loaded = experiment.loaded.plugins
    names = [*weights, experiment.image_masking.strategy] if experiment.image_masking else weights
    plugins = {name: loaded[name].hashed for name in names if name in loaded}
    if family := loaded.get(experiment.family_name):
        plugins[family.name] = with_option_files(family, study.model.options.values()).hashed
    if plugins:
        recipe = replace(recipe, plugins=plugins)
    if plugins or weights != recipe.weights:
        recipe = replace(recipe, objectives=weights)
    return recipe


def _weights(experiment: Experiment) -> dict[str, float]:
    """Return the objectives' weights. All the runs that select no token share one recipe."""
    if experiment.selects_words:
        return experiment.objectives
    weights = experiment.objectives | dict.fromkeys(TEXT_OBJECTIVES, 0.0)
    if not nonzero_in_order(weights):
        raise InputError(
            f"grid: {experiment.arm} leaves {experiment.family_name} no objective. Remove this arm."
        )
    # A family that has MLM by default keeps that head, and its loss is 0.
    return nonzero_in_order(weights | {"mlm": experiment.family.objectives.get("mlm", 0.0)})


def _pretrain_settings(experiment: Experiment, weights: dict[str, float]) -> PretrainSettings:
    """Return an arm's settings. Those that it never reads are reset, so they rename no run."""
    settings = settings_of(experiment.study.pretrain, PretrainSettings)
    if experiment.section:
        own = settings_of(experiment.pretraining, DualTraining)
        settings = replace(settings, **{each.name: getattr(own, each.name) for each in fields(own)})
    settings = replace(
        canonical(settings, experiment.family),
        image_masking=experiment.image_masking,
        masked_inputs=experiment.masked_inputs if experiment.selects_words else (),
    )
    if settings.flops:
        settings = replace(settings, steps=None, epochs=None)
    unread: tuple[str, ...] = () if experiment.selects_words else _MASKING_SETTINGS
    if experiment.family.arms:
        unread = (*NOT_FOR_EDITING, "alignment_weight")
    else:
        settings = replace(settings, alignment_weight=weights.get("alignment", 0.0))
    if experiment.arm.endswith(EDITED_SUFFIX):
        keep = settings.corruption.keep
        settings = replace(settings, corruption=CorruptionSettings(0.0, 0.0, keep, 1 - keep))
    return replace(settings, **{key: getattr(PretrainSettings, key) for key in unread})


def _selection(experiment: Experiment) -> tuple[str | None, str | None]:
    """Return an arm's masking strategy, and which of its family's own arms it is."""
    arms = experiment.family.arms
    strategy = strategy_of(experiment.arm)
    if not arms:
        return strategy if experiment.selects_words else NO_MLM, None
    if not experiment.selects_words:
        return None, next(name for name, editing in arms.items() if editing is None)
    if experiment.arm in arms:
        return None, experiment.arm.removesuffix(MORE_DATA_SUFFIX)
    # Plain uniform masking needs no strategy, since that is how editing itself picks words.
    return strategy if strategy != "uniform" or experiment.matched else None, next(iter(arms))


def _features_version(experiment: Experiment) -> int | None:
    cache = StatesRecipe if experiment.section else FeaturesRecipe
    return cache.recipe_version if experiment.has_frozen_images else None


def _model(experiment: Experiment) -> dict[str, Any]:
    """Return the fields of `Built` that describe this arm's model."""
    settings = experiment.model_settings
    has_own_settings = experiment.family.settings is not ModelSettings
    return {
        "family": experiment.family_name,
        "model": ModelSettings() if has_own_settings else settings,
        "family_settings": plain(settings) if has_own_settings else None,
        "images": experiment.images,
    }


def baseline_cells(experiment: Experiment, stores: Stores) -> list[Cell]:
    """Return the runs that score a public checkpoint as it is, on each task that allows it."""
    parent = Baseline(**_model(experiment))
    # Settings that only training reads must not rename these runs.
    model = replace(parent.model, dropout=0.0, init_std=ModelSettings.init_std)
    parent = replace(parent, model=model, images=replace(parent.images, fast_resize=False))
    found = []
    for task in filter(experiment.takes, experiment.study.tasks):
        (cell,) = cells(experiment, stores, parent, task, [])
        recipe = replace(cell.recipe, dropout=0.0, images=parent.images)
        suffixes = ("", ZERO_SHOT_SUFFIX) if experiment.study.tasks[task].zero_shot else ("",)
        found += [replace(cell, task=task + suffix, recipe=recipe) for suffix in suffixes]
    return found


def pretraining(experiment: Experiment, stores: Stores, rate: float, seed: int) -> Pretraining:
    """Return the pretraining run of an arm at one masking rate and seed."""
    study = experiment.study
    selects = experiment.selects_words
    weights = _weights(experiment)
    settings = _pretrain_settings(experiment, weights)
    strategy, variant = _selection(experiment)
    trained = tuple(stores[name] for name in experiment.data)
    edits = settings.corruption.edit or any(experiment.needs(name).edits for name in weights)
    unpaired = any(experiment.needs(n).abilities & {"embed", "encode_patches"} for n in weights)
    recipe = Pretraining(
        **_model(experiment),
        features_version=_features_version(experiment),
        stores=trained,
        held_out=_held_out(study, stores, trained),
        settings=settings,
        caps_embedded=unpaired and experiment.drops_patches,
        snapshots=() if experiment.is_helper else tuple(sorted(study.pretrain.snapshots)),
        seed=seed,
        strategy=strategy,
        rate=rate if selects else 0.0,
        matched=selects and bool(strategy) and experiment.matched,
        pmi=PmiRecipe(trained, study.pmi) if selects and experiment.needs_pmi else None,
        edited=selects and not variant and experiment.arm.endswith(EDITED_SUFFIX),
        editor=study.editor if (experiment.needs_editor if variant else edits) else None,
        variant=variant,
        more_data=experiment.data != study.pretrain.data,
    )
    return _with_user_code(recipe, experiment, weights)


def _finetune_settings(task: TaskSection, store: StoreRecipe) -> FinetuneSettings:
    """Return a task's settings as a recipe holds them.

    Settings that this kind of task never reads are reset, so that changing them renames no run.
    """
    unread = {
        name: getattr(FinetuneSettings, name)
        for name, kinds in _TASK_KINDS_BY_SETTING.items()
        if store.source.kind not in kinds
    }
    train_splits = tuple(sorted(task.train_splits or store.source.train_splits))
    settings = settings_of(task, FinetuneSettings)
    return replace(settings, train_splits=train_splits, splits=tuple(sorted(task.splits)), **unread)


def _scoring_only(settings: FinetuneSettings) -> FinetuneSettings:
    """Reset the settings that only training reads, for a run that is not finetuned."""
    kept = ("splits", "captions_per_image", "text_only", "prompts", "wrong_captions")
    return FinetuneSettings(**{key: getattr(settings, key) for key in kept})


def _zero_shot_scorer(experiment: Experiment, name: str, parent: AnyParent) -> Scorer:
    """Choose the scorer for zero-shot scores, refusing one that pretraining did not train."""
    scorer = experiment.scorer(name, finetuned=False)
    has_matching = not isinstance(parent, Pretraining) or "itm" in parent.weights
    has_embeddings = experiment.trains_embeddings or parent.scorer == "dual"
    if has_embeddings if scorer == "dual" else has_matching:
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


def _finetuned(experiment: Experiment, task: str, recipe: FinetuneRecipe) -> FinetuneRecipe:
    """Return `recipe` as this arm finetunes it, without the settings that it does not read."""
    settings = recipe.settings
    if experiment.section:
        own = experiment.finetuning(task)
        return replace(
            recipe,
            images=replace(recipe.images, size=own.size or recipe.images.size),
            settings=replace(_scoring_only(settings), train_splits=settings.train_splits),
            dual=canonical(settings_of(own, DualTraining), experiment.family),
        )
    if _finetuned_scorer(experiment, task) == "joint":
        return recipe
    settings = replace(settings, negatives=FinetuneSettings.negatives, text_only=False)
    return replace(recipe, settings=settings, scorer="dual")


def cells(
    experiment: Experiment,
    stores: Stores,
    parent: AnyParent,
    task: str,
    seeds: list[int],
) -> list[Cell]:
    """Return the runs that score `parent` on one of the study's tasks."""
    study = experiment.study
    section = study.tasks[task]
    store = stores[section.data]
    settings = canonical(_finetune_settings(section, store), experiment.family)
    # Any other family with settings of its own keeps the dropout of its pretraining.
    dropout = study.model.dropout if experiment.family.settings is ModelSettings else 0.0
    recipe = FinetuneRecipe(parent, store, experiment.images, dropout, settings, None)
    if experiment.section:
        settings = replace(settings, text_only=False)
        recipe = replace(recipe, dropout=experiment.section.dropout, settings=settings)
    else:
        version = _features_version(experiment)
        recipe = replace(recipe, features_version=version, recipe_version=store.task_version)

    def as_pretrained(name: str) -> Cell:
        scorer = _zero_shot_scorer(experiment, task, parent)
        named = None if scorer == parent.scorer else scorer
        scored = replace(recipe, settings=_scoring_only(settings), scorer=named)
        # Only joint retrieval, which scores every pair, is worth several devices.
        if recipe.kind == "captions" and scorer == "joint":
            return Cell(name, scored, request_of(experiment, task), experiment)
        return Cell(name, scored, SCORING_ALONE, experiment)

    if not experiment.is_finetuned(task):
        # If the task does not say how to finetune this family, its name must not say it was.
        only_others_train = section.finetune and recipe.kind in ("captions", *CHOOSING)
        return [as_pretrained(task + ZERO_SHOT_SUFFIX if only_others_train else task)]
    finetuned = _finetuned(experiment, task, recipe)
    request = request_of(experiment, task)
    found = [Cell(task, replace(finetuned, seed=seed), request, experiment) for seed in seeds]
    return [*found, as_pretrained(task + ZERO_SHOT_SUFFIX)] if section.zero_shot else found


def caveats(experiment: Experiment) -> list[str]:
    """Return what a reader of this arm's scores must be told."""
    if experiment.study.model.checkpoint and not experiment.section:
        name = experiment.name
        how = "is scored with no finetuning, as" if experiment.baseline else "starts from"
        return [f"{name} {how} a checkpoint whose training data may include these images."]
    backbone = experiment.images.backbone
    if backbone:
        return [
            f"Frozen backbone: the {backbone.grid} x {backbone.grid} feature grid of "
            f"{backbone.name} stands in for image patches, unlike in the paper's ViLT."
        ]
    if experiment.has_frozen_images:
        return [f"Frozen image encoder: ViLEM does not train its {experiment.section.image.init}."]
    return []
