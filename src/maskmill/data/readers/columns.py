"""Which column of a table holds what."""

import re
from collections.abc import Mapping, Sequence

from maskmill.data.readers.delimited import plain_name
from maskmill.errors import InputError, suggest

_PICTURE = "(image|img|photo|picture)"
_FILE = "(_?(file_?name|file_?path|path|name|file))?"
# For each role, patterns for its usual names, the likeliest first.
USUAL = {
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
ROLES = tuple(USUAL)


def _candidates(role: str, names: Sequence[str]) -> list[str]:
    for pattern in USUAL[role]:
        if found := [name for name in names if re.fullmatch(pattern, plain_name(name))]:
            return found
    return []


def _given(name: str, names: Sequence[str]) -> list[str]:
    return [n for n in names if n == name] or [
        n for n in names if plain_name(n) == plain_name(name) != ""
    ]


def known_columns(names: Sequence[str], named: Mapping[str, str]) -> int:
    """How much `names` look like a header: by the two columns that every table needs."""
    return sum(
        bool(_given(named[role], names) if role in named else _candidates(role, names))
        for role in ("image", "text")
    )


def assign(
    names: Sequence[str], named: Mapping[str, str], roles: Sequence[str], place: str
) -> dict[str, list[str]]:
    """The columns of each of `roles` that has any. Only numbered captions share a role."""
    taken: dict[str, list[str]] = {}
    for role, name in named.items():
        if not (found := _given(name, names)):
            raise InputError(f"{place}: there is no column {name!r}. {suggest(name, names)}")
        taken[role] = found
    for role in (role for role in roles if role not in named):
        free = [name for name in names if not any(name in used for used in taken.values())]
        asked = [n for n in free if plain_name(n) == "question" and "answer" in roles]
        if found := (role == "text" and asked) or _candidates(role, free):
            taken[role] = found
    if "image" not in taken and "id" in taken:
        taken["image"] = taken.pop("id")
    for role, found in taken.items():
        numbered = role == "text" and all(name[-1].isdigit() for name in found)
        if len(set(found)) < len(found):
            raise InputError(f"{place}: two columns are named {found[0]!r}. Rename one.")
        if len(found) > 1 and not numbered:
            raise InputError(
                f"{place}: the {role} may be in {found[0]!r} or in {found[1]!r}. "
                f"{how_to_name(role, found[0])}"
            )
    return taken


def how_to_name(role: str, example: str = "NAME") -> str:
    return (
        f"Name its column: `columns: {{{role}: {example}}}` in the study, or "
        f"`--column {role}={example}` for `maskmill data check`."
    )
