"""Formats with columns: CSV and its kin, and JSON records."""

import ast
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from maskmill.data.readers.archives import is_image
from maskmill.data.readers.columns import ROLES, assign, how_to_name, known_columns
from maskmill.data.readers.delimited import DELIMITERS, Header, find_header, read_rows
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import USE_A_READER, Row, Table
from maskmill.errors import InputError
from maskmill.parsing import parse_json

Records = Iterable[tuple[str, Mapping[str, Any]]]
# A cell as pandas writes a list, a tuple or an array of texts. An array has no commas.
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = rf"(?:np\.str_\({_STRING}\)|{_STRING})"
_SEQUENCE = re.compile(rf"\[\s*(?:{_ITEM}[\s,]*+)*+\]|\((?:{_ITEM},\s*)++{_ITEM}?\)", re.DOTALL)
_LIKE_A_LIST = re.compile(r"""(array\()?\[\s*['"{].*\](, dtype=\S+\))?""", re.DOTALL)
_URL = re.compile(r"https?://\S+", re.IGNORECASE)
# The start of a line in a file with no header: 1.jpg#0, 1.jpg#en#0, "1.jpg:" or 1.jpg alone.
_TOKEN_KEY = re.compile(r"([^\t#]+?)(?:#\w+)*#\d+[\t ]")
_NAME_KEY = re.compile(
    r"(\S+?\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif))(?::\s*|\s+)(?=[^\s,;|])", re.I
)
_ID_KEY = re.compile(r"([\w./-]*\d[\w./-]*)\t(?=[^\t]*\w \w[^\t]*$)")


@dataclass(frozen=True)
class Wanted:
    """The roles to look for, those that must be there, and what the user said of the file."""

    roles: Sequence[str] = ROLES
    required: Sequence[str] = ("image", "text")
    named: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None

    def columns(self, names: Sequence[str], place: str) -> dict[str, list[str]]:
        found = assign(names, self.named, self.roles, place)
        for role in (role for role in self.required if role not in found):
            has = ", ".join(repr(name[:40]) for name in names[:20])
            raise InputError(
                f"{place}: no column is known to hold the {role}. There are {has}. "
                f"{how_to_name(role)} {USE_A_READER}"
            )
        return found


def _listed(cell: Any, place: str) -> Any:
    """Return the list that a cell spells, or else the cell."""
    if not isinstance(cell, str) or not cell.startswith(("[", "(", "array([")):
        return cell
    with suppress(InputError):
        if isinstance(items := parse_json(cell, place), list) and _LIKE_A_LIST.fullmatch(cell):
            return items
    with (
        suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError),
        warnings.catch_warnings(action="ignore"),
    ):
        if _SEQUENCE.fullmatch(cell):
            return [ast.literal_eval(item) for item in re.findall(_STRING, cell)]
        if cell.startswith("[{"):
            return ast.literal_eval(re.sub(r"}\s+{", "}, {", cell))
    if _LIKE_A_LIST.fullmatch(cell):
        raise InputError(
            f"{place}: the cell {cell[:60]!r} looks like a list, and is not a whole one of texts. "
            "Write it as JSON, or give each text a row."
        )
    return cell


def by_role(format_: str, records: Records, columns: dict[str, list[str]], **more: Any) -> Table:
    def rows() -> Iterator[Row]:
        for place, record in records:
            row = {role: record.get(names[0]) for role, names in columns.items()}
            row |= {role: _listed(row[role], place) for role in ("text", "answer") if role in row}
            if len(columns["text"]) > 1:
                row["text"] = [text for name in columns["text"] if (text := record.get(name))]
            yield place, row

    return Table(format_, rows(), frozenset(columns), columns, **more)


def from_records(format_: str, origin: str, records: Records, wanted: Wanted) -> Table:
    rest = iter(records)
    if not (first := list(itertools.islice(rest, 1000))):
        raise InputError(
            f"{origin}: holds no record. Check that it is the right file. {USE_A_READER}"
        )
    names = list(dict.fromkeys(name for _, record in first for name in record))
    return by_role(format_, itertools.chain(first, rest), wanted.columns(names, origin))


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
        yield (
            place,
            {"image": picture if named else re.sub(r"(#\w+)*#\d+$", "", picture), "text": text},
        )


def _keyed_lines(document: Document, key: re.Pattern[str]) -> Iterator[Row]:
    """Lines on which a space or a colon follows the image's name."""
    for place, line in document.lines():
        found = key.match(f"{line} ")
        image, text = (found[1], line[found.end() :]) if found else (line.rstrip(":"), "")
        yield place, {"image": image, "text": text}


def token_file(document: Document) -> Table:
    """Each line has an image's name or id, and then a caption."""
    _, line = next(document.lines(), ("", ""))
    key = _TOKEN_KEY.match(line) or _NAME_KEY.match(line) or re.match(r"([^\s:]+):?\s", line)
    if not key or "\t" in line[: key.end()]:
        return Table("flickr_token", _tab_pairs(document, picture_first=True))
    return Table("flickr_token", _keyed_lines(document, key.re))


def _without_header(document: Document, wanted: Wanted) -> Table | None:
    """Two columns need no header where one of them names image files or URLs."""
    _, line = next(document.lines(), ("", ""))
    if wanted.named or len(wanted.required) > 2:
        return None
    if (key := _TOKEN_KEY.match(line)) and ("\t" in key[0] or not re.search("[,;|]", key[0])):
        return token_file(document)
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
    return (
        token_file(document)
        if _ID_KEY.match(line)
        or (_NAME_KEY.match(line) and "\t" not in line and not re.search("[,;|]", line.split()[0]))
        else None
    )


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


def _known(names: list[str], wanted: Wanted) -> int:
    is_data = any(map(_names_a_picture, names))
    return 0 if is_data or len(names) < 2 else known_columns(names, wanted.named)


def has_header(document: Document, wanted: Wanted) -> bool:
    header = find_header(document, partial(_known, wanted=wanted))
    return header is not None and _known(header.names, wanted) == 2


def delimited(document: Document, wanted: Wanted) -> Table:
    header = find_header(document, known := partial(_known, wanted=wanted))
    if not header or known(header.names) < 2:
        if table := _without_header(document, wanted):
            return table
        header = header or find_header(document, lambda names: min(2, sum(map(bool, names))) // 2)
    if not header or any(map(_names_a_picture, header.names)):
        raise InputError(
            f"{document.name}: there is no header. Start with a line that names the columns, such "
            f"as `image,caption`. {USE_A_READER}"
        )
    return _with_header(document, header, wanted)
