"""The layout of a study's folders. No path is part of a recipe, so any of them may move."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from maskmill.core.files import write_text
from maskmill.core.result import RESULT_FILE
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.runs import AnyParent, Baseline, FinetuneRecipe

ENTERED_FILE = "entered.json"
# This is a run's only declared output, as Snakemake deletes the outputs of a job that has failed.
RECEIPT_FILE = "receipt"
OWNER_FILE = ".slurm-job"  # has the id of the job that writes the run
DIVERGED_FILE = "diverged.txt"  # in an unfinished run whose loss was not finite
STOP_FILE = "stop"  # in a run that `maskmill stop` has taken out of its studies
NAME_FILE = "name.txt"  # has the run's name as people read it, with its variant
_SCRATCH_FILE = ".scratch"  # has the random suffix of the run's scratch folder


@dataclass(frozen=True)
class Paths:
    """The three root folders, and the places within them."""

    data: Path  # the sources' files; written to only by downloads
    results: Path
    cache: Path  # what can be rebuilt without training

    @classmethod
    def of(
        cls,
        data: str | Path = "data",
        results: str | Path = "results",
        cache: str | Path | None = None,
    ) -> "Paths":
        folders = (data, results, cache or Path(results) / "cache")
        return cls(*(Path(folder).expanduser() for folder in folders))

    @property
    def runs(self) -> Path:
        return self.results / "runs"

    @property
    def models(self) -> Path:
        return self.cache / "models"

    def set_aside(self) -> Path:
        """Return a new folder for files that are no longer used but must not be lost."""
        return self.results / "set-aside" / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"

    def ledger(self, store: str, fingerprint: str) -> Path:
        """Return where a copy of a store's ledger is kept: in the results, to outlast the cache."""
        return self.results / ".sources" / f"{store}-{fingerprint[:10]}.arrow"

    def folder(self, recipe: Recipe | AnyParent) -> Path:
        """Return the folder of a recipe's result: in the cache, or among the runs."""
        if isinstance(recipe, Recipe) and recipe.cache_folder:
            return self.cache / recipe.cache_folder / recipe.name
        return self.runs / recipe.name

    def scratch(self, run: Path, create: bool = False) -> Path | None:
        """Return the folder for an unfinished run's checkpoints, or None if it has none yet.

        Its name has a random suffix, so that a run that is redone, or a run of the same name in
        another results folder, never resumes from it.
        """
        token = run / _SCRATCH_FILE
        if create and not token.exists():
            write_text(token, uuid.uuid4().hex[:8])
        return self.cache / "runs" / f"{run.name}.{token.read_text()}" if token.exists() else None

    def finished(self, recipe: Recipe | AnyParent) -> bool:
        return isinstance(recipe, Baseline) or (self.folder(recipe) / RESULT_FILE).exists()

    def diverged(self, recipe: Recipe | AnyParent) -> bool:
        """Return whether the run, or its pretraining, ended with a loss that was not finite."""
        if self.finished(recipe):
            return False
        has_diverged = (self.folder(recipe) / DIVERGED_FILE).exists()
        return has_diverged or (isinstance(recipe, FinetuneRecipe) and self.diverged(recipe.parent))

    def stopped(self, recipe: Recipe) -> bool:
        """Return whether the user has stopped this unfinished run, or a run that it needs."""
        if recipe.cache_folder or self.finished(recipe):
            return False
        return (self.folder(recipe) / STOP_FILE).exists() or any(map(self.stopped, recipe.parts()))

    def redone(self, run: str) -> Path:
        """Return the file that `maskmill redo` leaves, so that no record stands in for the run."""
        return self.results / ".redone" / run

    def started(self, recipe: Recipe) -> bool:
        return self.has_begun(self.folder(recipe))

    def has_begun(self, run: Path) -> bool:
        """Return whether the run in this folder is finished or has a scratch folder."""
        return (run / RESULT_FILE).exists() or (run / _SCRATCH_FILE).exists()

    def receipt(self, recipe: Recipe) -> Path:
        return self.folder(recipe) / RECEIPT_FILE
