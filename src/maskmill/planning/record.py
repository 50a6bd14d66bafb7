"""A record: finished runs without their weights, small enough to commit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.files import read_json, read_text
from maskmill.planning.datasets import DataSets
from maskmill.planning.paths import RESULT_FILE
from maskmill.planning.planner import Cell
from maskmill.planning.recipes import Pretraining

_NOTE_FILE = "note.txt"


def runs_by_parent(cells: list[Cell]) -> dict[str, set[str]]:
    """By pretraining run, the names of the scored runs that start from it."""
    found: dict[str, set[str]] = {}
    for cell in cells:
        if isinstance(cell.recipe.parent, Pretraining):
            found.setdefault(cell.recipe.parent.name, set()).add(cell.recipe.name)
    return found


def _other_files(result: dict[str, Any], data: DataSets) -> Iterator[Path]:
    """The files here, or still to be downloaded, whose size is not the one that this run read."""
    for dataset in data.sets.values():
        seen = result["inputs"]["data"].get(dataset.store.name, {}).get("files") or {}
        for role, located in dataset.files.items():
            path = located.path
            size = path.stat().st_size if path.is_file() else located.file.size
            if role in seen and size and not path.is_dir() and size != seen[role][1]:
                yield path


class Record:
    """names: the runs that a study takes from `folder`, and does not train.

    A pretraining run is taken with all of its finetunes or not at all, since a missing finetune
    needs its weights. A record that has only some of the runs is not mixed with runs on other
    files: `clash` then names one of those, and none of its runs is taken.
    """

    def __init__(self, folder: str | None, cells: list[Cell], data: DataSets) -> None:
        self.runs = Path(folder) / "runs" if folder else None
        self._whole, self.clash = set[str](), None
        wanted, taken = runs_by_parent(cells), []
        shortlisting = {c.recipe.rerank.by.parent.name for c in cells if c.recipe.rerank}
        for parent, children in wanted.items():
            first, *others = map(self._result, (parent, *children))
            sha256 = first.get("weights_sha256")
            whole = sha256 and all(r and r["inputs"]["parent_sha256"] == sha256 for r in others)
            if whole and parent not in shortlisting:
                self._whole |= {parent, *children}
                taken += [first, *others]
        if any(cell.recipe.name not in self._whole for cell in cells):
            self.clash = next((path for r in taken for path in _other_files(r, data)), None)

    @property
    def names(self) -> set[str]:
        return set() if self.clash else self._whole

    def stand_alone(self) -> None:
        """Take its runs whatever files they read, as no run of this machine's will join them."""
        self.clash = None

    def note(self) -> str:
        """What every reader of its scores is to be told, if any of them is taken."""
        path = self.runs.with_name(_NOTE_FILE) if self.runs and self.names else None
        return " ".join(read_text(path).split()) if path and path.exists() else ""

    def _result(self, name: str) -> dict[str, Any]:
        path = self.runs / name / RESULT_FILE if self.runs else None
        return read_json(path, "result") if path and path.exists() else {}
