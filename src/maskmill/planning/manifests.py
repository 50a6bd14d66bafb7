"""Manifests: the files that tell the analysis about a study's runs, data and caveats."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.files import write_json
from maskmill.core.settings import ImageSettings
from maskmill.models.families import DEFAULT_FAMILY, load_family
from maskmill.planning.hindsight import claims_as_asked
from maskmill.planning.plan import Plan
from maskmill.runs.scores import DIVERGED, STOPPED, gather
from maskmill.study.arms import BASELINE_PREFIX
from maskmill.study.questions import scored_tasks
from maskmill.study.recipes import planner
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import ScreenRecipe, StoreRecipe
from maskmill.study.recipes.planner import Cell
from maskmill.study.recipes.runs import Baseline, Pretraining
from maskmill.study.schema import Study

# The paper's names for the settings of `model`.
_MODEL_KEYS_BY_PAPER_NAME = {
    "hidden_size": "width",
    "num_heads": "heads",
    "num_layers": "layers",
    "mlp_ratio": "mlp_ratio",
    "drop_rate": "dropout",
}
GENERATED_CAVEAT = "Generated scenes test the pipeline, and are no evidence about the papers."
_PAPER_CORPORA = {"visual_genome", "coco", "sbu", "cc3m"}


def _run_entry(plan: Plan, cell: Cell) -> dict[str, Any]:
    recipe = cell.recipe
    parent = recipe.parent
    pretraining = parent if isinstance(parent, Pretraining) else None
    task = cell.experiment.study.tasks[scored_tasks(plan.study)[cell.task]]
    entry: dict[str, Any] = {
        "strategy": cell.strategy,
        "rate": pretraining.rate if pretraining else None,
        "pretrain_seed": pretraining.seed if pretraining else None,
        "finetune_seed": recipe.seed,
        "task": cell.task,
        "run": recipe.name,
        # A baseline has no run before this one, so its own result says which weights it had.
        "pretrain_run": recipe.name if isinstance(parent, Baseline) else parent.name,
        "control": recipe.shuffled,
        "recorded": recipe.name in plan.record.names,
        "family": cell.experiment.family_name,
    }
    if settings := plan.rounds.settings(cell):
        entry["settings"] = settings
    return entry | {"metrics": list(task.metrics)} if task.metrics else entry


def _missing_entry(plan: Plan, cell: Cell) -> dict[str, Any]:
    is_stopped = cell.recipe.name in plan.stopped and not cell.recipe.shuffled
    reasons = {DIVERGED: plan.paths.diverged(cell.recipe), STOPPED: is_stopped}
    return _run_entry(plan, cell) | reasons


def _trial_entries(plan: Plan) -> list[dict[str, Any]]:
    """Return the runs of an undecided search, each with its pretraining's settings as a variant."""
    tried = plan.rounds.tuning.tried
    return [
        _run_entry(plan, cell)
        | {"strategy": cell.strategy + tried.get(cell.recipe.parent.name, "")}
        for cell in plan.searching
    ]


def _seed_of(entry: dict[str, Any]) -> str:
    if entry["rate"] is None:
        return str(entry["strategy"])
    return f"seed {entry['pretrain_seed']} of {entry['strategy']} at {entry['rate']:.0%}"


