"""Which runs and caches are in use: by a study, or by a job that is running or queued."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from maskmill.core import slurm
from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.files import LEASE_FILE, locked, read_json
from maskmill.core.workspace import template
from maskmill.planning.origins import ORIGIN_FILE, SOURCE_FOLDER, study_file, todays_plan, users_of
from maskmill.planning.plan import Plan
from maskmill.runs.ledger import ledger_file, read_ledger
from maskmill.study.loading import read_layers
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import StoreRecipe
from maskmill.study.recipes.paths import OWNER_FILE, Paths
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import SPEC_FILE, read_spec

# On a file system without locks, a folder is taken to be idle after this long without a write.
_QUIET_SECONDS = 3600
_FIX = "run that study again, or delete its folder"


def study_folders(results: Path) -> list[Path]:
    """Return the folder of each study that has been started in `results`."""
    found = {
        path.parent for name in ("study.json", ORIGIN_FILE) for path in results.glob(f"*/{name}")
    }
    return sorted(folder for folder in found if folder.name != "reference")


def _require_in_sight(results: Path) -> None:
    """Refuse a link that leads nowhere, as a study's does when its disk is not mounted."""
    for path in sorted(results.iterdir()):
        if path.is_symlink() and not os.access(path, os.R_OK):
            raise InputError(
                f"{path}: this link leads to {path.readlink()}, which cannot be read, so what is "
                "in use is unknown. Mount that disk, or remove the link."
            )


def is_being_written(folder: Path) -> bool:
    """Return whether a process, or a Slurm job on another node, holds this folder."""
    owner = folder / OWNER_FILE
    if owner.is_file() and slurm.may_be_running(owner.read_text()):
        return True
    if not (folder / LEASE_FILE).exists():
        return False
    with suppress(Timeout), locked(folder / LEASE_FILE, 0) as has_locks:
        if has_locks:
            return False
        changed = [path.stat().st_mtime for path in folder.glob("[!.]*")]
        return time.time() - max(changed, default=0) < _QUIET_SECONDS
    return True


def _busy_runs(paths: Paths) -> Iterator[Path]:
    """Yield the runs that a job is writing, or for which a Slurm job waits in the queue."""
    jobs = slurm.jobs_for(paths.results)
    if jobs is None and slurm.has_been_used(paths.results) and shutil.which("squeue"):
        raise MaskmillError("squeue does not answer, so queued runs are unknown. Try again later.")
    waiting = [job.id for job in jobs or () if job.state == "PENDING" and job.is_driver]
    if waiting:
        raise MaskmillError(
            f"Slurm job {waiting[0]} is queued to run a study in {paths.results}, and may need any "
            "run there. Try again when that study has ended."
        )
    comments = " ".join(job.comment for job in jobs or () if job.alive)
    for spec in paths.runs.glob(f"*/{SPEC_FILE}"):
        run = spec.parent
        if run.name in comments or is_being_written(run):
            yield run
        elif comments:  # The job of a group of finetunes is named after their pretraining run.
            recipe: Recipe = read_spec(run, Pretraining, FinetuneRecipe)
            if isinstance(recipe, FinetuneRecipe) and recipe.parent.name in comments:
                yield run


class _Usage:
    """Collects the folders that the studies and jobs of one results folder use."""

    def __init__(self, paths: Paths, started: set[Path]) -> None:
        self._started = started  # the files of the studies in all the results folders
        self._paths = paths
        self._seen: set[str] = set()
        self.folders: set[Path] = set()

    def add_recipe(self, recipe: Recipe) -> None:
        folder = self._paths.folder(recipe)
        if str(folder) in self._seen:
            return
        self._seen.add(str(folder))
        self.folders.add(folder)
        self.folders |= {(self._paths.models / file).parent for file in recipe.model_files()}
        for part in recipe.parts():
            self.add_recipe(part)

    def add_folder(self, folder: Path, *kinds: type[Recipe]) -> None:
        """Add a folder, and all that its spec says it reads."""
        self.folders.add(folder)
        if str(folder) not in self._seen and (folder / SPEC_FILE).exists():
            self.add_recipe(read_spec(folder, *kinds))

    def _add_neighbours(self, folder: Path, plan: Plan) -> None:
        """Add what the studies beside this one's file ask for, if they have never been started.

        A copy of a study file, kept before an edit, is such a study. A file that this one extends
        is not, nor is a study that the user has released by deleting its folder.
        """
        file = study_file(folder)
        if not file or file.parent.name == SOURCE_FOLDER:
            return
        extended = {layer.path.resolve() for layer in read_layers(file, plan.shipped_dir)}
        for other in sorted(file.parent.glob("*.y*ml")):
            is_ours = (template() / "config/studies" / other.name).exists()
            was_started = ledger_file(self._paths, other.stem).exists()
            if not (is_ours or was_started or other.resolve() in extended | self._started):
                with suppress(InputError):  # It may be no study at all.
                    theirs = todays_plan(folder, self._paths.cache, other)
                    for recipe in theirs.recipes.values() if theirs else ():
                        self.add_recipe(recipe)

    def add_study(self, folder: Path) -> None:
        """Add what the study used when it last ran, and what its file asks for today."""
        manifest = read_json(folder / "study.json", "manifest", _FIX)
        for entry in (*manifest.get("runs", ()), *manifest.get("missing", ())):
            for name in (entry["run"], entry["pretrain_run"]):
                self.add_folder(self._paths.runs / name, Pretraining, FinetuneRecipe)
        for store in manifest.get("sources", ()):
            self.add_folder(self._paths.cache / "stores" / store, StoreRecipe)
        plan = todays_plan(folder, self._paths.cache)
        if plan:
            self.folders |= set(map(Path, plan.study.folders.values()))
            # A later look, or one that the budget cut short, may still need a run.
            later = (cell.recipe for cell in plan.rounds.grid.cells)
            for recipe in (*plan.recipes.values(), *later):
                self.add_recipe(recipe)
            self._add_neighbours(folder, plan)
        elif (folder / ORIGIN_FILE).exists():
            # Its file may only have moved, and may ask for any run that the study has had.
            for name in read_ledger(self._paths, folder.name):
                self.add_folder(self._paths.runs / name, Pretraining, FinetuneRecipe)
        elif not (folder / ".analyzed").exists():  # `maskmill analyze` makes one with no study.
            raise InputError(
                f"{folder}: this study's file is not known, so neither is what it uses. Run "
                f"`maskmill migrate` if an earlier release made it, or {_FIX}."
            )


def used_folders(paths: Paths) -> set[Path]:
    """Return the resolved folders of all runs, caches and models that must be kept.

    That includes what other results folders use of the same cache or the same runs.
    """
    folders = set()
    sharing = {paths.results.resolve(), *users_of(paths.cache), *users_of(paths.runs)}
    files = (study_file(study) for results in sharing for study in study_folders(results))
    started = {file.resolve() for file in files if file}
    for results in sharing:
        _require_in_sight(results)
        theirs = Paths(paths.data, results, paths.cache)
        usage = _Usage(theirs, started)
        for study in study_folders(results):
            usage.add_study(study)
        for run in _busy_runs(theirs):
            usage.add_folder(run, Pretraining, FinetuneRecipe)
        folders |= {folder.resolve() for folder in usage.folders}
    return folders
