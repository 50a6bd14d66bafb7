"""What the analysis is told of a study: its runs, its data and its caveats."""

import os
from pathlib import Path
from typing import Any

from maskmill.files import write_json
from maskmill.settings import ImageSettings
from maskmill.study.grid import Cell, demand_of
from maskmill.study.plan import Plan
from maskmill.study.recipes import Pretraining, Recipe, ScreenRecipe, VilemRecipe
from maskmill.study.schema import Study

_CORPORA = {"visual_genome", "coco", "sbu", "cc3m"}


def _entry(plan: Plan, cell: Cell) -> dict[str, Any]:
    recipe, parent = cell.recipe, cell.recipe.parent
    ours = parent if isinstance(parent, Pretraining) else None
    return {
        "strategy": cell.strategy,
        "rate": ours.rate if ours else None,
        "pretrain_seed": ours.seed if ours else None,
        "finetune_seed": recipe.seed,
        "task": cell.task,
        "run": recipe.name,
        "pretrain_run": parent.name,
        "control": recipe.shuffled,
        "recorded": recipe.name in plan.record.names,
    }


def _caveats(plan: Plan, study: Study) -> list[str]:
    """What a reader of this study's numbers must be told. Worked out, so never out of date."""
    caveats = [note for note in (study.note, plan.record.note()) if note]
    if any(cell.recipe.store.source.generated for cell in plan.cells):
        caveats.append(
            "Generated scenes: these scores test the pipeline and say nothing about the papers."
        )
    dual = [isinstance(cell.recipe.parent, VilemRecipe) for cell in plan.cells]
    if any(dual) and study.vilem and study.vilem.image.frozen:
        caveats.append(f"Frozen image encoder: ViLEM does not train its {study.vilem.image.init}.")
    if (backbone := study.images.backbone) and not all(dual):
        caveats.append(
            f"Frozen backbone: the {backbone.grid} x {backbone.grid} feature grid of "
            f"{backbone.name} stands in for image patches, unlike in the paper's ViLT."
        )
    for name, task in study.tasks.items():
        if task.captions_per_image:
            caveats.append(
                f"The task {name} scores only {task.captions_per_image} of each image's captions."
            )
        if task.rerank:
            caveats.append(
                f"On the task {name}, ViLT only reorders a dual encoder's best {task.rerank.k}."
            )
    return caveats


def _comparable(plan: Plan) -> list[str]:
    """The tasks that are the paper's, on a model of the paper's size and its four corpora."""
    study, sources = plan.study, {name: store.label for name, store in plan.data.stores.items()}
    model, corpora = study.model, {sources[name] for name in study.pretrain.data}
    if (model.width, model.layers, study.images, corpora) != (768, 12, ImageSettings(), _CORPORA):
        return []
    tasks = {name: task for name, task in study.tasks.items() if not task.rerank}
    return [n for n, task in tasks.items() if sources[task.data] == {"vqa": "vqa2"}.get(n, n)]


def _settings(plan: Plan) -> dict[str, Any]:
    """As the study asks for them, under the names of the paper's Tables 1 and 3."""

    def batches(section: Any) -> dict[str, Any]:
        demand = demand_of(study, "", section)
        share = demand.batch_size // demand.devices
        per_gpu = min(share, demand.micro_batch or share)
        return {"effective_batch_size": demand.batch_size, "per_gpu_batch_size": per_gpu}

    study = plan.study
    model, images, pretrain = study.model, study.images, study.pretrain
    backbone, devices = images.backbone, demand_of(study, "", pretrain).devices
    pretraining = batches(pretrain) | {
        "num_gpus_per_node": f"{devices} in all",
        "num_nodes": "as the site has them",
        "image_transform": f"frozen {backbone.name}" if backbone else "pixelbert",
        "image_size": backbone.size if backbone else images.size,
        "patch_size": None if backbone else images.patch,
        "max_text_len": study.text.max_tokens,
        "tokenizer": study.text.tokenizer,
        "vit_architecture": model.init or "random weights",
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
    return {"pretraining": pretraining, "tasks": {n: batches(t) for n, t in study.tasks.items()}}


def study_manifest(plan: Plan, finished_only: bool = False) -> dict[str, Any]:
    runs, missing, caveats = list[Any](), list[Any](), _caveats(plan, plan.study)
    for name, varied in plan.study.varied.items():
        caveats += [f"In {name}: {text}" for text in _caveats(plan, varied) if text not in caveats]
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
    return named | described | {"caveats": caveats, "runs": runs, "missing": missing}


def _data_manifest(plan: Plan) -> dict[str, Any]:
    def place(recipe: Recipe) -> str:
        return os.path.relpath(plan.places.folder(recipe).resolve(), plan.out.resolve())

    sets = {name: {"source": s.label, "store": place(s)} for name, s in plan.data.stores.items()}
    screens = [place(r) for r in plan.recipes.values() if isinstance(r, ScreenRecipe)]
    return {"datasets": sets, "screen": next(iter(screens), None)}


def write_manifests(plan: Plan) -> None:
    """Each is rewritten only if it changes, since their dates decide what reruns."""
    write_json(plan.out / "study.json", "manifest", study_manifest(plan))
    write_json(plan.out / "data.json", "manifest", _data_manifest(plan))
    if files := {name: own.file for name, own in plan.study.own.items()}:  # for the playground
        write_json(plan.out / ".strategies.json", "manifest", {"files": files})
    notebooks = plan.notebooks(Path())
    for notebook in notebooks:
        given = {"shared": notebook.shared, "own": notebook.own, "file": notebook.source.name}
        write_json(plan.out / "notebooks" / f".{notebook.name}.json", "manifest", given)
    write_json(plan.out / ".report.json", "manifest", {"notebooks": [n.name for n in notebooks]})
    for name, cells in plan.slices.items():
        kind, _, own = name.partition("/")
        runs = [_entry(plan, cell) for cell in cells]
        write_json(plan.out / kind / f".{own}.json", "manifest", {"runs": runs})
