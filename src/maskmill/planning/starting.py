"""What is written when a study starts, under its lock: repairs, removals, manifests and specs."""

import shutil
from contextlib import suppress
from pathlib import Path

from maskmill.core.errors import warn
from maskmill.core.files import Busy, lease, write_json, write_text
from maskmill.data.fetch import hub
from maskmill.planning import origins
from maskmill.planning.hindsight import claims_as_asked
from maskmill.planning.inventory import Outdated, receipts
from maskmill.planning.manifests import manifests
from maskmill.planning.plan import Plan, Run
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import StoreRecipe, remove_damage
from maskmill.study.recipes.datasets import SOURCE_PATHS_FILE
from maskmill.study.recipes.paths import NAME_FILE
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import write_spec


def repair(plan: Plan) -> None:
    """Bring the files that decide what reruns in line with the run folders and the cache."""
    plan.data.remember()
    for marker in plan.incomplete:
        with suppress(Busy), lease(marker.parent):  # Another study may be repairing it.
            remove_damage(plan.recipes[marker.parent], marker.parent)
    plan.incomplete.clear()
    for receipt, done in receipts(plan).items():
        if not done:  # A receipt must not outlive its run.
            receipt.unlink(missing_ok=True)


def remove_outdated(plan: Plan, outdated: Outdated) -> None:
    """Clear away the outdated files, so that none stays beside the new ones.

    Files that are as the workflow wrote them are deleted. Files that a person may have made or
    edited are moved to the set-aside folder.
    """
    for path in outdated.remade:
        path.unlink(missing_ok=True)
    aside = plan.paths.set_aside() / plan.name
    moved = sorted(path for path in outdated.foreign if path.exists())
    if moved:
        for path in moved:
            destination = aside / path.relative_to(plan.out)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, destination)
        more = f" and {len(moved) - 1} more files" if len(moved) > 1 else ""
        warn(
            f"Moved {moved[0]}{more} to {aside}: outdated, and not known to be as the workflow "
            "wrote them."
        )


def write_manifests(plan: Plan) -> None:
    """Write the study's origin, new claims and manifests. An unchanged file keeps its date."""
    origins.note_origin(plan)
    decisions = plan.rounds.decisions
    if new := [claim for claim in claims_as_asked(plan).values() if claim not in decisions.asked]:
        decisions.asked += new
        decisions.write(plan.rounds_file)
    for manifest in manifests(plan):
        write_json(manifest.path, "manifest", manifest.content)


def register_use(plan: Plan) -> None:
    """Tell the owners of the cache, and of any runs behind a link, that this study uses them."""
    folders = {plan.paths.folder(run).resolve().parent for run in plan.runs}
    for folder in (plan.paths.cache, *folders):
        with suppress(PermissionError):  # A colleague's runs may be read-only.
            origins.register_user(folder, plan.paths.results)


def write_inputs(plan: Plan, recipe: Recipe, folder: Path | None = None) -> None:
    """Write what the job for `recipe` needs to know: its spec, and where the user's files are."""
    folder = folder or plan.paths.folder(recipe)
    write_spec(folder, recipe)
    if isinstance(recipe, StoreRecipe):
        plan.data.of(recipe).write_source_paths(folder)
    if isinstance(recipe, Run):
        variant = plan.variant_of(recipe).replace("/", "_")
        write_text(folder / NAME_FILE, "+".join(filter(None, (recipe.label, variant))))
    arm = recipe.parent if isinstance(recipe, FinetuneRecipe) else recipe
    if isinstance(arm, Pretraining) and (arm.code or arm.plugins):
        files = {name: plan.study.plugins[name].file for name in arm.plugins or ()}
        if arm.code:
            files["module"] = plan.study.own[str(arm.strategy)].file
        write_json(folder / SOURCE_PATHS_FILE, "manifest", {"paths": files})


def write_specs(plan: Plan) -> None:
    """Write the inputs of every run and cache still to be made, and the origins of local models."""
    for name, folder in plan.study.folders.items():
        hub.write_origin(name, Path(folder), plan.paths.models)
    unbuilt = [
        recipe for recipe in plan.recipes.values() if recipe.cache_folder and not plan.done(recipe)
    ]
    for recipe in plan.to_do() + unbuilt:
        write_inputs(plan, recipe)
