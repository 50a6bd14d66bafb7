"""Where things are. No path is part of a recipe, so any of these folders may move."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from maskmill.files import write_text
from maskmill.planning.recipes import Imported, Recipe
from maskmill.runs.result import RESULT_FILE

ENTERED_FILE = "entered.json"
# Snakemake deletes the outputs of a job that it thinks failed, so it is told of this one only.
RECEIPT_FILE = "receipt"
OWNER_FILE = ".slurm-job"  # has the id of the job that writes the run
_SCRATCH_FILE = ".scratch"


@dataclass(frozen=True)
class Paths:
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
        """Return a new folder for what is no longer used, and must not be lost."""
        return self.results / "set-aside" / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"

    def ledger(self, store: str, fingerprint: str) -> Path:
        """A copy of a store's ledger stays with the runs, so that it outlasts the cache."""
        return self.results / ".sources" / f"{store}-{fingerprint[:10]}.arrow"

    def folder(self, recipe: Recipe | Imported) -> Path:
        if isinstance(recipe, Recipe) and recipe.cache_folder:
            return self.cache / recipe.cache_folder / recipe.name
        return self.runs / recipe.name

    def scratch(self, run: Path, create: bool = False) -> Path | None:
        """Where an unfinished run keeps its checkpoints. The folder has a random part, so that a
        run that is redone, or one of the same name in other results, never resumes from it."""
        token = run / _SCRATCH_FILE
        if create and not token.exists():
            write_text(token, uuid.uuid4().hex[:8])
        return self.cache / "runs" / f"{run.name}.{token.read_text()}" if token.exists() else None

    def finished(self, recipe: Recipe | Imported) -> bool:
        return (self.folder(recipe) / RESULT_FILE).exists()

    def started(self, recipe: Recipe) -> bool:
        return self.has_begun(self.folder(recipe))

    def has_begun(self, run: Path) -> bool:
        return (run / RESULT_FILE).exists() or (run / _SCRATCH_FILE).exists()

    def receipt(self, recipe: Recipe) -> Path:
        return self.folder(recipe) / RECEIPT_FILE
