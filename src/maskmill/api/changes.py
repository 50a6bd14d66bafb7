"""A dict of study keys, as the YAML file and the modules that the workflow reads."""

import ast
import io
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from maskmill.api.cells import MODULE_PREFIX, is_importable, module_code, redefined
from maskmill.core import limits
from maskmill.core.errors import InputError
from maskmill.core.plugins import user_modules

# By module: what `plugin_name` was last given, and whether that was the newest of its name.
_named: dict[str, tuple[Any, bool]] = {}
# By module: the code that its name stood for when a study was last made with it.
_last_studied: dict[str, str | None] = {}
_CELL_MODULE = re.compile(rf"({MODULE_PREFIX}\w+):")


def plugin_name(definition: Any) -> str:
    """Return the `module:name` that stands for a function or class in a study and in its scores.

    Use it to build on the name, as in `plugin_name(colours) + "_matched"`, or to pick its rows.
    """
    if is_importable(definition):
        return f"{definition.__module__}:{definition.__name__}"
    module_code(definition)  # A fault is reported in the cell that names it.
    module = MODULE_PREFIX + definition.__name__
    _named[module] = definition, redefined(definition) is definition
    return f"{module}:{definition.__name__}"


def _without_comments(code: str) -> str:
    return ast.unparse(ast.parse(code))


def _code_now(definition: Any) -> str | None:
    """Return the code that the definition's name stands for now, or None if it cannot be saved."""
    try:
        return _without_comments(module_code(redefined(definition)))
    except InputError:
        return None


@dataclass
class Changes:
    """Study keys with plain values, and the code of the functions and classes among them."""

    values: dict[str, Any] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)  # code, by its path without .py
    folders: list[str] = field(default_factory=list)  # where modules of the user's were imported
    definitions: dict[str, Any] = field(default_factory=dict)  # those from cells, by module

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Changes":
        """`given` may have dotted keys, such as "grid.rates"."""
        changes = cls()
        for key, value in given.items():
            *sections, last = str(key).split(".")
            section = changes.values
            for name in sections:
                section = section.setdefault(name, {})
                if not isinstance(section, dict):
                    raise InputError(f"{key}: {name} is given a value too. Remove one of the two.")
            plain = changes._plain(value, str(key), 0)
            if isinstance(plain, dict) and isinstance(section.get(last), dict):
                plain = section[last] | plain
            section[last] = plain
        return changes

    def _plain(self, value: Any, place: str, depth: int) -> Any:
        if depth > limits.NESTING:
            raise InputError(f"{place[:60]}: nested over {limits.NESTING} levels deep. Flatten it.")
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {
                self._plain(key, place, depth): self._plain(item, f"{place}.{key}", depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple | range):
            return [self._plain(item, place, depth + 1) for item in value]
        if isinstance(value, os.PathLike):
            return str(Path(value).expanduser().absolute())
        if callable(value):
            self._note_folder(value)
            value = plugin_name(value)
        if isinstance(value, str):
            for module in _CELL_MODULE.findall(value):
                if module in _named:
                    definition, was_newest = _named[module]
                    if was_newest:  # The name was taken in an earlier cell, and follows edits.
                        definition = redefined(definition)
                    code = module_code(definition)
                    self._keep(module, code)
                    self.definitions[module] = definition
                    _last_studied[module] = _code_now(definition)
                    # Saved beside it, the user's modules that it imports are hashed with it.
                    for path, helper in user_modules(code).items():
                        self._keep(path.removesuffix(".py"), helper)
            return str(value)
        if value is None or isinstance(value, bool | int | float):
            return value
        raise InputError(
            f"{place}: a study cannot hold a {type(value).__name__}. Give text, a number, a path, "
            "a list, a dict, or a function or class of your own."
        )

    def require_current(self) -> None:
        """Refuse to go on if a definition has been edited, and no study has the edited one.

        A user who has made a study of each version means to have both.
        """
        for module, definition in self.definitions.items():
            saved = _without_comments(self.modules[module])
            if _code_now(definition) not in (saved, _last_studied[module]):
                raise InputError(
                    f"{definition.__name__}, or something that it uses, has changed since this "
                    "study was made. Run the cell that makes the study again."
                )

    def _keep(self, module: str, code: str) -> None:
        if self.modules.setdefault(module, code) != code:
            name = module.removeprefix(MODULE_PREFIX)
            raise InputError(f"Two different plug-ins are named {name}. Rename one of them.")

    def _note_folder(self, definition: Any) -> None:
        """The notebook may have added a folder to `sys.path`, which the workflow would not see."""
        if is_importable(definition):
            file = getattr(sys.modules[definition.__module__], "__file__", None)
            if file and "site-packages" not in file:
                depth = definition.__module__.count(".") + file.endswith("__init__.py")
                self.folders.append(str(Path(file).absolute().parents[depth]))

    def yaml(self, extends: str | None) -> str:
        values = {"extends": extends, **self.values} if extends else self.values
        text = io.StringIO()
        YAML().dump(values, text)
        return text.getvalue()
