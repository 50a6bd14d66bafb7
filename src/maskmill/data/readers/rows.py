"""What every format is read into."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from maskmill.errors import InputError

# Where it is, for messages, and its values by role (see columns.ROLES). `text` and `answer` may be
# lists. `problem` says why the row cannot be used, and `aliases` lists other ids of its image.
Row = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Table:
    format: str
    rows: Iterator[Row]
    roles: frozenset[str] = frozenset({"image", "text"})
    columns: dict[str, list[str]] = field(default_factory=dict)
    # For a format that holds its images: an image's bytes, by the name that its rows give it.
    own_images: Callable[[str], bytes] | None = None


def as_text(value: Any, role: str, place: str) -> str:
    if isinstance(value, str):
        # JSON can spell half a character, which nothing can store.
        return (value if value.isascii() else value.encode(errors="replace").decode()).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict | list | bytes):
        raise InputError(f"{place}: the {role} is {str(value)[:40]!r}. It must be text.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_texts(value: Any, role: str, place: str) -> list[str]:
    """One text, a list of them, or a list of objects as in VQA's and Karpathy's files."""
    if not isinstance(value, list):
        return [as_text(value, role, place)]
    keys = ("answer", "raw", "caption", "text")
    inner = [next((v[k] for k in keys if k in v), v) if isinstance(v, dict) else v for v in value]
    return [text for item in inner for text in as_texts(item, role, place)] or [""]
