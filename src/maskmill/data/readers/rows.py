"""Every format is read into a `Table` of rows. This module defines both, and converts cells."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from maskmill.core.errors import InputError

# (place for messages, values by role). The roles are in columns.ROLES, and the values of `text`
# and `answer` may be lists. Among the further keys, `problem` says why the row cannot be used,
# `aliases` lists other ids of the row's image, and `fields` has the record as a layout holds it.
PlacedRow = tuple[str, dict[str, Any]]


USE_A_READER = (
    "For another layout, write a function that yields its records, and name it in "
    "`datasets.NAME.reader`, or with --reader for `maskmill data check`."
)
_ASSISTANT_NAMES = ("gpt", "assistant", "model", "bot")
_TEXT_KEYS = ("answer", "raw", "caption", "text")  # where an object in a list keeps its text


@dataclass(frozen=True)
class Table:
    """An opened file or folder, whose rows can be iterated once."""

    format: str
    rows: Iterator[PlacedRow]
    roles: frozenset[str] = frozenset({"image", "text"})  # the roles that the rows have
    columns: dict[str, list[str]] = field(default_factory=dict)  # the column names of each role
    # For a format that holds its images: returns an image's bytes, given its name in the rows.
    own_images: Callable[[str], bytes] | None = None
    numbers_images: bool = False  # The images are in its cells, and their names are no paths.


def as_text(value: Any, role: str, place: str) -> str:
    """Return a cell as stripped text. None and NaN become "", and 7.0 becomes "7"."""
    if isinstance(value, str):
        # JSON can spell a lone surrogate, which cannot be stored as UTF-8.
        return (value if value.isascii() else value.encode(errors="replace").decode()).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, dict | list | bytes):
        raise InputError(
            f"{place}: the {role} is {str(value)[:40]!r}. It must be text. {USE_A_READER}"
        )
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def as_image(value: Any, role: str, place: str) -> str:
    """Return the name of the image in a cell, which may be a list of that one name."""
    if not isinstance(value, list | tuple):
        return as_text(value, role, place)
    if len(value) > 1:
        raise InputError(
            f"{place}: this record has {len(value)} images, and a text can have only one. Give "
            f"each image a record, or a pair the columns image and image2. {USE_A_READER}"
        )
    return as_text(value[0], role, place) if value else ""


def _is_conversation_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"from", "role"})


def _assistant_replies(turns: list[dict[str, Any]]) -> list[Any]:
    """Return what the model says in a conversation, as LLaVA's files and chat formats hold it."""
    replies = []
    for turn in turns:
        speaker = str(turn.get("from") or turn.get("role")).lower()
        if speaker in _ASSISTANT_NAMES:
            replies.append(turn.get("value", turn.get("content")))
    return replies


def as_texts(value: Any, role: str, place: str) -> list[str]:
    """Return the texts in a cell, or [""] if it has none.

    The cell may hold one text, a list of texts, a conversation, or a list of objects as in VQA's
    files.
    """
    if not isinstance(value, list | tuple):
        return [as_text(value, role, place)]
    if all(map(_is_conversation_turn, value)):
        value = _assistant_replies(list(value))
    texts: list[str] = []
    for item in value:
        content = item
        if isinstance(item, dict):
            content = next((item[key] for key in _TEXT_KEYS if key in item), item)
        texts += as_texts(content, role, place)
    return texts or [""]


def describe_suffixes(suffixes: Iterable[str]) -> str:
    """Count the commonest file suffixes for a message, as in "2 .npy, 1 .xml"."""
    commonest = Counter(suffix.lower() for suffix in suffixes).most_common(8)
    phrases = [
        f"{count} .{suffix}" if suffix else f"{count} with no suffix" for suffix, count in commonest
    ]
    return ", ".join(phrases) or "no file"
