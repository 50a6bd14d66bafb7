"""Which file a study's results came from, and who else uses a folder of runs or a cache.

Paths within the workspace are noted relative to it, so that it can be moved or copied.
"""

import hashlib
import os
from contextlib import chdir
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, silenced_warnings
from maskmill.core.files import read_json, write_json
from maskmill.core.workspace import nearest_workspace, shipped
from maskmill.planning.inventory import is_gathered
from maskmill.planning.plan import Plan
from maskmill.runs import seals

SOURCE_FOLDER = "source"  # in a study's results: the files of a study that was given as a dict
ORIGIN_FILE = ".origin.json"  # in a study's results
_USERS_FOLDER = ".users"


def _normal(path: Path) -> Path:
    """Return the absolute path without following links, which may lead out of the workspace."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def note_origin(plan: Plan) -> None:
    """Note in the study's folder what it is planned from. Paths start from the current folder."""
    paths = {
        "study": plan.file,
        "shipped": plan.shipped_dir,
        "data": plan.paths.data,
        "cache": plan.paths.cache,
    }
    origin = {"workspace": os.path.relpath(Path.cwd(), plan.out)}
    # If the results lie behind a link, other workspaces may reach them by the same way up.
    really = os.path.relpath(Path.cwd(), plan.out.resolve())
    if really != origin["workspace"]:
        origin["linked_from"] = really
    for key, path in paths.items():
        is_inside = _normal(path).is_relative_to(nearest_workspace() or Path.cwd())
        origin[key] = os.path.relpath(path) if is_inside else str(path)
    write_json(plan.out / ORIGIN_FILE, "manifest", origin)


def _read_origin(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the workspace and the noted paths, or None if the study's file is not to be found."""
    if not (folder / ORIGIN_FILE).is_file():
        return None
    origin = read_json(folder / ORIGIN_FILE, "manifest", "delete it, and run the study again")
    # Results that lie outside the workspace stay behind when it moves.
    workspaces = [_normal(folder / origin.pop("workspace")), Path.cwd()]
    if "linked_from" in origin:
        workspaces.insert(0, _normal(folder.resolve() / origin.pop("linked_from")))
    for workspace in workspaces:
        file = workspace / origin["study"]
        if file.is_file() and file.stem == _normal(folder).name:
            return workspace, origin
    return None


def study_file(folder: Path) -> Path | None:
    """Return the file of the study whose results are in `folder`, if it is still there."""
    found = _read_origin(folder)
    return found[0] / found[1]["study"] if found else None


def saved_study(name: str, results: Path) -> Path | None:
    """Return the file of a study that has been run, given its name or its folder of results."""
    for folder in map(_normal, (Path(name).expanduser(), results / name)):
        if (folder / "study.json").is_file():
            saved = folder / SOURCE_FOLDER / f"{folder.name}.yaml"
            return study_file(folder) or (saved if saved.is_file() else None)
    return None


def require_own_folder(plan: Plan) -> None:
    """Refuse a study whose folder holds the results of another file of the same name."""
    other = study_file(plan.out)
    if other and not other.samefile(plan.file):
        raise InputError(
            f"{plan.file}: {plan.out} holds the results of {other}, which has the same name. "
            "Rename one of the two files. They will still share the runs that they have in common."
        )


def todays_plan(folder: Path, cache: Path | None = None, file: Path | None = None) -> Plan | None:
    """Plan the study whose results are in `folder`, from its file as it is today.

    file: plan this other study instead, with the same workspace and folders.
    Return None if that file is not known, or is no longer there.
    """
    found = _read_origin(folder)
    if not found:
        return None
    workspace, origin = found
    config = {key: workspace / path for key, path in origin.items()}
    shipped_dir = config.pop("shipped")
    if not shipped_dir.is_dir():
        shipped_dir = shipped("config/studies").absolute()
    config["results"] = _normal(folder).parent
    if file:
        config["study"] = file.absolute()
    if cache:
        config["cache"] = cache.absolute()
    with silenced_warnings(), chdir(workspace):  # A study may name files from there.
        try:
            return Plan.from_config(config, shipped_dir)
        except InputError as error:
            raise InputError(
                f"{folder}: what this study asks for today is unknown, because it cannot be "
                f"planned. {error}"
            ) from None


def require_current(table: Path) -> None:
    """Refuse a gathered table that is damaged, or that its study would no longer give.

    A table that no workflow wrote passes, and so does a copy that is away from its study's file.
    """
    seals.check_sealed(table)
    table = _normal(table)
    if table.name in seals.COMPANIONS:
        table = table.with_name("scores.csv")
    for folder in table.parents[:2]:  # A slice's table is one level down.
        plan = todays_plan(folder)
        is_of_study = plan and (table == plan.table() or table.parent.name in seals.SLICE_KINDS)
        if plan and is_of_study and not is_gathered(plan, table):
            raise InputError(
                f"{table}: it is outdated, because {plan.file.name}, one of its runs or maskmill "
                "has changed since. Run the study again, which keeps its finished runs."
            )


def register_user(shared: Path, results: Path) -> None:
    """Note in a cache or a folder of runs that `results` uses it, so that `clean` spares it."""
    if shared.resolve().parent == results.resolve():
        return  # `users_of` finds this one by its place.
    place = os.path.relpath(results.resolve(), shared.resolve())
    name = hashlib.sha256(place.encode()).hexdigest()[:10]
    write_json(shared / _USERS_FOLDER / f"{name}.json", "manifest", {"results": place})


def users_of(shared: Path) -> set[Path]:
    """Return the folders of results that use `shared`. Refuse if one of them cannot be seen."""
    parent = shared.resolve().parent
    users = {parent} if (parent / "runs").is_dir() else set()
    for note in sorted((shared / _USERS_FOLDER).glob("*.json")):
        results = (shared / read_json(note, "manifest")["results"]).resolve()
        if not os.access(results, os.R_OK | os.X_OK):
            raise InputError(
                f"{results} uses {shared}, but cannot be read, so what it needs is unknown. If it "
                f"is gone for good, delete {note}. If it has moved, first run its studies again."
            )
        users.add(results)
    return users
