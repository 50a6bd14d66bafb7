"""Decide which of a table's columns holds the image, the text and so on, and read its records."""

import ast
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from maskmill.core.errors import InputError, suggest
from maskmill.core.parsing import parse_json
from maskmill.data.readers.rows import USE_A_READER, PlacedRow, Table
from maskmill.data.readers.splits import NEW_SPLIT, is_held_out, split_column

Records = Iterable[tuple[str, Mapping[str, Any]]]  # (place, cells by column name)
_SAMPLE_RECORDS = 1000  # A table's first records show which columns it has.
# _SEQUENCE matches a list, a tuple or an array of texts, as pandas writes it into a cell.
# An array has no commas.
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = rf"(?:np\.str_\({_STRING}\)|{_STRING})"
_SEQUENCE = re.compile(rf"\[\s*(?:{_ITEM}[\s,]*+)*+\]|\((?:{_ITEM},\s*)++{_ITEM}?\)", re.DOTALL)
_LIKE_A_LIST = re.compile(r"""(array\()?\[\s*['"{].*\](, dtype=\S+\))?""", re.DOTALL)
NO_WORDS = r"[-+]?\d+(\.\d*)?|true|false|yes|no"  # a number or a flag, in lower case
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
        f"{_PICTURE}(s|_?(paths|names|files|ids))|file_?(name|path)s|files|paths",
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
        "annotations?",
        "(true|right|correct|pos|positive)(_(caption|text))?",
    ),
    "wrong": (r"(wrong|false|foil|neg|negative|hard_negative)s?(_?(caption|text)s?)?(_?\d+)?",),
    "answer": ("answers", "answer|multiple_choice_answer"),
    "label": ("label|truth|is_true", "class_?name|label_?name", "class", "category"),
    "split": ("split|partition", "subset|set"),
    "id": ("question_id|identifier", "id"),
    "group": ("group",),
}
ROLES = tuple(_NAME_PATTERNS)


def plain_name(column: str) -> str:
    """Return a name in snake case: `Image Path`, `imagePath` and `image-path` give image_path."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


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


def _holds_flags(name: str, sample: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether a column has only flags or numbers, as `foil` may, and so no captions."""
    cells = {str(record.get(name)).strip().lower() for record in sample} - {"", "none", "nan"}
    return bool(cells) and all(re.fullmatch(NO_WORDS, cell) for cell in cells)


