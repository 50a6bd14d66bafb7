"""Decide from the names of a table's columns which one holds the image, the text and so on."""

import re
from collections.abc import Mapping, Sequence

from maskmill.data.readers.delimited import plain_name
from maskmill.errors import InputError, suggest

_PICTURE = "(image|img|photo|picture)"
_FILE = "(_?(file_?name|file_?path|path|name|file))?"
# Each role has patterns for its usual column names, the likeliest first.
_NAME_PATTERNS = {
    "image": (
        "image|img|jpg",
        f"{_PICTURE}{_FILE}|file(_?name)?",
        "(file_?)?path",
        f"left(_{_PICTURE})?{_FILE}|{_PICTURE}_?(left|0|a)",
        f"{_PICTURE}_?1",
        f"({_PICTURE}|video)_?id",
        f"({_PICTURE}_?)?url",
    ),
    "image2": (
        f"right(_{_PICTURE})?{_FILE}|{_PICTURE}_?(right|2|b)",
        f"{_PICTURE}_?1",
    ),
    "text": (
        r"captions?|caption_?\d+",
        "question|statement",
        "texts?|txt|sentences?|raw|description|phrase|alt_?text",
        "comment|title",
        "conversations?|messages",
    ),
    "answer": ("answers", "answer|multiple_choice_answer"),
    "label": ("label|truth|is_true",),
    "split": ("split|partition", "subset|set"),
    "id": ("question_id|identifier", "id"),
    "group": ("group",),
}
ROLES = tuple(_NAME_PATTERNS)


def _guess_columns(role: str, names: Sequence[str]) -> list[str]:
    """Return the names that match the role's first pattern to match any."""
    for pattern in _NAME_PATTERNS[role]:
        matches = [name for name in names if re.fullmatch(pattern, plain_name(name))]
        if matches:
            return matches
    return []


def _columns_called(given: str, names: Sequence[str]) -> list[str]:
    """Return the names equal to `given`, or else those equal apart from case and punctuation."""
    exact = [name for name in names if name == given]
    if exact:
        return exact
    plain = plain_name(given)
    return [name for name in names if plain and plain_name(name) == plain]


def count_basic_columns(names: Sequence[str], named: Mapping[str, str]) -> int:
    """Return how many of the two roles that every table needs, image and text, `names` can fill.

    This tells a header from other lines. `named` maps roles to the columns that the user chose.
    """
    count = 0
    for role in ("image", "text"):
        if role in named:
            matches = _columns_called(named[role], names)
        else:
            matches = _guess_columns(role, names)
        if matches:
            count += 1
    return count


def assign_columns(
    names: Sequence[str], named: Mapping[str, str], roles: Sequence[str], place: str
) -> dict[str, list[str]]:
    """Return the column names of each role that has any.

    named: maps roles to the columns that the user chose. The other `roles` are guessed, in order.
    Only numbered captions, such as caption_1 and caption_2, may share a role. Otherwise several
    candidates raise InputError.
    """
    columns: dict[str, list[str]] = {}
    for role, given in named.items():
        matches = _columns_called(given, names)
        if not matches:
            raise InputError(f"{place}: there is no column {given!r}. {suggest(given, names)}")
        columns[role] = matches
    for role in roles:
        if role in named:
            continue
        free = [name for name in names if not any(name in used for used in columns.values())]
        matches = []
        if role == "text" and "answer" in roles:  # Then a question goes before a caption.
            matches = [name for name in free if plain_name(name) == "question"]
        if not matches:
            matches = _guess_columns(role, free)
        if matches:
            columns[role] = matches
    if "image" not in columns and "id" in columns:
        columns["image"] = columns.pop("id")
    for role, matches in columns.items():
        are_numbered_captions = role == "text" and all(name[-1].isdigit() for name in matches)
        if len(set(matches)) < len(matches):
            raise InputError(f"{place}: two columns are named {matches[0]!r}. Rename one.")
        if len(matches) > 1 and not are_numbered_captions:
            raise InputError(
                f"{place}: the {role} may be in {matches[0]!r} or in {matches[1]!r}. "
                f"{how_to_name(role, matches[0])}"
            )
    return columns


def how_to_name(role: str, example: str = "NAME") -> str:
    """Return the sentence of a message that tells the user how to choose a role's column."""
    return (
        f"Name its column: `columns: {{{role}: {example}}}` in the study, or "
        f"`--column {role}={example}` for `maskmill data check`."
    )