def _runs_and_metrics(plan: Plan, entries: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
    """Return the runs, and what the user's metrics need, with paths relative to `folder`."""
    plugins = {
        name: plan.study.plugins[name] for entry in entries for name in entry.get("metrics", ())
    }
    if not plugins:
        return {"runs": entries}

    def relative(path: Path) -> str:
        return os.path.relpath(path.resolve(), folder.resolve())

    metrics = {
        name: {"code": own.code, "helpers": own.helpers, "file": relative(Path(own.file))}
        for name, own in plugins.items()
    }
    return {"runs": entries, "metrics": metrics, "stores": relative(plan.paths.cache / "stores")}


def _data_used(plan: Plan) -> dict[str, Any]:
    """Name the data of pretraining and of each task: by source, or by the user's own name."""

    def name(store: StoreRecipe) -> str:
        # A baseline has its own store of the same data, for its own tokenizer.
        own = plan.data.of(store).name.partition(f"+{BASELINE_PREFIX}")[0]
        return own if store.source.own else store.label

    cells = [cell for cell in plan.cells if not cell.recipe.shuffled]
    parents = [c.recipe.parent for c in cells if isinstance(c.recipe.parent, Pretraining)]
    return {
        "pretraining": list(dict.fromkeys(name(store) for p in parents for store in p.stores)),
        "tasks": {cell.task: name(cell.recipe.store) for cell in cells},
        "generated": any(cell.recipe.store.source.generated for cell in cells),
    }


def _caveats(plan: Plan, study: Study) -> list[str]:
    """Return what a reader of the scores must be told, as the study's settings imply it."""
    caveats = [note for note in (study.note, plan.record.note()) if note]
    if any(cell.recipe.store.source.generated for cell in plan.cells):
        caveats.append(GENERATED_CAVEAT)
    caveats += sorted({each for cell in plan.cells for each in planner.caveats(cell.experiment)})
    names = scored_tasks(plan.study)
    scored = {names[cell.task] for cell in (*plan.cells, *plan.searching)}
    for name in sorted(scored, key=list(study.tasks).index):
        task = study.tasks[name]
        if task.captions_per_image:
            caveats.append(
                f"The task {name} scores only {task.captions_per_image} of each image's captions."
            )
        if not task.finetune:
            caveats.append(
                f"The task {name} scores models as they were pretrained, with no finetuning."
            )
        if task.wrong_captions:
            caveats.append(
                f"The task {name}'s wrong captions were made by a rule, and nobody checked them."
            )
        if task.rerank:
            caveats.append(
                f"On the task {name}, ViLT only reorders a dual encoder's best {task.rerank.k}."
            )
    return caveats


def _comparable_tasks(plan: Plan) -> list[str]:
    """Return the tasks whose scores can be set beside the paper's.

    That takes the paper's model, objectives and four corpora, and a task scored as it was there.
    """
    study = plan.study
    model = study.model
    sources = {name: store.label for name, store in plan.data.stores.items()}
    corpora = {sources[name] for name in study.pretrain.data}
    has_paper_size = model.width == 768 and model.layers == 12 and study.images == ImageSettings()
    if not has_paper_size or corpora != _PAPER_CORPORA:
        return []
    if study.family != DEFAULT_FAMILY or study.pretrain.objectives or model.text_init:
        return []
    comparable = []
    for name, task in study.tasks.items():
        paper_source = "vqa2" if name == "vqa" else name
        is_scored_alike = task.finetune and task.scorer != "dual" and not task.rerank
        if is_scored_alike and sources[task.data] == paper_source:
            comparable.append(name)
    return comparable


def _paper_settings(plan: Plan) -> dict[str, Any]:
    """Return the study's settings under the names of the paper's Tables 1 and 3."""

    def batches(section: Any) -> dict[str, Any]:
        share = section.batch_size // (section.devices or study.compute.devices)
        per_gpu = min(share, section.micro_batch or study.compute.micro_batch or share)
        return {"effective_batch_size": section.batch_size, "per_gpu_batch_size": per_gpu}

    study = plan.study
    model = study.model
    images = study.images
    pretrain = study.pretrain
    backbone = images.backbone
    devices = pretrain.devices or study.compute.devices
    warmup = int(pretrain.warmup * pretrain.steps) if pretrain.steps else f"{pretrain.warmup:.0%}"
    length = f"{pretrain.steps} steps" if pretrain.steps else pretrain.epochs
    if pretrain.flops:
        length, warmup = f"{pretrain.flops:g} FLOPs", f"{pretrain.warmup:.0%}"
    pretraining = batches(pretrain) | {
        "num_gpus_per_node": f"{devices} in all",
        "num_nodes": "as the site has them",
        "image_transform": f"frozen {backbone.name}" if backbone else "pixelbert",
        "image_size": backbone.size if backbone else images.size,
        "patch_size": None if backbone else images.patch,
        "max_text_len": study.text.max_tokens,
        "tokenizer": study.text.tokenizer,
        "vit_architecture": model.init or model.text_init or "random weights",
        **{key: getattr(model, own) for key, own in _MODEL_KEYS_BY_PAPER_NAME.items()},
        "optim_type": "adamw",
        "learning_rate": pretrain.lr,
        "weight_decay": pretrain.weight_decay,
        "decay_power": 1,
        "max_epoch": length,
        "warmup_steps": warmup,
        "lr_mult": 1,
    }
    if study.family in study.plugins:  # A user's model has only the settings that it names.
        named = {field.name for field in fields(load_family(study.plugins[study.family]).settings)}
        pretraining |= {
            key: None for key, own in _MODEL_KEYS_BY_PAPER_NAME.items() if own not in named
        }
        pretraining["vit_architecture"] = study.family
    return {"pretraining": pretraining, "tasks": {n: batches(t) for n, t in study.tasks.items()}}


def study_manifest(plan: Plan, partial: Path | None = None) -> dict[str, Any]:
    """Return the content of study.json.

    partial: the folder of a manifest of the finished runs, which lists the others as "missing".
    """
    study = plan.study
    caveats = _caveats(plan, study)
    for name, varied in study.varied.items():
        caveats += [f"In {name}: {text}" for text in _caveats(plan, varied) if text not in caveats]
    caveats += [*plan.notes, *plan.rounds.caveats()]
    caveats += [
        f"{name} is the model in {Path(path).name}." for name, path in study.folders.items()
    ]
    runs = []
    missing: list[dict[str, Any]] = []
    for cell in plan.cells:
        if cell.recipe.name in plan.stopped or (partial and not plan.done(cell.recipe)):
            missing.append(_missing_entry(plan, cell))
        else:
            runs.append(_run_entry(plan, cell))
    if diverged := ", ".join(dict.fromkeys(run["strategy"] for run in missing if run[DIVERGED])):
        caveats.append(f"Diverged: {diverged} had a loss that is not finite, and gets no verdict.")
    if missing:
        unfinished = f"Unfinished: {len(missing)} of {len(plan.cells)} scored runs are missing."
        if stopped := ", ".join(dict.fromkeys(_seed_of(run) for run in missing if run[STOPPED])):
            unfinished += f" The user stopped {stopped}. Claims that need those runs stay open."
        caveats.append(unfinished)
    stores = plan.data.stores
    configs = {(run["strategy"], run["rate"], run["task"]) for run in (*runs, *missing)}
    seen = {name: claim.seen for name, claim in claims_as_asked(plan).items() if claim.seen}
    return {
        "name": plan.name,
        "title": study.title or plan.name,
        "kinds": {name: study.kind_of(name) for name in study.tasks},
        "comparable": _comparable_tasks(plan),
        "settings": _paper_settings(plan),
        "sources": {store.name: store.label for store in stores.values()},
        "data": _data_used(plan),
        "labels": {name: label for name, label in study.labels.items() if label},
        "analysis": study.analysis.asked_of(configs).model_dump(mode="json", exclude_none=True),
        "has_record": bool(study.record),
        **({"rounds": plan.rounds.summary()} if plan.rounds.are_used else {}),
        **({"scored_before": seen} if seen else {}),
        "caveats": caveats,
        **_runs_and_metrics(plan, runs, partial or plan.out),
        "missing": missing,
        **({"searching": _trial_entries(plan)} if plan.is_searching else {}),
    }


def gather_finished(plan: Plan, folder: Path) -> Path:
    """Gather the scores of the runs that have finished in a new `folder`, and return their file."""
    manifest = study_manifest(plan, folder)
    if all(run["control"] for run in manifest["runs"]):
        cause = "its search is not decided" if plan.is_searching else "no run has been scored"
        raise InputError(f"{plan.name}: {cause} yet. Run the study, or see its status.")
    shutil.rmtree(folder, ignore_errors=True)
    write_json(folder / "study.json", "manifest", manifest)
    gather(folder / "study.json", plan.paths.runs, folder / "scores.csv", True, plan.record.runs)
    return folder / "scores.csv"


def _data_manifest(plan: Plan) -> dict[str, Any]:
    def relative_folder(recipe: Recipe) -> str:
        return os.path.relpath(plan.paths.folder(recipe).resolve(), plan.out.resolve())

    sets = {
        name: {"source": s.label, "store": relative_folder(s)}
        for name, s in plan.data.stores.items()
    }
    screens = [relative_folder(r) for r in plan.recipes.values() if isinstance(r, ScreenRecipe)]
    return {"datasets": sets, "screen": next(iter(screens), None)}


@dataclass(frozen=True)
class Manifest:
    """A JSON file that the workflow writes for a step of the analysis to read."""

    path: Path
    content: dict[str, Any]
    table: Path | None = None  # the table of scores that is gathered from the listed runs


def manifests(plan: Plan) -> Iterator[Manifest]:
    """Yield every manifest of the study, as it should be now. Nothing is written."""
    out = plan.out
    notebooks = plan.notebooks(Path())
    yield Manifest(out / "study.json", study_manifest(plan), plan.table())
    yield Manifest(out / "data.json", _data_manifest(plan))
    if plan.study.own:  # The playground shows these.
        files = {
            name: os.path.relpath(Path(own.file).resolve(), out.resolve())
            for name, own in plan.study.own.items()
        }
        yield Manifest(out / ".strategies.json", {"files": files})
    for notebook in notebooks:
        given = {"shared": notebook.shared, "own": notebook.own, "file": notebook.source.name}
        yield Manifest(out / f"notebooks/.{notebook.name}.json", given)
    for name, cells in plan.slices.items():
        kind, _, stem = name.partition("/")
        entries = [_run_entry(plan, cell) for cell in plan.unstopped(cells)]
        runs = _runs_and_metrics(plan, entries, plan.out / kind)
        if stopped := [cell for cell in cells if cell.recipe.name in plan.stopped]:
            runs["missing"] = [_missing_entry(plan, cell) for cell in stopped]
        yield Manifest(out / kind / f".{stem}.json", runs, plan.table(name))
