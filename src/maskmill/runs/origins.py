"""Notes of where a study came from, and of who uses a cache. `clean` and `archive` read them."""

import hashlib
import os
from pathlib import Path
from typing import Any

from maskmill.errors import InputError
from maskmill.files import read_json, write_json

SOURCE_FOLDER = "source"  # in a study's results: the files of a study that was given as a dict
_ORIGIN_FILE = "origin.json"
_USERS_FOLDER = ".users"


def write_origin(results: Path, name: str, origin: dict[str, Any]) -> None:
    """`origin` has the study's file, its folder of shipped studies, and its workflow config."""
    write_json(results / "logs" / name / _ORIGIN_FILE, "manifest", origin)


def read_origin(results: Path, name: str) -> dict[str, Any] | None:
    path = results / "logs" / name / _ORIGIN_FILE
    return read_json(path, "manifest") if path.is_file() else None


def saved_study(name: str, results: Path) -> Path | None:
    """Return the file of a study that has been run, given its name or its folder of results."""
    for folder in (Path(name).expanduser(), results / name):
        if (folder / "study.json").is_file():
            folder = folder.absolute()
            origin = read_origin(folder.parent, folder.name) or {"study": ""}
            files = (Path(origin["study"]), folder / SOURCE_FOLDER / f"{folder.name}.yaml")
            return next(filter(Path.is_file, files), None)
    return None


def register_cache_user(cache: Path, results: Path) -> None:
    """Several folders of results may share a cache, and each must know of the others."""
    if cache.resolve().parent == results.resolve():
        return  # `cache_users` finds this one, even after it has moved with its cache.
    place = str(results.resolve())
    name = hashlib.sha256(place.encode()).hexdigest()[:10]
    write_json(cache / _USERS_FOLDER / f"{name}.json", "manifest", {"results": place})


def cache_users(cache: Path) -> set[Path]:
    """Return the folders of results that use `cache`. Refuse if one of them cannot be seen."""
    parent = cache.resolve().parent
    users = {parent} if (parent / "runs").is_dir() else set()
    for note in sorted((cache / _USERS_FOLDER).glob("*.json")):
        results = Path(read_json(note, "manifest")["results"])
        if not os.access(results, os.R_OK | os.X_OK):
            raise InputError(
                f"{results} uses the cache {cache}, but cannot be read, so what it needs is "
                f"unknown. If it has moved or is gone for good, delete {note}."
            )
        users.add(results)
    return users
