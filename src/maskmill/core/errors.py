"""The errors and warnings that reach users as a message, without a traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class MaskmillError(Exception):
    """A failure that the message explains in full."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"Error: {self}"]


class InputError(MaskmillError, ValueError):
    """Something the user gave is wrong. The message names the file, the place and the fix."""

    exit_code = 2


class Diverged(MaskmillError):
    """A run's loss or weights are no longer finite. Trying again would end the same way."""


class Stopped(MaskmillError):
    """A job was told to end, and has saved its work."""

    exit_code = 75  # EX_TEMPFAIL


class Interrupted(KeyboardInterrupt):
    """The user has interrupted `Study.run`, and its jobs have ended."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """Name the nearest valid value, if one is near, and list them all."""
    names = list(valid)
    near = difflib.get_close_matches(str(wrong).lower(), names, n=1, cutoff=0.5)
    listed = f"Valid: {', '.join(names) or 'none'}."
    return f"Did you mean {near[0]!r}? {listed}" if near else listed


_SHOWN_WARNINGS = 5
_collectors: list[list[str]] = []


def warn(message: str) -> None:
    """Print a warning, or hand it to the innermost `collected_warnings`."""
    if not _collectors:
        print(f"Warning: {message}", file=sys.stderr)
    elif message not in _collectors[-1] and len(_collectors[-1]) < _SHOWN_WARNINGS:
        _collectors[-1].append(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Hold back warnings and print them at the end. `warn` keeps the first few distinct ones."""
    messages: list[str] = []
    _collectors.append(messages)
    try:
        yield messages
    finally:
        _collectors.pop()
        for message in messages:
            warn(message)


@contextmanager
def silenced_warnings() -> Iterator[None]:
    """Drop the warnings of a step that only repeats what the user has been told."""
    with collected_warnings() as messages:
        try:
            yield
        finally:
            messages.clear()
