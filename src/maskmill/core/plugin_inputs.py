"""What a plug-in uses besides the modules beside it: modules elsewhere, and files that it reads.

These are not copied into a run's spec. Their checksums are part of the run's name, and a job
refuses to use a file that has none of those checksums.
"""

import ast
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from maskmill.core import file_use
from maskmill.core.errors import InputError
from maskmill.core.files import checksum
from maskmill.core.plugins import CHECKSUM, Plugin, bare_code, file_of, imported_names

P = TypeVar("P", bound=Plugin)
# The names of functions that read or write a file, in Python and in the usual libraries.
_READS = re.compile(r".*open|read.*|load.*|.*from_?(file|txt)|memory_map|.*File|connect")
_WRITES = re.compile(
    r"write_.*|save(?!_for_backward).*|dump|touch|to_(csv|json|parquet|pickle|feather)|tofile"
)


def _of_code(code: str) -> str:
    return CHECKSUM + hashlib.sha256(code.encode()).hexdigest()


@cache
def _of_file(path: Path, _size_and_ctime: tuple[int, int]) -> str:
    return _of_code(bare_code(path)) if path.suffix == ".py" else CHECKSUM + checksum(path)


def _checksum(path: Path) -> str:
    """Return a file's checksum. A module's leaves out its comments, docstrings and layout."""
    return _of_file(path, (path.stat().st_size, path.stat().st_ctime_ns))


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _calls(code: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the name of each function that the code calls, and its arguments that are text."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call):
            given = (*node.args, *(keyword.value for keyword in node.keywords))
            texts = [each.value for each in given if isinstance(each, ast.Constant)]
            yield _name_of(node), [text for text in texts if isinstance(text, str)]


def _only_reads(code: str) -> bool:
    """Return whether the code reads files and writes none.

    Only then does a file's name in it stand for an input. A log would rename its runs for ever.
    """
    calls = list(_calls(code))
    modes = [text for name, texts in calls if name == "open" for text in texts]
    writes = any(re.fullmatch(r"[wax][bt+]*", mode) for mode in modes)
    writes |= any(_WRITES.fullmatch(name) for name, _ in calls)
    return not writes and any(_READS.fullmatch(name) for name, _ in calls)


def _spelled_path(node: ast.AST) -> str:
    """Return the text of a string, or of the strings that end a path such as HERE / "a" / "b"."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return os.path.join(_spelled_path(node.left), _spelled_path(node.right))  # noqa: PTH118
    if isinstance(node, ast.Call) and _name_of(node) in ("join", "joinpath", "Path"):
        return os.path.join("", *map(_spelled_path, node.args))  # noqa: PTH118
    if isinstance(node, ast.JoinedStr | ast.BinOp):  # f"{HERE}/a/b", or HERE + "/a/b"
        last = node.right if isinstance(node, ast.BinOp) else [node, *node.values][-1]
        return _spelled_path(last).lstrip("/") if last is not node else ""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _existing(texts: Iterable[str], folder: Path) -> Iterator[Path]:
    """Yield the user's files that these texts name, from `folder` or from the current folder."""
    for text in texts:
        if "." in text or "/" in text:  # Any word might happen to be a file's name.
            for start in (folder, Path.cwd()):
                path = Path(os.path.abspath(start / os.path.expanduser(text)))  # noqa: PTH100, PTH111
                with suppress(OSError, ValueError):
                    if path.is_file() and file_use.is_users(path):
                        yield path


def _imported_file(name: str) -> Path | None:
    """Return the user's file that `import name` would run now, without running anything."""
    top = name.partition(".")[0]
    if top == "maskmill" or top in sys.stdlib_module_names:
        return None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)
        places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        for place in filter(None, places):
            file = file_of(name, Path(place).absolute().parent)
            if file and file_use.is_users(file):
                return file
    return None


def _named_in_code(plugin: Plugin) -> dict[Path, str]:
    """Return the modules elsewhere that the plug-in imports, and the files that its code names.

    Each comes with a name that does not depend on where it lies.
    """
    copied = {plugin.root / path: code for path, code in plugin.modules.items()}
    copied[Path(plugin.file)] = plugin.code
    pending = [
        (file, code, ".".join(file.relative_to(plugin.root).parent.parts))
        for file, code in copied.items()
    ]
    stored_tops = {file.relative_to(plugin.root).parts[0].removesuffix(".py") for file in copied}
    found: dict[Path, str] = {}
    while pending:
        file, code, package = pending.pop()
        names = [n for n in imported_names(code, package) if n.split(".")[0] not in stored_tops]
        for function, texts in _calls(code):
            names += texts[:1] if function in ("import_module", "__import__") else []
        for name in names:
            module = _imported_file(name)
            if module and module not in found and module not in copied:
                found[module] = name
                inside = name if module.name == "__init__.py" else name.rpartition(".")[0]
                pending.append((module, bare_code(module), inside))
        nodes = list(ast.walk(ast.parse(code)))
        if not _only_reads(code):  # Then a path counts only where it is given to a reader.
            calls = (node for node in nodes if isinstance(node, ast.Call))
            readers = [call for call in calls if _name_of(call).startswith(("read", "load"))]
            nodes = [node for call in readers for node in call.args]
        spelled = map(_spelled_path, nodes)
        found = {path: path.name for path in _existing(spelled, file.parent)} | found
    return found


def _adding(plugin: P, found: dict[Path, str]) -> P:
    """Return the plug-in with the checksums of these files among its helpers."""
    helpers = dict(plugin.helpers)
    paths = dict(plugin.paths)
    for name, value, path in sorted((name, _checksum(path), path) for path, name in found.items()):
        key = name if helpers.get(name, value) == value else f"{name} {value[-8:]}"
        helpers[key] = value
        paths[key] = str(path)
    return replace(plugin, helpers=helpers, paths=paths)


def with_inputs(plugin: P) -> P:
    """Run the plug-in's module, and add the checksums of all that it is found to use.

    It runs first because it may extend `sys.path`, and may read files under computed names.
    """
    read = {path: path.name for path in plugin.read_on_import() if path.suffix != ".py"}
    return _adding(plugin, read | _named_in_code(plugin))


def with_option_files(plugin: P, options: Iterable[object]) -> P:
    """Add the checksums of the files that a study's options for this plug-in name."""
    if not any(map(_only_reads, [plugin.code, *plugin.modules.values()])):
        return plugin
    values = [each for value in options for each in (value if isinstance(value, list) else [value])]
    files = _existing((value for value in values if isinstance(value, str)), plugin.root)
    return _adding(plugin, {path: path.name for path in files})


@contextmanager
def only_named_files(plugins: Iterable[Plugin], models: Path | None = None) -> Iterator[None]:
    """Within this block, refuse any file of the user's that these plug-ins were not named with.

    models: the cache's folder of pretrained models, whose names are in a run's name already.
    """
    codes = [code for plugin in plugins for code in (plugin.code, *plugin.helpers.values())]
    named = {code if code.startswith(CHECKSUM) else _of_code(code) for code in codes}

    def check(path: Path) -> None:
        if not (models and path.is_relative_to(models)) and _checksum(path) not in named:
            how = "Name it in an import statement" if path.suffix == ".py" else "Read it"
            raise InputError(
                f"{path} is not part of the run's name, so an edit to it would go unnoticed. If it "
                f"has changed since the study started, start the study again. Otherwise: {how} at "
                "the top level of your module, outside any function."
            )

    if not codes:
        yield
        return
    with file_use.watching(check):
        yield
