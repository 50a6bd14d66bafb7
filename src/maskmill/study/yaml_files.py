"""Parsing a YAML file, within limits."""

import warnings
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError

from maskmill.core import limits
from maskmill.core.errors import InputError
from maskmill.core.files import read_text
from maskmill.core.parsing import nesting_error


def _check_size(text: str, path: Path) -> None:
    """Refuse YAML that is too large or too deep once its aliases are expanded.

    Aliases let a few lines stand for a billion values, or for a value that holds itself.
    """
    anchored: dict[str, tuple[int, int]] = {}  # by anchor: its number of values, and its depth
    opened: list[tuple[str, int]] = []  # each open collection's anchor, and the count before it
    deepest = [0]  # for the document and each open collection: the depth of its deepest child
    count = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        where = f"{path}, line {event.start_mark.line + 1}"
        depth = 0
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, count))
            deepest.append(0)
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, count_before = opened.pop()
            depth = deepest.pop() + 1
            anchored[anchor] = count - count_before, depth
        elif isinstance(event, events.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in opened):
                raise InputError(f"{where}: *{event.anchor} is inside its own value. Write it out.")
            size, depth = anchored.get(event.anchor, (1, 0))
            count += size
        elif isinstance(event, events.ScalarEvent):
            count += 1
        deepest[-1] = max(deepest[-1], depth)
        if len(opened) + depth > limits.NESTING:
            raise nesting_error(where)
        if count > limits.YAML_VALUES:
            raise InputError(
                f"{where}: over the limit of {limits.YAML_VALUES:,} values, with each alias "
                "written out. Shorten it."
            )


def read_yaml(path: Path) -> tuple[Any, Any]:
    """Return the file's values, and the same with their line numbers."""
    # No encoding takes over four bytes for a character.
    is_huge = path.is_file() and path.stat().st_size > 4 * limits.YAML_CHARACTERS
    text = "" if is_huge else read_text(path)
    if is_huge or len(text) > limits.YAML_CHARACTERS:
        raise InputError(
            f"{path}: over the limit of {limits.YAML_CHARACTERS:,} characters for a YAML file. "
            "Check that it is the right one."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_size(text, path)
            return YAML(typ="safe", pure=True).load(text), YAML().load(text)
    except InputError:
        raise
    except Exception as error:  # A value that cannot be built raises whatever its type does.
        mark = error.problem_mark if isinstance(error, MarkedYAMLError) else None
        line = f", line {mark.line + 1}" if mark else ""
        problem = " ".join(str(getattr(error, "problem", None) or error).split())[:200]
        raise InputError(
            f"{path}{line}: not valid YAML ({problem}). Indent with spaces, give each key once, "
            "and quote text that holds a colon or looks like a date."
        ) from None
