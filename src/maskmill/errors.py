"""The errors that reach users as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class MaskmillError(Exception):
    """A failure that the message explains in full."""

    exit_code = 1


class InputError(MaskmillError, ValueError):
    """Something the user gave is wrong. The message names the file, the place and the fix."""

    exit_code = 2


class Stopped(MaskmillError):
    """A job was told to end, and has saved its work."""

    exit_code = 75  # EX_TEMPFAIL


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """Name the nearest valid value, if one is near, and list them all."""
    names = list(valid)
    near = difflib.get_close_matches(str(wrong).lower(), names, n=1, cutoff=0.5)
    listed = f"Valid: {', '.join(names) or 'none'}."
    return f"Did you mean {near[0]!r}? {listed}" if near else listed
