"""Runs in a notebook's kernel, and notes the files that Python opens there."""

import json
import os
import sys
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR


def watch(log: str) -> None:
    """Append a line to `log` for each file, with its path and whether it is written."""
    lines = open(log, "a", buffering=1)  # noqa: SIM115, PTH123  It lives as long as the kernel.

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.rename"):
            path = arguments[event == "os.rename"]
            if not isinstance(path, int):
                is_written = event == "os.rename" or bool(arguments[2] & _WRITING)
                print(json.dumps([os.path.abspath(os.fsdecode(path)), is_written]), file=lines)  # noqa: PTH100

    sys.addaudithook(note)
