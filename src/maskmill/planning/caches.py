"""Is a folder of the cache whole? A purge takes single files, and a copy may stop halfway."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskmill.files import is_cut_json, lease
from maskmill.planning.recipes import Recipe

_ARROW_END = b"ARROW1"


def _is_whole(path: Path, size: int | None = None) -> bool:
    try:
        if size is not None:
            return path.stat().st_size == size
        if path.suffix == ".json":
            return not is_cut_json(path)
        with path.open("rb") as file:
            file.seek(-len(_ARROW_END), os.SEEK_END)
            return file.read() == _ARROW_END
    except OSError:
        return False


def damaged_files(recipe: Recipe, folder: Path) -> list[Path]:
    """Return the files that are missing or cut off, in a folder that has its marker."""
    if not (marker := folder / recipe.marker).exists():
        return []
    if not _is_whole(marker):
        return [marker]
    return [path for path, size in recipe.files(folder).items() if not _is_whole(path, size)]


def is_built(recipe: Recipe, folder: Path) -> bool:
    return (folder / recipe.marker).exists() and not damaged_files(recipe, folder)


def remove_damage(recipe: Recipe, folder: Path) -> None:
    """Leave the folder as a job that had been stopped would have."""
    if damaged := damaged_files(recipe, folder):
        parts = (path for path in folder.glob("parts/*.arrow") if not _is_whole(path))
        shares = (*folder.glob("jobs/*-of-*"), folder / "jobs/indexed")
        for path in (folder / recipe.marker, *damaged, *parts, *shares):
            path.unlink(missing_ok=True)


@contextmanager
def building(recipe: Recipe, folder: Path) -> Iterator[bool]:
    """Wait for any other study's job in this folder, and yield whether it is still to be built."""
    with lease(folder, wait=True):
        remove_damage(recipe, folder)
        yield not is_built(recipe, folder)
