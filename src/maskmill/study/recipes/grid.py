"""Expanding a study into the recipes of its runs."""

from collections.abc import Iterator
from dataclasses import replace

from maskmill.core.errors import InputError
from maskmill.core.files import read_json
from maskmill.core.result import RESULT_FILE
from maskmill.core.settings import plain
from maskmill.study.arms import split_arm
from maskmill.study.experiments import (
    CONTROL_ARM,
    Experiment,
    baselines_of,
    control_tasks,
    grid_points,
    kept_tasks,
)
from maskmill.study.recipes import planner
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.planner import Cell, Stores
from maskmill.study.recipes.runs import Imported, Pretraining, Reranking
from maskmill.study.schema import LoadedStudy, Study

Varied = dict[str, Stores]  # by variant; the study's own are under ""
# An arm, its pretrained model, a task, and the finetuning seeds for that task.
Scored = tuple[Experiment, Pretraining | Imported, str, list[int]]
_CONTROL_RATE = 0.15  # Fixed, so that editing the grid never retrains the control.
_SHORTLISTER_RATE = 0.15


def _imported_model(study: Study, name: str, paths: Paths) -> Imported:
    """Return the imported model `name`, after checking that it fits the study's settings."""
    path = paths.runs / name / RESULT_FILE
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


def _can_score(experiment: Experiment, varied: Varied, task: str) -> bool:
    store = varied[experiment.variant][experiment.study.tasks[task].data]
    return store.source.kind in experiment.kinds


def _grid_runs(study: LoadedStudy, varied: Varied) -> Iterator[Scored]:
    experiments: dict[str, Experiment] = {}
    # Finetuning seeds by pretraining run and task. The innermost dict serves as an ordered set.
    seeds: dict[tuple[str, float, int], dict[str, dict[int, None]]] = {}
    for name, rate, seed, task, finetune_seed in grid_points(study):
        if name not in experiments:
            experiments[name] = Experiment(study, *split_arm(name))
        if _can_score(experiments[name], varied, task):
            by_task = seeds.setdefault((name, rate, seed), {})
            by_task.setdefault(task, {})[finetune_seed] = None
    for (name, rate, seed), by_task in seeds.items():
        experiment = experiments[name]
        parent = planner.pretraining(experiment, varied[experiment.variant], rate, seed)
        for task, finetune_seeds in by_task.items():
            yield experiment, parent, task, list(finetune_seeds)


def _control_and_imported_runs(
    study: LoadedStudy, varied: Varied, paths: Paths
) -> Iterator[Scored]:
    """Yield the shuffled control and the imported models."""
    seeds = list(study.grid.finetune_seeds)
    stores = varied[""]
    if study.grid.shuffled_control:
        experiment = Experiment(study, CONTROL_ARM)
        control = planner.pretraining(experiment, stores, _CONTROL_RATE, 0)
        for name in control_tasks(study):
            yield experiment, replace(control, shuffled=True, snapshots=()), name, seeds
    experiment = Experiment(study, CONTROL_ARM, is_helper=True)
    for parent in [_imported_model(study, name, paths) for name in study.grid.imported]:
        for name in kept_tasks(study):
            if _can_score(experiment, varied, name):
                yield experiment, parent, name, seeds


def shortlister(study: LoadedStudy, variant: str, stores: Stores, task: str) -> Cell | None:
    """Return the dual encoder's run that picks the candidates for a task with `rerank`.

    One such run serves the whole grid. The result is None for a task without `rerank`.
    """
    rerank = study.variant(variant).tasks[task].rerank
    if not rerank:
        return None
    experiment = Experiment(study, rerank.by, variant, is_helper=True)
    parent = planner.pretraining(experiment, stores, _SHORTLISTER_RATE, 0)
    return planner.cells(experiment, stores, parent, task, [0])[0]


def _with_reranking(cells: list[Cell], stores: Stores, task: str) -> list[Cell]:
    """Make the cells that use the joint scorer rerank a shortlist, if the task asks for it."""
    experiment = cells[0].experiment
    rerank = experiment.study.tasks[task].rerank
    by = shortlister(experiment.loaded, experiment.variant, stores, task)
    # The control must not get the help of a dual encoder that has seen true pairs.
    if not (rerank and by) or cells[0].recipe.shuffled:
        return cells
    reranking = Reranking(rerank.k, rerank.compare, by.recipe)
    return [
        replace(cell, recipe=replace(cell.recipe, rerank=reranking))
        if cell.recipe.used_scorer == "joint"
        else cell
        for cell in cells
    ]


def _with_snapshots(cells: list[Cell]) -> list[Cell]:
    """Add a copy of each cell for each snapshot that its pretraining run saves."""
    parent = cells[0].recipe.parent
    if not isinstance(parent, Pretraining):
        return cells
    return cells + [
        replace(cell, task=f"{cell.task}_step{step}", recipe=replace(cell.recipe, snapshot=step))
        for step in parent.snapshots
        for cell in cells
    ]


def expand(study: LoadedStudy, varied: Varied, paths: Paths) -> list[Cell]:
    """Return every arm's scored runs. Several arms may come to the same run."""
    cells = []
    for experiment, parent, task, seeds in (
        *_grid_runs(study, varied),
        *_control_and_imported_runs(study, varied, paths),
    ):
        stores = varied[experiment.variant]
        found = planner.cells(experiment, stores, parent, task, seeds)
        cells += _with_snapshots(_with_reranking(found, stores, task))
    for baseline in baselines_of(study):
        cells += planner.baseline_cells(baseline, varied[baseline.variant])
    if all(cell.recipe.shuffled for cell in cells):
        raise InputError("grid.exclude: it leaves nothing to run. Remove an entry.")
    return cells
