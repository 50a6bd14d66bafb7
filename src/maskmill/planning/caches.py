"""Checking that a folder of the cache is complete.

A cluster's purge deletes single files, and a copy may stop halfway, so the completion marker
alone proves nothing.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskmill.files import is_invalid_json, lease
from maskmill.planning.recipe_base import Recipe

_ARROW_END = b"ARROW1"


def _is_complete(path: Path, size: int | None = None) -> bool:
    """Check a file by its expected `size`, or else by how a JSON or Arrow file must end."""
    try:
        if size is not None:
            return path.stat().st_size == size
        if path.suffix == ".json":
            return not is_invalid_json(path)
        with path.open("rb") as file:
            file.seek(-len(_ARROW_END), os.SEEK_END)
            return file.read() == _ARROW_END
    except OSError:
        return False


def damaged_files(recipe: Recipe, folder: Path) -> list[Path]:
    """Return the missing or truncated files of a folder that has its completion marker."""
    marker = folder / recipe.marker
    if not marker.exists():
        return []
    if not _is_complete(marker):
        return [marker]
    return [path for path, size in recipe.files(folder).items() if not _is_complete(path, size)]


def is_built(recipe: Recipe, folder: Path) -> bool:
    """Return whether the folder has its completion marker and all of its files."""
    return (folder / recipe.marker).exists() and not damaged_files(recipe, folder)


def remove_damage(recipe: Recipe, folder: Path) -> None:
    """Delete damaged files and the completion markers, so that the next job resumes the build."""
    if damaged := damaged_files(recipe, folder):
        parts = (path for path in folder.glob("parts/*.arrow") if not _is_complete(path))
        job_receipts = (*folder.glob("jobs/*-of-*"), folder / "jobs/indexed")
        for path in (folder / recipe.marker, *damaged, *parts, *job_receipts):
            path.unlink(missing_ok=True)


@contextmanager
def building(recipe: Recipe, folder: Path) -> Iterator[bool]:
    """Lock the folder, waiting for other studies' jobs, and yield whether it needs building."""
    with lease(folder, wait=True):
        remove_damage(recipe, folder)
        yield not is_built(recipe, folder)
