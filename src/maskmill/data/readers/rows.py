"""What every format is read into."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from maskmill.errors import InputError

# Where it is, for messages, and its values by role (see columns.ROLES). `text` and `answer` may be
# lists. `problem` says why the row cannot be used, and `aliases` lists other ids of its image.
Row = tuple[str, dict[str, Any]]


USE_A_READER = (
    "For another layout, write a function that yields its records, and name it in "
    "`datasets.NAME.reader`, or with --reader for `maskmill data check`."
)
_SPLIT_WORD = re.compile(r"(?:^|[/_.-])(train|val|valid|validation|dev|test)(?=[/_.-])", re.I)
_ANSWERING = ("gpt", "assistant", "model", "bot")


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
        raise InputError(
            f"{place}: the {role} is {str(value)[:40]!r}. It must be text. {USE_A_READER}"
        )
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"from", "role"})


def _replies(turns: list[dict[str, Any]]) -> list[Any]:
    """Return what the model says in a conversation, as LLaVA's files and chat formats hold it."""
    said = (t for t in turns if str(t.get("from") or t.get("role")).lower() in _ANSWERING)
    return [turn.get("value", turn.get("content")) for turn in said]


def as_texts(value: Any, role: str, place: str) -> list[str]:
    """One text, a list of them, a conversation, or a list of objects as in VQA's files."""
    if not isinstance(value, list | tuple):
        return [as_text(value, role, place)]
    if all(map(_is_turn, value)):
        value = _replies(list(value))
    keys = ("answer", "raw", "caption", "text")
    inner = [next((v[k] for k in keys if k in v), v) if isinstance(v, dict) else v for v in value]
    return [text for item in inner for text in as_texts(item, role, place)] or [""]


def split_in(name: str) -> str:
    """Return the split that a file's path names, as test/0.jpg or cc3m-train-0000.tar does."""
    found = _SPLIT_WORD.search(name)
    return found[1] if found else ""


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """Return each file's split if all of them name one, and not all the same."""
    splits = {name: split_in(name) for name in names}
    return splits if all(splits.values()) and len(set(splits.values())) > 1 else {}


def suffixes_found(suffixes: Iterable[str]) -> str:
    counted = Counter(suffix.lower() for suffix in suffixes).most_common(8)
    return (
        ", ".join(f"{n} .{suffix}" if suffix else f"{n} with no suffix" for suffix, n in counted)
        or "no file"
    )
