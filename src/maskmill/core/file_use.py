"""Seeing which of the user's files a plug-in reads or imports, by Python's audit events."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

INSTALLED = {"site-packages", "dist-packages"}  # the names of the folders that hold libraries
_PACKAGE = str(Path(__file__).parents[1])
_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")

USER_FILES: set[str] = set()  # the file names that the plug-ins' code has in tracebacks
_watchers: list[Callable[[Path], None]] = []
WRITTEN: set[Path] = set()  # by the plug-ins, in this process


def is_users(path: Path) -> bool:
    """Return whether a file is the user's own: not the system's, a library's or in their caches."""
    others: list[str | Path] = [
        *_SYSTEM,
        _PACKAGE,
        Path(os.__file__).parent,
        *(Path.home() / name for name in (".cache", ".config", ".triton")),
        *filter(None, map(os.environ.get, _CACHE_VARIABLES)),
    ]
    return not (INSTALLED.intersection(path.parts) or any(map(path.is_relative_to, others)))


def _asked_by_plugin(callers: list[str]) -> bool:
    """Return whether the plug-in wants a file itself. `callers` has the innermost frame first.

    It does not, if the file is opened by maskmill, or by a library while that is being imported.
    """
    for file in callers:
        if file.startswith((_PACKAGE, "<frozen importlib")):
            return False
        if file in USER_FILES or (not file.startswith("<") and is_users(Path(file))):
            return True
    return False


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watchers or event not in ("open", "exec"):
        return
    target = arguments[0]
    name = target.co_filename if isinstance(target, CodeType) else target
    if not isinstance(name, str | bytes | os.PathLike) or name in USER_FILES:
        return
    callers = [frame.f_code.co_filename for frame, _ in walk_stack(inspect.currentframe())][1:]
    if not any(file in USER_FILES for file in callers):
        return
    path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT):
        WRITTEN.add(path)
        return
    # A module counts when it runs. Its file is also opened to show a warning's line.
    is_used = event == "exec" or (path.suffix != ".py" and _asked_by_plugin(callers))
    if is_used and path not in WRITTEN and is_users(path) and path.is_file():
        for tell in _watchers:
            tell(path)


@cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)  # A hook cannot be removed again.


@contextmanager
def watching(tell: Callable[[Path], None]) -> Iterator[None]:
    """Call `tell` with each of the user's files that a plug-in reads or imports.

    A file that a plug-in has written is left out. Compiled code can open a file unseen.
    """
    _install_hook()
    _watchers.append(tell)
    try:
        yield
    finally:
        _watchers.pop()
