"""Logging the files that Python opens. This module runs in a notebook's kernel."""

import json
import os
import sys
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR


def watch(log: str) -> None:
    """From now on, append the JSON line [path, is_written] to `log` for each file opened.

    The target of a rename counts as written.
    """
    # The log stays open for as long as the kernel lives.
    log_file = open(log, "a", buffering=1)  # noqa: SIM115, PTH123

    def log_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path = arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        if isinstance(path, int):  # A file descriptor has no path.
            return
        is_written = event == "os.rename" or bool(arguments[2] & _WRITING)
        absolute = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        print(json.dumps([absolute, is_written]), file=log_file)

    sys.addaudithook(log_event)
