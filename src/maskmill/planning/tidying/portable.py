"""A study's files and plug-ins, rewritten to work in an archive and to give nothing away."""

import io
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML

from maskmill.core.errors import InputError
from maskmill.core.files import write_text
from maskmill.core.workspace import nearest_workspace
from maskmill.planning.plan import Plan
from maskmill.study.loading import is_shipped_layer, read_layers
from maskmill.study.pretrained import Pretrained

RECORD_FOLDER = "record"


def _sections(values: Any, key: str) -> dict[str, dict[str, Any]]:
    """Return the entries of `values[key]` that are mappings, by name."""
    named = values.get(key) or {}
    return {name: section for name, section in named.items() if isinstance(section, dict)}


def _make_portable(values: dict[str, Any]) -> None:
    """Take the loggers, which may hold keys, and every path of this machine out of one file."""
    (values.get("compute") or {}).pop("loggers", None)
    for name, section in _sections(values, "notebooks").items():
        if section.get("path"):
            section["path"] = f"notebooks/{name}.ipynb"
    for changes in (values, *_sections(values, "variants").values()):
        for name, section in _sections(changes, "datasets").items():
            for key in ("path", "images"):
                if section.get(key):  # Whoever has the data puts it there.
                    section[key] = f"data/{name}/{PurePath(section[key]).name}"


def _place(path: Path) -> Path | None:
    """Return a path from the workspace, which is its place in an archive. None if it is outside."""
    relative = Path(os.path.relpath(path, nearest_workspace() or Path.cwd()))
    return None if relative.parts[:1] == ("..",) else relative


def write_study(plan: Plan, root: Path) -> Path:
    """Write the study's file, and each that it extends, without comments. Return its place."""
    layers = read_layers(plan.file, plan.shipped_dir)
    folders = [_place(layer.path.parent) or Path() for layer in layers]
    names = [f"{plan.name}.yaml", *(f"{plan.name}.base{n}.yaml" for n in range(1, len(layers)))]
    pretrained = Pretrained(plan.paths.models)  # It names each folder of a model by its content.
    for number, (layer, folder) in enumerate(zip(layers, folders, strict=True)):
        values = json.loads(json.dumps(layer.values, default=str))  # No alias is shared any more.
        list(pretrained.read(values, layer.path.parent, is_shipped_layer(layer, plan.shipped_dir)))
        _make_portable(values)
        if values.get("record"):
            values["record"] = os.path.relpath(RECORD_FOLDER, folder)
        if number + 1 < len(layers):
            extended = os.path.relpath(folders[number + 1] / names[number + 1], folder)
            values = {"extends": extended, **values}
        text = io.StringIO()
        YAML().dump(values, text)
        write_text(root / folder / names[number], text.getvalue())
    pretrained.save(root / "results/cache/models")
    return folders[0] / names[0]


def write_plugins(plan: Plan, root: Path) -> None:
    """Write the code of the study's plug-ins and of their helpers, as its runs store it."""
    searched = {_place(layer.path.parent) for layer in read_layers(plan.file, plan.shipped_dir)}
    modules: dict[Path, str] = {}
    for plugin in (plan.study.own | plan.study.plugins).values():
        # A module that is not beside one of the study's files is found in the workspace's root.
        folder = _place(plugin.root) if _place(plugin.root) in searched else None
        own = {str(Path(plugin.file).relative_to(plugin.root)): plugin.code}
        found = {(folder or Path()) / name: code for name, code in (plugin.modules | own).items()}
        for path in map(Path, plugin.paths.values()):
            if path.suffix == ".py" and (place := _place(path)):
                found[place] = path.read_text("utf-8")
        for place, code in found.items():
            if modules.setdefault(place, code) != code and not folder:
                raise InputError(
                    f"{plugin.file}: two of the study's modules are named {place}, and an archive "
                    "keeps them in one folder. Rename one, or share a copy of the workspace."
                )
    for place, code in modules.items():
        write_text(root / place, code)


def copy_included(included: Sequence[Path], root: Path) -> None:
    """Copy the files and folders that the user named, each to its place in the workspace."""
    for given in included:
        place = _place(given)
        if not given.exists():
            raise InputError(f"--include {given}: there is no such file. Check the path.")
        if place is None or place == Path():
            raise InputError(f"--include {given}: name a file or folder inside the workspace.")
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        if given.is_dir():
            skipped = shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(given, root / place, ignore=skipped, dirs_exist_ok=True)
        else:
            shutil.copyfile(given, root / place)


def search_path() -> list[str]:
    """Return the folders on PYTHONPATH that lie in the workspace, from there."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return [str(place) for folder in folders if (place := _place(Path(folder)))]
