"""Listing and deleting the runs and caches that no study uses."""

import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.planning.tidying.usage import is_being_written, used_folders
from maskmill.runs.ledger import save_all_ledgers
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.specs import SPEC_FILE

_CACHE_KINDS = {
    "stores": "store",
    "features": "features",
    "edits": "edits",
    "pmi": "PMI table",
    "screens": "leak screen",
}
_DELETING_PREFIX = ".deleting-"


@dataclass(frozen=True)
class Unused:
    kind: str
    path: Path
    bytes: int


def _size(folder: Path) -> int:
    files = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return sum(file.lstat().st_size for file in files)


def _candidates(paths: Paths) -> Iterator[tuple[str, Path]]:
    """Yield the kind and folder of all that the workflow can make again.

    An imported model has no spec, so it is not among them. Nor is a folder that a person made.
    """
    for spec in sorted(paths.runs.glob(f"*/{SPEC_FILE}")):
        yield "run", spec.parent
    for name, kind in _CACHE_KINDS.items():
        for spec in sorted((paths.cache / name).glob(f"*/{SPEC_FILE}")):
            yield kind, spec.parent
    # The log of its download shows that the workflow put a model there.
    logs = paths.results / "logs/download"
    for relative in sorted({log.parent.relative_to(logs) for log in logs.rglob("*/*.log")}):
        model = paths.models / relative
        if model.is_dir() and not any(path.is_dir() for path in model.iterdir()):
            yield "model", model


def _unused_folders(paths: Paths) -> Iterator[tuple[str, Path]]:
    used = used_folders(paths)
    for kind, folder in _candidates(paths):
        if folder.name.startswith(_DELETING_PREFIX):
            continue
        # A link leads to someone else's files.
        if folder.is_symlink() or folder.resolve() in used or is_being_written(folder):
            continue
        yield kind, folder
        # Other checkpoints in the cache may be of runs in a results folder that we do not know.
        checkpoints = paths.scratch(folder) if kind == "run" else None
        if checkpoints and checkpoints.is_dir():
            yield "checkpoints", checkpoints
    for parent in (paths.results, paths.cache):
        for folder in sorted(parent.glob(f"*/{_DELETING_PREFIX}*")):
            yield "half deleted", folder


def find_unused(paths: Paths) -> list[Unused]:
    """Return what no study and no job uses. This changes nothing."""
    if not paths.results.is_dir():
        raise InputError(f"{paths.results}: there is no such folder. Name one with --results.")
    if paths.runs.is_symlink():
        raise InputError(
            f"{paths.runs}: this is a link to {paths.runs.readlink()}, whose runs other studies "
            "may use. Clean the results folder that holds it, or link the whole results folder."
        )
    return [Unused(kind, folder, _size(folder)) for kind, folder in _unused_folders(paths)]


def delete(paths: Paths, unused: list[Unused]) -> list[Unused]:
    """Delete those of `unused` that are still unused, and return them."""
    # Measuring the sizes can take minutes, in which a study may have started.
    still_unused = {folder for _, folder in _unused_folders(paths)}
    deleted = [each for each in unused if each.path in still_unused]
    save_all_ledgers(paths)
    renamed = []
    for each in deleted:
        # After this rename, an interrupt cannot leave half a run under the run's name.
        parent = paths.models if each.kind == "model" else each.path.parent
        renamed.append(each.path.rename(parent / f"{_DELETING_PREFIX}{uuid.uuid4().hex[:8]}"))
    for folder in renamed:
        shutil.rmtree(folder)
    return deleted
