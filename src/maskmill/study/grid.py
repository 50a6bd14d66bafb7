"""Expanding a study into the recipes of its runs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from maskmill.errors import InputError
from maskmill.files import read_json
from maskmill.masking.own import OwnStrategy
from maskmill.masking.strategies import NO_MLM, STRATEGIES
from maskmill.settings import (
    CorruptionSettings,
    FinetuneSettings,
    ImageSettings,
    PretrainSettings,
    VilemSettings,
    VilemTraining,
    plain,
)
from maskmill.study.arms import (
    BASELINE,
    EDITED_SUFFIX,
    MORE_DATA_SUFFIX,
    VILEM_ARMS,
    kinds_for,
    rate_of,
    split_arm,
    strategy_of,
)
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.hardware import SCORING_STAGE, Demand
from maskmill.study.places import RESULT_FILE, Places
from maskmill.study.recipes import (
    FeaturesRecipe,
    FinetuneRecipe,
    Imported,
    PmiRecipe,
    Pretraining,
    PretrainRecipe,
    Reranking,
    StatesRecipe,
    StoreRecipe,
    VilemRecipe,
    config_name,
)
from maskmill.study.schema import Cells, LoadedStudy, Study, TaskSection, settings_of
from maskmill.study.variants import is_swept

Stores = dict[str, StoreRecipe]  # by the study's names for them
Varied = dict[str, Stores]  # by variant; the study's own are under ""
# Fixed, so that editing the grid never retrains the control.
_CONTROL_CONFIG = ("uniform", 0.15)
_SHORTLISTER_RATE = 0.15
# The settings that a kind of task reads, besides those that all do.
_OWN_SETTINGS = {"negatives": "captions", "min_answer_count": "questions"}
_OF_MLM = ("corruption", "mlm_image", "final_rate")


@dataclass(frozen=True)
class Cell:
    """A finetuning run under the names that this study gives its task and its variant."""

    task: str
    recipe: FinetuneRecipe
    demand: Demand
    variant: str = ""

    @property
    def strategy(self) -> str:
        parent = self.recipe.parent
        arm = parent.arm if isinstance(parent, Pretraining) else parent.name
        return f"{arm}+{self.variant}" if self.variant else arm

    @property
    def config(self) -> str:
        parent = self.recipe.parent
        if self.variant and isinstance(parent, Pretraining):
            return config_name(self.strategy, parent.rate)
        return parent.config


def demand_of(study: Study, stage: str, section: Any) -> Demand:
    micro_batch = section.micro_batch or study.compute.micro_batch
    return Demand(stage, section.batch_size, section.devices or study.compute.devices, micro_batch)


def _held_out(
    study: Study, stores: Stores, trained: Sequence[StoreRecipe]
) -> tuple[StoreRecipe, ...]:
    """The other data sets whose evaluation images pretraining must not see."""
    names = study.pretrain.keep_out
    if all(store.source.generated for store in trained):
        return ()
    listed = [
        stores[n] for n in ([t.data for t in study.tasks.values()] if names is None else names)
    ]
    others = {s.name: s for s in listed if s not in trained and not s.source.generated}
    return tuple(others[name] for name in sorted(others))


def _images(study: Study) -> ImageSettings:
    return ImageSettings(backbone=study.images.backbone) if study.images.backbone else study.images


def _features_version(study: Study) -> int | None:
    return FeaturesRecipe.recipe_version if study.images.backbone else None


def _vilt(
    study: Study, named: Stores, arm: str, rate: float, seed: int, own: OwnStrategy | None = None
) -> PretrainRecipe:
    masking, strategy = arm.removesuffix(EDITED_SUFFIX), strategy_of(arm)
    settings = settings_of(study.pretrain, PretrainSettings)
    if arm == NO_MLM:
        settings = replace(settings, **{key: getattr(PretrainSettings, key) for key in _OF_MLM})
    if masking != arm:
        keep = settings.corruption.keep
        settings = replace(settings, corruption=CorruptionSettings(0.0, 0.0, keep, 1 - keep))
    stores = tuple(named[name] for name in study.pretrain.data)
    grouped = own or (arm != NO_MLM and STRATEGIES[strategy].needs_groups)
    return PretrainRecipe(
        strategy,
        rate,
        matched=strategy != masking,
        seed=seed,
        stores=stores,
        images=_images(study),
        model=study.model,
        settings=settings,
        pmi=PmiRecipe(stores, study.pmi) if grouped else None,
        held_out=_held_out(study, named, stores),
        features_version=_features_version(study),
        edited=masking != arm,
        editor=study.editor if settings.corruption.edit else None,
        code=own.code if own else None,
    )


def _vilem(study: Study, named: Stores, arm: str, rate: float, seed: int) -> VilemRecipe:
    assert study.vilem is not None
    variant = arm.removesuffix(MORE_DATA_SUFFIX)
    names = study.pretrain.data + study.vilem.more_data * (variant != arm)
    stores = tuple(named[name] for name in names)
    return VilemRecipe(
        variant,
        more_data=variant != arm,
        rate=rate,
        seed=seed,
        stores=stores,
        model=settings_of(study.vilem, VilemSettings),
        settings=settings_of(study.vilem.pretrain, VilemTraining),
        editor=None if variant == BASELINE else study.editor,
        held_out=_held_out(study, named, stores),
        states_version=StatesRecipe.recipe_version if study.vilem.image.frozen else None,
    )


def _imported(study: Study, name: str, places: Places) -> Imported:
    path = places.runs / name / RESULT_FILE
    if not path.exists():
        raise InputError(
            f"grid.imported: there is no {path.parent}. Run `maskmill import DIR {path.parent}`."
        )
    result = read_json(path, "result")
    if "imported" not in result:
        raise InputError(f"grid.imported: {path.parent} was trained here, not imported. Remove it.")
    ours = {"model": plain(study.model), "images": plain(study.images), "text": plain(study.text)}
    for key, theirs in result["imported"]["requires"].items():
        section, setting = key.split(".")
        if ours[section].get(setting) != theirs:
            raise InputError(
                f"grid.imported: {name} needs {key} to be {theirs}, and the study has "
                f"{ours[section].get(setting)}. Change it in the study."
            )
    return Imported(name, result["weights_sha256"])


def _chosen(study: Study) -> Iterator[tuple[str, float, int, str, int]]:
    """(strategy, rate, pretraining seed, task, finetuning seed) of the grid without its excluded
    cells, and then of the included ones. A cell may come twice."""
    grid = study.grid

    def combinations(cells: Cells) -> Iterator[dict[str, Any]]:
        axes = {
            "pretrain_seed": cells.pretrain_seed or grid.pretrain_seeds,
            "strategy": cells.strategy or grid.strategies,
            "rate": cells.rate or grid.rates,
            "task": cells.task or tuple(study.tasks),
            "finetune_seed": cells.finetune_seed or grid.finetune_seeds,
        }
        return (
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        )

    def is_kept(cell: dict[str, Any]) -> bool:
        arm, variant = split_arm(cell["strategy"])
        cell = cell | {"strategy": arm} if is_swept(variant) else cell
        return not any(all(cell[axis] in rule[axis] for axis in rule) for rule in excluded)

    excluded = [cells.model_dump(exclude_none=True) for cells in grid.exclude]
    kept = filter(is_kept, combinations(Cells()))
    for c in itertools.chain(kept, *map(combinations, grid.include)):
        yield c["strategy"], c["rate"], c["pretrain_seed"], c["task"], c["finetune_seed"]


def _seeds(
    study: LoadedStudy, varied: Varied, places: Places
) -> Iterator[tuple[str, Any, str, list[int]]]:
    """(variant, parent, task, finetuning seeds)"""
    grid, seeds = study.grid, dict[tuple[str, str, float, int], dict[str, dict[int, None]]]()
    for name, rate, seed, task, finetune_seed in _chosen(study):
        arm, variant = split_arm(name)
        if varied[variant][study.variant(variant).tasks[task].data].source.kind in kinds_for(arm):
            by_task = seeds.setdefault((variant, arm, rate_of(arm, rate), seed), {})
            by_task.setdefault(task, {})[finetune_seed] = None
    for (variant, arm, rate, seed), by_task in seeds.items():
        given = study.variant(variant), varied[variant], arm, rate, seed
        own = study.own.get(strategy_of(arm))
        parent = _vilem(*given) if arm in VILEM_ARMS else _vilt(*given, own)
        yield from ((variant, parent, task, list(chosen)) for task, chosen in by_task.items())
    others: list[Any] = [_imported(study, name, places) for name in grid.imported]
    if grid.shuffled_control:
        others.insert(0, replace(_vilt(study, varied[""], *_CONTROL_CONFIG, 0), shuffled=True))
    for parent, task in itertools.product(others, study.tasks):
        if varied[""][study.tasks[task].data].source.kind in kinds_for(_CONTROL_CONFIG[0]):
            yield "", parent, task, list(grid.finetune_seeds)


def _finetune_settings(task: TaskSection, store: StoreRecipe) -> FinetuneSettings:
    """Settings that this kind of task never reads are reset, so that they rename no run."""
    unread = {
        name: getattr(FinetuneSettings, name)
        for name, kind in _OWN_SETTINGS.items()
        if kind != store.source.kind
    }
    train_splits = tuple(sorted(task.train_splits or store.source.train_splits))
    settings = settings_of(task, FinetuneSettings)
    return replace(settings, train_splits=train_splits, splits=tuple(sorted(task.splits)), **unread)


def _scoring_only(settings: FinetuneSettings) -> FinetuneSettings:
    kept = ("splits", "captions_per_image", "text_only")
    return FinetuneSettings(**{key: getattr(settings, key) for key in kept})


def _vilem_cells(
    study: Study, store: StoreRecipe, parent: VilemRecipe, name: str, seeds: list[int]
) -> list[Cell]:
    """A task that does not say how ViLEM is finetuned scores it as it was pretrained."""
    task, image = study.tasks[name], parent.model.image
    settings = _finetune_settings(task, store)
    scoring = replace(_scoring_only(settings), text_only=False)
    images = ImageSettings(image.size, image.patch)
    untrained = FinetuneRecipe(parent, store, images, parent.model.dropout, scoring, seed=None)
    label = name + ZERO_SHOT_SUFFIX * (store.source.kind == "captions")
    zero_shot = Cell(label, untrained, Demand(SCORING_STAGE, 1, 1, None))
    if not task.vilem:
        return [zero_shot]
    recipe = replace(
        untrained,
        images=replace(images, size=task.vilem.size or image.size),
        settings=replace(scoring, train_splits=settings.train_splits),
        dual=settings_of(task.vilem, VilemTraining),
    )
    demand = demand_of(study, f"tasks.{name}.vilem", task.vilem)
    cells = [Cell(name, replace(recipe, seed=seed), demand) for seed in seeds]
    return cells + [zero_shot] * task.zero_shot


def shortlisters(study: Study, stores: Stores) -> dict[str, Cell]:
    """By task with `rerank`: the dual encoder's run, which is the same for the whole grid."""
    found = {}
    for name, task in study.tasks.items():
        if task.rerank:
            arm = task.rerank.by
            parent = _vilem(study, stores, arm, rate_of(arm, _SHORTLISTER_RATE), 0)
            found[name] = _vilem_cells(study, stores[task.data], parent, name, [0])[0]
    return found


