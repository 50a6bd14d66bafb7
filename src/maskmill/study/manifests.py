"""What the analysis is told of a study: its runs, its data and its caveats."""

import os
from typing import Any

from maskmill.files import write_json
from maskmill.study.grid import Cell
from maskmill.study.plan import Plan
from maskmill.study.recipes import PretrainRecipe, Recipe, ScreenRecipe


def _entry(cell: Cell) -> dict[str, Any]:
    recipe, parent = cell.recipe, cell.recipe.parent
    ours = parent if isinstance(parent, PretrainRecipe) else None
    return {
        "strategy": ours.arm if ours else parent.name,
        "rate": ours.rate if ours else None,
        "pretrain_seed": ours.seed if ours else None,
        "finetune_seed": recipe.seed,
        "task": cell.task,
        "run": recipe.name,
        "pretrain_run": parent.name,
        "control": recipe.shuffled,
    }


def _caveats(plan: Plan) -> list[str]:
    """What a reader of this study's numbers must be told. Worked out, so never out of date."""
    study, caveats = plan.study, [plan.study.note] if plan.study.note else []
    if any(cell.recipe.store.source.generated for cell in plan.cells):
        caveats.append(
            "Generated scenes: these scores test the pipeline and say nothing about the papers."
        )
    if backbone := study.images.backbone:
        caveats.append(
            f"Frozen backbone: the {backbone.grid} x {backbone.grid} feature grid of "
            f"{backbone.name} stands in for image patches, unlike in the paper's ViLT."
        )
    for name, task in study.tasks.items():
        if task.captions_per_image:
            caveats.append(
                f"The task {name} scores only {task.captions_per_image} of each image's captions."
            )
    return caveats


def study_manifest(plan: Plan, finished_only: bool = False) -> dict[str, Any]:
    runs, missing, caveats = list[Any](), list[Any](), _caveats(plan)
    for cell in plan.cells:
        (missing if finished_only and not plan.done(cell.recipe) else runs).append(_entry(cell))
    if missing:
        caveats.append(f"Unfinished: {len(missing)} of {len(plan.cells)} scored runs are missing.")
    named = {"name": plan.name, "title": plan.study.title or plan.name}
    return named | {"caveats": caveats, "runs": runs, "missing": missing}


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
    for name, cells in plan.slices.items():
        kind, _, own = name.partition("/")
        write_json(plan.out / kind / f".{own}.json", "manifest", {"runs": [*map(_entry, cells)]})
