"""A user's own strategy: one function, named as `module:function`."""

import ast
import hashlib
import importlib.util
import re
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from maskmill.errors import InputError, suggest
from maskmill.masking.captions import Captions
from maskmill.masking.draws import Draws

_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*:[A-Za-z_]\w*", re.ASCII)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def is_own(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def bare_code(path: Path) -> str:
    """A module without its comments, docstrings and layout."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        line = f", line {number}" if (number := getattr(error, "lineno", None)) else ""
        raise InputError(f"{path}{line}: {error.args[0]}. Mend it, and save it as UTF-8.") from None
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)


@dataclass(frozen=True)
class OwnStrategy:
    """`code` is what runs, so an edit to `file` never changes a run that is under way."""

    name: str
    code: str
    file: str

    def __str__(self) -> str:
        return self.name

    def __call__(self, captions: Captions, rate: float, draws: Draws) -> Any:
        module, _, function = self.name.partition(":")
        with self._explaining():
            defined = vars(_load(module, self.code, Path(self.file)))
        if not callable(defined.get(function)):
            names = [n for n, value in defined.items() if isinstance(value, types.FunctionType)]
            raise InputError(f"{self.file}: has no function {function}. {suggest(function, names)}")
        with self._explaining():
            return defined[function](captions, rate, draws)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A user's code may raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == self.file]
            fix = "Mend that line" if lines else "It is called as function(captions, rate, draws)"
            raise InputError(
                f"{self.file}{''.join(lines[-1:])}: {self.name} raised {type(error).__name__}: "
                f"{str(error).rstrip('.')}. {fix}."
            ) from None


@cache
def _load(name: str, code: str, file: Path) -> types.ModuleType:
    source: str | bytes = code
    with suppress(OSError, InputError):  # An unchanged file gives errors their own line numbers.
        source = file.read_bytes() if bare_code(file) == code else code
    is_package = file.name == "__init__.py"
    if (root := str(file.parents[name.count(".") + is_package])) not in sys.path:
        sys.path.append(root)
    module = types.ModuleType(f"{name}_{hashlib.sha256(code.encode()).hexdigest()[:10]}")
    module.__file__ = str(file)
    module.__package__ = name if is_package else name.rpartition(".")[0]
    sys.modules[module.__name__] = module  # dataclasses look for it there.
    exec(compile(source, str(file), "exec"), vars(module))
    return module


def find_own(name: str, folders: Sequence[Path]) -> OwnStrategy:
    """Its module is a file in one of `folders`, or else installed."""
    module = name.partition(":")[0]
    stem = module.replace(".", "/")
    paths = [folder / form for folder in folders for form in (f"{stem}.py", f"{stem}/__init__.py")]
    found = next((path for path in paths if path.is_file()), None)
    with suppress(ImportError, ValueError):
        if not found and (spec := importlib.util.find_spec(module)) and spec.origin:
            found = Path(spec.origin)
    if not found or found.suffix != ".py":
        places = " or ".join(dict.fromkeys(str(folder.absolute()) for folder in folders))
        raise InputError(
            f"{name}: there is no {stem}.py in {places}, and no such module is installed. "
            "Put the file there."
        )
    return OwnStrategy(name, bare_code(found), str(found.absolute()))