def _vilt_cells(
    study: Study, stores: Stores, parent: Any, name: str, seeds: list[int]
) -> list[Cell]:
    task = study.tasks[name]
    settings = _finetune_settings(task, store := stores[task.data])
    recipe = FinetuneRecipe(
        parent,
        store,
        _images(study),
        study.model.dropout,
        settings,
        seed=None,
        features_version=_features_version(study),
    )
    if recipe.shuffled and store.source.kind != "captions":
        return []
    # The control must not get the help of a dual encoder that has seen true pairs.
    if task.rerank and not recipe.shuffled:
        by = shortlisters(study, stores)[name].recipe
        recipe = replace(recipe, rerank=Reranking(task.rerank.k, task.rerank.compare, by))
    untrained = replace(recipe, settings=_scoring_only(settings))
    if store.source.kind == "contrasts":
        return [Cell(name, untrained, Demand(SCORING_STAGE, 1, 1, None))]
    demand = demand_of(study, f"tasks.{name}", task)
    cells = [Cell(name, replace(recipe, seed=seed), demand) for seed in seeds]
    return cells + [Cell(name + ZERO_SHOT_SUFFIX, untrained, demand)] * task.zero_shot


def expand(study: LoadedStudy, varied: Varied, places: Places) -> list[Cell]:
    cells = []
    for variant, parent, name, seeds in _seeds(study, varied, places):
        its, stores = study.variant(variant), varied[variant]
        if isinstance(parent, VilemRecipe):
            found = _vilem_cells(its, stores[its.tasks[name].data], parent, name, seeds)
        else:
            found = _vilt_cells(its, stores, parent, name, seeds)
        cells += [replace(cell, variant=variant) for cell in found]
    if not any(not cell.recipe.shuffled for cell in cells):
        raise InputError("grid.exclude: it leaves nothing to run. Remove an entry.")
    # A point of a sweep that changes nothing for a strategy is that strategy's plain arm.
    plain_runs = {cell.recipe.name for cell in cells if not cell.variant}
    new = {cell.strategy for cell in cells if cell.recipe.name not in plain_runs}
    return [cell for cell in cells if not is_swept(cell.variant) or cell.strategy in new]
