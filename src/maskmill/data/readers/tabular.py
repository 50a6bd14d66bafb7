"""Formats with columns: CSV and its kin, and JSON records."""

import ast
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from maskmill.data.readers.archives import is_image
from maskmill.data.readers.columns import ROLES, assign, how_to_name, known_columns
from maskmill.data.readers.delimited import DELIMITERS, Header, find_header, plain_name, read_rows
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import Row, Table
from maskmill.errors import InputError

Records = Iterable[tuple[str, Mapping[str, Any]]]
# Columns whose cells pandas and Hugging Face write as "['one', 'two']".
_LISTS = ("captions", "texts", "sentences", "raw", "answers")
_URL = re.compile(r"https?://\S+", re.IGNORECASE)
_TOKEN_KEY = re.compile(r"([^\t]+)#\d+\t")


@dataclass(frozen=True)
class Wanted:
    """The roles to look for, those that must be there, and the columns that the user named."""

    roles: Sequence[str] = ROLES
    required: Sequence[str] = ("image", "text")
    named: Mapping[str, str] = field(default_factory=dict)

    def columns(self, names: Sequence[str], place: str) -> dict[str, list[str]]:
        found = assign(names, self.named, self.roles, place)
        for role in (role for role in self.required if role not in found):
            has = ", ".join(repr(name[:40]) for name in names[:20])
            raise InputError(
                f"{place}: no column is known to hold the {role}. There are {has}. "
                + how_to_name(role)
            )
        return found


def _listed(cell: Any) -> Any:
    if isinstance(cell, str) and cell[:2] in ("['", '["', "[{", "[]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError):
                return parse(cell)
    return cell


def by_role(format_: str, records: Records, columns: dict[str, list[str]], **more: Any) -> Table:
    lists = [role for role, names in columns.items() if plain_name(names[0]) in _LISTS]

    def rows() -> Iterator[Row]:
        for place, record in records:
            row = {role: record.get(names[0]) for role, names in columns.items()}
            row |= {role: _listed(row[role]) for role in lists}
            if len(columns["text"]) > 1:
                row["text"] = [text for name in columns["text"] if (text := record.get(name))]
            yield place, row

    return Table(format_, rows(), frozenset(columns), columns, **more)


def json_records(format_: str, document: Document, records: Records, wanted: Wanted) -> Table:
    rest = iter(records)
    if not (first := list(itertools.islice(rest, 1000))):
        raise InputError(f"{document.name}: holds no record. Check that it is the right file.")
    names = list(dict.fromkeys(name for _, record in first for name in record))
    return by_role(format_, itertools.chain(first, rest), wanted.columns(names, document.name))


def _names_a_picture(cell: str) -> bool:
    return is_image(cell.strip(' "')) or bool(_URL.fullmatch(cell.strip()))


def _unquoted(cell: str) -> str:
    """A cell as a spreadsheet quotes it, if it has been through one."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _tab_pairs(document: Document, picture_first: bool) -> Iterator[Row]:
    """Conceptual Captions and Flickr's token files. A stray quote in them is text."""
    for place, line in document.lines():
        if picture_first:
            picture, _, text = line.partition("\t")
        else:
            text, _, picture = line.rpartition("\t")
        picture, text = _unquoted(picture), _unquoted(text)
        named = is_image(picture) or _URL.fullmatch(picture)
        yield place, {"image": picture if named else re.sub(r"#\d+$", "", picture), "text": text}


def _without_header(document: Document, wanted: Wanted) -> Table | None:
    """Two columns need no header where one of them names image files or URLs."""
    _, line = next(document.lines(), ("", ""))
    if wanted.named or len(wanted.required) > 2:
        return None
    if _TOKEN_KEY.match(line):
        return Table("flickr_token", _tab_pairs(document, picture_first=True))
    if line.count("\t") == 1 and any(
        urls := [_URL.fullmatch(_unquoted(c)) for c in line.split("\t")]
    ):
        return Table("url_list", _tab_pairs(document, picture_first=bool(urls[0])))
    for mark in sorted((mark for mark in DELIMITERS if mark in line), key=line.index):
        header = Header(
            ["image", "text"], 0, mark, padded=f"{mark} " in line[: line.index(mark) + 2]
        )
        if _names_a_picture(line.partition(mark)[0]):
            # A third column would be read as the end of each caption.
            top = [row.partition(mark)[2] for _, row in itertools.islice(document.lines(), 100)]
            if any(mark not in rest or rest.strip()[:1] == rest[-1] == '"' for rest in top):
                return _with_header(document, header, wanted)
    return None


def _cells(document: Document, header: Header, open_ended: bool) -> Records:
    swallowed = re.compile(rf"\n[^\n]*\.(jpe?g|png|webp){re.escape(header.delimiter)}", re.I)
    kaggle_flickr30k = header.names == ["image_name", "comment_number", "comment"]
    for place, cells in read_rows(document, header, open_ended):
        if kaggle_flickr30k and len(cells) == 2:  # One of its rows lacks its second bar.
            cells[1:] = cells[1].split(maxsplit=1)
        if any("\n" in cell and swallowed.search(cell) for cell in cells):
            raise InputError(
                f"{place}: a quote opens here and takes in the rows below. Close it, or double it."
            )
        yield place, dict(zip(header.names, cells, strict=False))


def _with_header(document: Document, header: Header, wanted: Wanted) -> Table:
    names = [name for name in header.names if name]
    columns = wanted.columns(names, f"{document.name}, line {header.line}")
    records = _cells(document, header, open_ended=columns["text"] == names[-1:])
    return by_role("tsv" if header.delimiter == "\t" else "csv", records, columns)


def delimited(document: Document, wanted: Wanted) -> Table:
    def known(names: list[str]) -> int:
        is_data = any(map(_names_a_picture, names))
        return 0 if is_data or len(names) < 2 else known_columns(names, wanted.named)

    header = find_header(document, known)
    if not header or known(header.names) < 2:
        if table := _without_header(document, wanted):
            return table
        header = header or find_header(document, lambda names: min(2, sum(map(bool, names))) // 2)
    if not header or any(map(_names_a_picture, header.names)):
        raise InputError(
            f"{document.name}: there is no header. Start with a line that names the columns, such "
            "as `image,caption`."
        )
    return _with_header(document, header, wanted)
