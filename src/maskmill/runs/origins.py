"""Notes of where a study came from, and of who uses a cache. `clean` and `archive` read them."""

import hashlib
from pathlib import Path
from typing import Any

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
    place = str(results.resolve())
    name = hashlib.sha256(place.encode()).hexdigest()[:10]
    write_json(cache / _USERS_FOLDER / f"{name}.json", "manifest", {"results": place})


def cache_users(cache: Path) -> set[Path]:
    notes = (cache / _USERS_FOLDER).glob("*.json")
    return {Path(read_json(note, "manifest")["results"]) for note in notes}