def _assign_columns(
    names: Sequence[str], named: Mapping[str, str], roles: Sequence[str], place: str
) -> dict[str, list[str]]:
    """Return the column names of each role that has any.

    named: maps roles to the columns that the user chose. The other `roles` are guessed, in order.
    Only wrong captions and numbered ones, such as caption_1 and caption_2, may share a role.
    Otherwise several candidates raise InputError.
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
    if "image" in roles and "image" not in columns and "id" in columns:
        columns["image"] = columns.pop("id")
    for role, matches in columns.items():
        are_numbered_captions = role == "text" and all(name[-1].isdigit() for name in matches)
        if len(set(matches)) < len(matches):
            raise InputError(f"{place}: two columns are named {matches[0]!r}. Rename one.")
        if len(matches) > 1 and not (are_numbered_captions or role == "wrong"):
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


@dataclass(frozen=True)
class Wanted:
    """The roles to look for in a table, and what the user has said about the file."""

    roles: Sequence[str] = ROLES
    # The roles that must have a column. The first two are the image, and its text or its label.
    required: Sequence[str] = ("image", "text")
    named: Mapping[str, str] = field(default_factory=dict)  # role -> the user's choice of column
    encoding: str | None = None
    accept: Sequence[str] = ()  # the doubts that the user has settled
    has_images: bool = False  # The user has said where the image files are.

    def count_basic(self, names: Sequence[str]) -> int:
        """Return how many of the first two required roles `names` can fill. A header fills both."""
        return sum(
            bool(_columns_called(self.named[role], names))
            if role in self.named
            else bool(_guess_columns(role, names))
            for role in self.required[:2]
        )

    def columns(
        self, names: Sequence[str], place: str, sample: Sequence[Mapping[str, Any]] = ()
    ) -> dict[str, list[str]]:
        """Return the column names of each role. Raise InputError if a required role has none.

        sample: the first records, in which a column of splits is recognised under any name.
        """
        columns = _assign_columns(names, self.named, self.roles, place)
        if "wrong" not in self.named:
            wrong = [name for name in columns.pop("wrong", ()) if not _holds_flags(name, sample)]
            columns |= {"wrong": wrong} if wrong else {}
        for role in self.required:
            if role not in columns:
                listed = ", ".join(repr(name[:40]) for name in names[:20])
                raise InputError(
                    f"{place}: no column is known to hold the {role}. There are {listed}. "
                    f"{how_to_name(role)} {USE_A_READER}"
                )
        if "split" in self.roles and "split" not in columns:
            # A column that is only called `group` may hold the splits.
            taken = [role for role in columns if role != "group" or role in self.named]
            used = {name for role in taken for name in columns[role]}
            free = [name for name in names if name not in used]
            if name := split_column(free, sample, place, self.accept):
                columns["split"] = [name]
        return columns


def _parse_list_cell(cell: Any, place: str) -> Any:
    """Return the list that a cell spells in JSON, Python or NumPy syntax, or else the cell."""
    if not isinstance(cell, str) or not cell.startswith(("[", "(", "array([")):
        return cell
    with suppress(InputError):
        items = parse_json(cell, place)
        if isinstance(items, list) and _LIKE_A_LIST.fullmatch(cell):
            return items
    with (
        suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError),
        warnings.catch_warnings(action="ignore"),
    ):
        if _SEQUENCE.fullmatch(cell):
            return [ast.literal_eval(item) for item in re.findall(_STRING, cell)]
        if cell.startswith("[{"):  # An array of dicts needs commas put between them.
            return ast.literal_eval(re.sub(r"}\s+{", "}, {", cell))
    if _LIKE_A_LIST.fullmatch(cell):
        raise InputError(
            f"{place}: the cell {cell[:60]!r} looks like a list, but is not a complete list of "
            "texts. Write it as JSON, or give each text a row."
        )
    return cell


def _require_same_keys(
    record: Mapping[str, Any], columns: dict[str, list[str]], place: str
) -> None:
    """Refuse a record that has its image or its text under another key than the others have."""
    used = {name for names in columns.values() for name in names}
    filled = [name for name, cell in record.items() if cell and name not in used]
    for role in columns.keys() & {"image", "text"}:
        is_absent = all(record.get(name) is None for name in columns[role])
        if is_absent and (others := _guess_columns(role, filled)):
            raise InputError(
                f"{place}: this record has {others[0]!r}, where others have {columns[role][0]!r}. "
                "Give all records the same keys."
            )


def table_by_role(
    format_: str, records: Records, columns: dict[str, list[str]], **table_fields: Any
) -> Table:
    """Return a table whose rows are `records`, keyed by role in place of column name.

    columns: the column names of each role. Several columns of text become one list of texts.
    """

    def rows() -> Iterator[PlacedRow]:
        for place, record in records:
            row = {role: record.get(names[0]) for role, names in columns.items()}
            if row["image"] is None or row.get("text", "") is None:
                _require_same_keys(record, columns, place)
            for role in row.keys() & {"image", "text", "answer", "wrong"}:
                row[role] = _parse_list_cell(row[role], place)
            for role, names in columns.items():
                if len(names) > 1:
                    cells = [record[name] for name in names if record.get(name)]
                    are_wrong = role == "wrong"
                    row[role] = [_parse_list_cell(c, place) for c in cells] if are_wrong else cells
            yield place, row

    return Table(format_, rows(), frozenset(columns), columns, **table_fields)


def _without_late_splits(records: Records, filled: set[str]) -> Iterator[PlacedRow]:
    """Yield the records, refusing one that names a split under a key which was not `filled` yet."""
    for place, record in records:
        for name in record.keys() - filled:
            if is_held_out(record[name]):
                raise InputError(
                    f"{place}: {name!r} is {record[name]!r} here, and the first records have no "
                    "split. Give every record its split, under the key `split`."
                )
        yield place, dict(record)


def from_records(
    format_: str, origin: str, records: Records, wanted: Wanted, names: Sequence[str] = ()
) -> Table:
    """Return a table whose columns are `names`, or else the keys of its first records.

    origin: the records' file, for messages.
    """
    rest = iter(records)
    first = list(itertools.islice(rest, _SAMPLE_RECORDS))
    if not first:
        raise InputError(
            f"{origin}: holds no record. Check that it is the right file. {USE_A_READER}"
        )
    sample = [record for _, record in first]
    names = names or list(dict.fromkeys(name for record in sample for name in record))
    columns = wanted.columns(names, origin, sample)
    if "split" in wanted.roles and "split" not in columns and NEW_SPLIT not in wanted.accept:
        filled = {name for record in sample for name, cell in record.items() if cell}
        rest = _without_late_splits(rest, filled)
    return table_by_role(format_, itertools.chain(first, rest), columns)


def with_named_columns(table: Table, wanted: Wanted, origin: object) -> Table:
    """Give the table of a fixed layout the columns that the user named, and any column of splits.

    Those are looked for in the rows' `fields`. A layout with none refuses a named column.
    """
    looked_for = [role for role in wanted.roles if role == "split" and role not in table.roles]
    if not (looked_for or wanted.named):
        return table
    first = list(itertools.islice(table.rows, _SAMPLE_RECORDS))
    sample = [row["fields"] for _, row in first if "fields" in row]
    names = list(dict.fromkeys(name for fields in sample for name in fields))
    if wanted.named and not names:
        raise InputError(
            f"{origin}: this {table.format} data has no columns to choose from. Remove "
            f"`columns` (or --column). {USE_A_READER}"
        )
    columns = replace(wanted, roles=looked_for, required=()).columns(names, str(origin), sample)

    def rows() -> Iterator[PlacedRow]:
        for place, row in itertools.chain(first, table.rows):
            fields = row.pop("fields", {})
            yield place, row | {role: fields.get(name) for role, (name, *_) in columns.items()}

    return replace(table, rows=rows(), roles=table.roles | set(columns), columns=columns)
