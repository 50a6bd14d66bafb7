"""A study's files and plug-ins, rewritten to work in an archive and to give nothing away."""

import io
import json
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML

from maskmill.errors import InputError
from maskmill.files import write_text
from maskmill.planning.plan import Plan
from maskmill.study.loading import read_layers
from maskmill.study.pretrained import name_folders

RECORD_FOLDER = "record"


def _sections(values: Any, key: str) -> dict[str, dict[str, Any]]:
    """Return the entries of `values[key]` that are mappings, by name."""
    named = values.get(key) or {}
    return {name: section for name, section in named.items() if isinstance(section, dict)}


def _make_portable(values: dict[str, Any], beside: Path, plan: Plan) -> None:
    """Take the loggers, which may hold keys, and every path of this machine out of one file."""
    list(name_folders(values, beside, plan.paths.models, {}))
    (values.get("compute") or {}).pop("loggers", None)
    if values.get("record"):
        values["record"] = RECORD_FOLDER
    for name, section in _sections(values, "notebooks").items():
        if section.get("path"):
            section["path"] = f"notebooks/{name}.ipynb"
    for changes in (values, *_sections(values, "variants").values()):
        for name, section in _sections(changes, "datasets").items():
            for key in ("path", "images"):
                if section.get(key):  # Whoever has the data puts it there.
                    section[key] = f"data/{name}/{PurePath(section[key]).name}"


def write_study(plan: Plan, root: Path) -> None:
    """Write the study's file to `root`, and each file that it extends, without their comments."""
    layers = read_layers(plan.file, plan.shipped_dir)
    names = [f"{plan.name}.yaml", *(f"{plan.name}.base{n}.yaml" for n in range(1, len(layers)))]
    for number, layer in enumerate(layers):
        values = json.loads(json.dumps(layer.values, default=str))  # No alias is shared any more.
        _make_portable(values, layer.path.parent, plan)
        if number + 1 < len(layers):
            values = {"extends": names[number + 1], **values}
        text = io.StringIO()
        YAML().dump(values, text)
        write_text(root / names[number], text.getvalue())


def write_plugins(plan: Plan, root: Path) -> None:
    """Write the code of the study's plug-ins and their helpers to `root`, as its runs store it."""
    modules: dict[str, str] = {}
    for plugin in (plan.study.own | plan.study.plugins).values():
        stem = plugin.name.partition(":")[0].replace(".", "/")
        is_package = Path(plugin.file).name == "__init__.py"
        own = {f"{stem}/__init__.py" if is_package else f"{stem}.py": plugin.code}
        for place, code in (plugin.helpers | own).items():
            if modules.setdefault(place, code) != code:
                raise InputError(
                    f"{plugin.file}: two of the study's modules are named {place}, and an archive "
                    "keeps them in one folder. Rename one, or share a copy of the workspace."
                )
    for place, code in modules.items():
        write_text(root / place, f"{code}\n")
