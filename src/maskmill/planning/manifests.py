"""What the analysis is told of a study: its runs, its data and its caveats."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from maskmill.models.families import DEFAULT_FAMILY, load_family
from maskmill.planning.plan import Plan
from maskmill.planning.planner import Cell, planner_of, request_of
from maskmill.planning.recipes import Pretraining, Recipe, ScreenRecipe, StoreRecipe
from maskmill.settings import ImageSettings
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.questions import scored_tasks
from maskmill.study.schema import Study

# The paper's names for the settings of `model`.
_OF_THE_MODEL = {
    "hidden_size": "width",
    "num_heads": "heads",
    "num_layers": "layers",
    "mlp_ratio": "mlp_ratio",
    "drop_rate": "dropout",
}
GENERATED_CAVEAT = "Generated scenes test the pipeline, and are no evidence about the papers."
_CORPORA = {"visual_genome", "coco", "sbu", "cc3m"}


def _entry(plan: Plan, cell: Cell) -> dict[str, Any]:
    recipe, parent = cell.recipe, cell.recipe.parent
    ours = parent if isinstance(parent, Pretraining) else None
    task = cell.experiment.study.tasks[scored_tasks(plan.study)[cell.task]]
    entry = {
        "strategy": cell.strategy,
        "rate": ours.rate if ours else None,
        "pretrain_seed": ours.seed if ours else None,
        "finetune_seed": recipe.seed,
        "task": cell.task,
        "run": recipe.name,
        "pretrain_run": parent.name,
        "control": recipe.shuffled,
        "recorded": recipe.name in plan.record.names,
        "family": cell.experiment.family_name,
    }
    return entry | {"metrics": list(task.metrics)} if task.metrics else entry


def _listing(plan: Plan, entries: list[dict[str, Any]], folder: Path) -> dict[str, Any]:
    """Return the runs with what the user's metrics need. Paths start in the manifest's `folder`."""
    named = {name: plan.study.plugins[name] for e in entries for name in e.get("metrics", ())}
    if not named:
        return {"runs": entries}

    def relative(path: Path) -> str:
        return os.path.relpath(path.resolve(), folder.resolve())

    metrics = {
        name: {"code": own.code, "helpers": own.helpers, "file": relative(Path(own.file))}
        for name, own in named.items()
    }
    return {"runs": entries, "metrics": metrics, "stores": relative(plan.paths.cache / "stores")}


def _data_used(plan: Plan) -> dict[str, Any]:
    """By their names in the study, with the source where that says more."""

    def name(store: StoreRecipe) -> str:
        return plan.data.of(store).name if store.source.own else store.label

    cells = [cell for cell in plan.cells if not cell.recipe.shuffled]
    parents = [c.recipe.parent for c in cells if isinstance(c.recipe.parent, Pretraining)]
    return {
        "pretraining": list(dict.fromkeys(name(store) for p in parents for store in p.stores)),
        "tasks": {cell.task: name(cell.recipe.store) for cell in cells},
        "generated": any(cell.recipe.store.source.generated for cell in cells),
    }


def _caveats(plan: Plan, study: Study) -> list[str]:
    """What a reader of this study's numbers must be told. Worked out, so never out of date."""
    caveats = [note for note in (study.note, plan.record.note()) if note]
    if any(cell.recipe.store.source.generated for cell in plan.cells):
        caveats.append(GENERATED_CAVEAT)
    planners = {cell.experiment.family.planner: cell.experiment for cell in plan.cells}
    for _, experiment in sorted(planners.items()):
        caveats += planner_of(experiment).caveats(study)
    for name, task in study.tasks.items():
        if task.captions_per_image:
            caveats.append(
                f"The task {name} scores only {task.captions_per_image} of each image's captions."
            )
        if not task.finetune:
            caveats.append(
                f"The task {name} scores models as they were pretrained, with no finetuning."
            )
        if task.rerank:
            caveats.append(
                f"On the task {name}, ViLT only reorders a dual encoder's best {task.rerank.k}."
            )
    return caveats


def _scorer_caveats(plan: Plan) -> Iterator[str]:
    """Arms of one family can differ in their scorer, which is then part of their difference."""
    arms: dict[tuple[str, str], dict[str, dict[str, None]]] = {}
    for cell in plan.cells:
        by_scorer = arms.setdefault((cell.task, cell.experiment.family_name), {})
        by_scorer.setdefault(cell.recipe.used_scorer, {})[cell.strategy] = None
    for (task, _), by_scorer in arms.items():
        if len(by_scorer) > 1 and task.removesuffix(ZERO_SHOT_SUFFIX) in plan.study.tasks:
            yield (
                f"On {task}, embeddings score {', '.join(by_scorer['dual'])}, and the matching "
                f"head scores {', '.join(by_scorer['joint'])}. Their differences include that one."
            )


def _comparable(plan: Plan) -> list[str]:
    """The tasks that are the paper's, on a model of the paper's size and its four corpora."""
    study, sources = plan.study, {name: store.label for name, store in plan.data.stores.items()}
    model, corpora = study.model, {sources[name] for name in study.pretrain.data}
    if (model.width, model.layers, study.images, corpora) != (768, 12, ImageSettings(), _CORPORA):
        return []
    if study.family != DEFAULT_FAMILY or study.pretrain.objectives or model.text_init:
        return []
    tasks = {
        name: task
        for name, task in study.tasks.items()
        if task.finetune and task.scorer != "dual" and not task.rerank
    }
    return [n for n, task in tasks.items() if sources[task.data] == {"vqa": "vqa2"}.get(n, n)]


