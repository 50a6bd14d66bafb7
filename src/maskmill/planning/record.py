"""A record: finished runs without their weights, small enough to commit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.core.files import read_json, read_text
from maskmill.runs.seals import content_of
from maskmill.study.recipes.datasets import DataSets
from maskmill.study.recipes.paths import ENTERED_FILE, RESULT_FILE, Paths
from maskmill.study.recipes.planner import Cell
from maskmill.study.recipes.runs import Baseline, Pretraining

NOTE_FILE = "note.txt"


def runs_by_parent(cells: list[Cell]) -> dict[str, set[str]]:
    """Return, for each pretraining run, the names of the scored runs that start from it.

    A baseline has no run before its scored one, so that stands for both.
    """
    found: dict[str, set[str]] = {}
    for cell in cells:
        if isinstance(cell.recipe.parent, Pretraining):
            found.setdefault(cell.recipe.parent.name, set()).add(cell.recipe.name)
        elif isinstance(cell.recipe.parent, Baseline):
            found[cell.recipe.name] = {cell.recipe.name}
    return found


def _differing_files(result: dict[str, Any], data: DataSets) -> Iterator[Path]:
    """Yield the source files, present or still to download, of another size than a run read."""
    for dataset in data.sets.values():
        seen = result["inputs"]["data"].get(dataset.store.name, {}).get("files") or {}
        for role, located in dataset.files.items():
            path = located.path
            size = path.stat().st_size if path.is_file() else located.file.size
            if role in seen and size and not path.is_dir() and size != seen[role][1]:
                yield path


class Record:
    """The runs that a study takes from the record in `folder`, and so does not train.

    A pretraining run is taken with all of its finetunes or not at all, since a missing finetune
    needs its weights. If the record lacks some runs, and its runs read other source files than
    new runs would, none is taken. `clash` is then one of those files.

    What the user did to a run here, with `maskmill redo` or `enter`, comes before the record.
    """

    def __init__(self, folder: str | None, cells: list[Cell], data: DataSets, paths: Paths) -> None:
        self.runs = Path(folder) / "runs" if folder else None
        self.clash: Path | None = None
        self._complete: set[str] = set()
        taken = []
        shortlisters = {cell.recipe.rerank.by.parent.name for cell in cells if cell.recipe.rerank}
        for parent, children in runs_by_parent(cells).items():
            pretraining = self._result(parent)
            finetunes = [self._result(child) for child in children]
            sha256 = pretraining.get("weights_sha256")
            is_complete = sha256 and all(
                result and result["inputs"]["parent_sha256"] == sha256 for result in finetunes
            )
            is_changed = any(self._is_changed_here(name, paths) for name in (parent, *children))
            if is_complete and not is_changed and parent not in shortlisters:
                self._complete |= {parent, *children}
                taken += [pretraining, *finetunes]
        if any(cell.recipe.name not in self._complete for cell in cells):
            differing = (path for result in taken for path in _differing_files(result, data))
            self.clash = next(differing, None)

    @property
    def names(self) -> set[str]:
        """The names of the runs that are taken."""
        return set() if self.clash else self._complete

    def stand_alone(self) -> None:
        """Take the runs whatever files they read, because no new run will join them."""
        self.clash = None

    def note(self) -> str:
        """Return the record's caveat for readers of its scores, or "" if no run is taken."""
        path = self.runs.with_name(NOTE_FILE) if self.runs and self.names else None
        return " ".join(read_text(path).split()) if path and path.exists() else ""

    def _is_changed_here(self, name: str, paths: Paths) -> bool:
        if not self.runs:
            return False
        entered = content_of(paths.runs / name / ENTERED_FILE)
        has_new_score = entered not in (None, content_of(self.runs / name / ENTERED_FILE))
        return has_new_score or paths.redone(name).exists()

    def _result(self, name: str) -> dict[str, Any]:
        path = self.runs / name / RESULT_FILE if self.runs else None
        return read_json(path, "result") if path and path.exists() else {}