def _settings(plan: Plan) -> dict[str, Any]:
    """As the study asks for them, under the names of the paper's Tables 1 and 3."""

    def batches(section: Any) -> dict[str, Any]:
        request = request_of(study, "", section)
        share = request.batch_size // request.devices
        per_gpu = min(share, request.micro_batch or share)
        return {"effective_batch_size": request.batch_size, "per_gpu_batch_size": per_gpu}

    study = plan.study
    model, images, pretrain = study.model, study.images, study.pretrain
    backbone, devices = images.backbone, request_of(study, "", pretrain).devices
    pretraining = batches(pretrain) | {
        "num_gpus_per_node": f"{devices} in all",
        "num_nodes": "as the site has them",
        "image_transform": f"frozen {backbone.name}" if backbone else "pixelbert",
        "image_size": backbone.size if backbone else images.size,
        "patch_size": None if backbone else images.patch,
        "max_text_len": study.text.max_tokens,
        "tokenizer": study.text.tokenizer,
        "vit_architecture": model.init or model.text_init or "random weights",
        "hidden_size": model.width,
        "num_heads": model.heads,
        "num_layers": model.layers,
        "mlp_ratio": model.mlp_ratio,
        "drop_rate": model.dropout,
        "optim_type": "adamw",
        "learning_rate": pretrain.lr,
        "weight_decay": pretrain.weight_decay,
        "decay_power": 1,
        "max_epoch": f"{pretrain.steps} steps" if pretrain.steps else pretrain.epochs,
        "warmup_steps": int(pretrain.warmup * pretrain.steps)
        if pretrain.steps
        else f"{pretrain.warmup:.0%}",
        "lr_mult": 1,
    }
    if study.family in study.plugins:  # A user's model has only the settings that it names.
        named = {field.name for field in fields(load_family(study.plugins[study.family]).settings)}
        pretraining |= {key: None for key, own in _OF_THE_MODEL.items() if own not in named}
        pretraining["vit_architecture"] = study.family
    return {"pretraining": pretraining, "tasks": {n: batches(t) for n, t in study.tasks.items()}}


def study_manifest(plan: Plan, finished_only: bool = False) -> dict[str, Any]:
    runs, missing, caveats = list[Any](), list[Any](), _caveats(plan, plan.study)
    for name, varied in plan.study.varied.items():
        caveats += [f"In {name}: {text}" for text in _caveats(plan, varied) if text not in caveats]
    caveats += [*_scorer_caveats(plan), *plan.notes]
    caveats += [
        f"{name} is the model in {Path(path).name}." for name, path in plan.study.folders.items()
    ]
    for cell in plan.cells:
        (missing if finished_only and not plan.done(cell.recipe) else runs).append(
            _entry(plan, cell)
        )
    if missing:
        caveats.append(f"Unfinished: {len(missing)} of {len(plan.cells)} scored runs are missing.")
    named = {"name": plan.name, "title": plan.study.title or plan.name}
    kinds = {
        name: plan.data.stores[task.data].source.kind for name, task in plan.study.tasks.items()
    }
    described: dict[str, Any] = {
        "kinds": kinds,
        "comparable": _comparable(plan),
        "settings": _settings(plan),
    }
    described["sources"] = {store.name: store.label for store in plan.data.stores.values()}
    described["data"] = _data_used(plan)
    described["labels"] = {name: label for name, label in plan.study.labels.items() if label}
    described["analysis"] = plan.study.analysis.model_dump(mode="json", exclude_none=True)
    described["has_record"] = bool(plan.study.record)
    listing = _listing(plan, runs, plan.out / "partial" if finished_only else plan.out)
    return named | described | {"caveats": caveats, **listing, "missing": missing}


def _data_manifest(plan: Plan) -> dict[str, Any]:
    def place(recipe: Recipe) -> str:
        return os.path.relpath(plan.paths.folder(recipe).resolve(), plan.out.resolve())

    sets = {name: {"source": s.label, "store": place(s)} for name, s in plan.data.stores.items()}
    screens = [place(r) for r in plan.recipes.values() if isinstance(r, ScreenRecipe)]
    return {"datasets": sets, "screen": next(iter(screens), None)}


@dataclass(frozen=True)
class Manifest:
    path: Path
    content: dict[str, Any]
    table: Path | None = None  # that is gathered from the runs which it lists


def manifests(plan: Plan) -> Iterator[Manifest]:
    out, notebooks = plan.out, plan.notebooks(Path())
    yield Manifest(out / "study.json", study_manifest(plan), plan.table())
    yield Manifest(out / "data.json", _data_manifest(plan))
    if files := {name: own.file for name, own in plan.study.own.items()}:  # for the playground
        yield Manifest(out / ".strategies.json", {"files": files})
    for notebook in notebooks:
        given = {"shared": notebook.shared, "own": notebook.own, "file": notebook.source.name}
        yield Manifest(out / f"notebooks/.{notebook.name}.json", given)
    names = {"notebooks": [notebook.name for notebook in notebooks]}
    yield Manifest(out / ".report.json", names)
    for name, cells in plan.slices.items():
        kind, _, own = name.partition("/")
        runs = _listing(plan, [_entry(plan, cell) for cell in cells], plan.out / kind)
        yield Manifest(out / kind / f".{own}.json", runs, plan.table(name))
