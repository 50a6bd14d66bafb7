"""Read the formats that have columns: CSV and similar text files, and JSON records."""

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
from maskmill.data.readers.columns import ROLES, assign_columns, count_basic_columns, how_to_name
from maskmill.data.readers.delimited import DELIMITERS, Header, find_header, read_rows
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import USE_A_READER, PlacedRow, Table
from maskmill.errors import InputError
from maskmill.parsing import parse_json

Records = Iterable[tuple[str, Mapping[str, Any]]]  # (place, cells by column name)
# _SEQUENCE matches a list, a tuple or an array of texts, as pandas writes it into a cell.
# An array has no commas.
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = rf"(?:np\.str_\({_STRING}\)|{_STRING})"
_SEQUENCE = re.compile(rf"\[\s*(?:{_ITEM}[\s,]*+)*+\]|\((?:{_ITEM},\s*)++{_ITEM}?\)", re.DOTALL)
_LIKE_A_LIST = re.compile(r"""(array\()?\[\s*['"{].*\](, dtype=\S+\))?""", re.DOTALL)
_URL = re.compile(r"https?://\S+", re.IGNORECASE)
# These match the key that starts each line of a file with no header. Group 1 is the image.
_TOKEN_KEY = re.compile(r"([^\t#]+?)(?:#\w+)*#\d+[\t ]")  # 1.jpg#0 or 1.jpg#en#0
_NAME_KEY = re.compile(  # "1.jpg:" or 1.jpg alone
    r"(\S+?\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif))(?::\s*|\s+)(?=[^\s,;|])", re.I
)
_ID_KEY = re.compile(r"([\w./-]*\d[\w./-]*)\t(?=[^\t]*\w \w[^\t]*$)")  # an id, a tab, some words


@dataclass(frozen=True)
class Wanted:
    """The roles to look for in a table, and what the user has said about the file."""

    roles: Sequence[str] = ROLES
    required: Sequence[str] = ("image", "text")  # the roles that must have a column
    named: Mapping[str, str] = field(default_factory=dict)  # role -> the user's choice of column
    encoding: str | None = None

    def columns(self, names: Sequence[str], place: str) -> dict[str, list[str]]:
        """Return the column names of each role. Raise InputError if a required role has none."""
        columns = assign_columns(names, self.named, self.roles, place)
        for role in self.required:
            if role not in columns:
                listed = ", ".join(repr(name[:40]) for name in names[:20])
                raise InputError(
                    f"{place}: no column is known to hold the {role}. There are {listed}. "
                    f"{how_to_name(role)} {USE_A_READER}"
                )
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


def table_by_role(
    format_: str, records: Records, columns: dict[str, list[str]], **table_fields: Any
) -> Table:
    """Return a table whose rows are `records`, keyed by role in place of column name.

    columns: the column names of each role. Several columns of text become one list of texts.
    """

    def rows() -> Iterator[PlacedRow]:
        for place, record in records:
            row = {role: record.get(names[0]) for role, names in columns.items()}
            for role in ("text", "answer"):
                if role in row:
                    row[role] = _parse_list_cell(row[role], place)
            if len(columns["text"]) > 1:
                row["text"] = [record[name] for name in columns["text"] if record.get(name)]
            yield place, row

    return Table(format_, rows(), frozenset(columns), columns, **table_fields)


def from_records(format_: str, origin: str, records: Records, wanted: Wanted) -> Table:
    """Return a table whose columns are the keys of the first 1,000 records.

    origin: the records' file, for messages.
    """
    rest = iter(records)
    first = list(itertools.islice(rest, 1000))
    if not first:
        raise InputError(
            f"{origin}: holds no record. Check that it is the right file. {USE_A_READER}"
        )
    names = list(dict.fromkeys(name for _, record in first for name in record))
    return table_by_role(format_, itertools.chain(first, rest), wanted.columns(names, origin))


def _is_image_or_url(cell: str) -> bool:
    return is_image(cell.strip(' "')) or bool(_URL.fullmatch(cell.strip()))


def _unquoted(cell: str) -> str:
    """Remove a spreadsheet's quoting from a cell, if it has any."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _tab_pairs(document: Document, image_first: bool) -> Iterator[PlacedRow]:
    """Read lines with a tab between image and caption, in which a stray quote is just text.

    Flickr's token files have the image first, and Conceptual Captions 3M has the caption first.
    """
    for place, line in document.lines():
        if image_first:
            image, _, text = line.partition("\t")
        else:
            text, _, image = line.rpartition("\t")
        image = _unquoted(image)
        text = _unquoted(text)
        if not (is_image(image) or _URL.fullmatch(image)):
            image = re.sub(r"(#\w+)*#\d+$", "", image)  # Drop the caption's number in 1.jpg#0.
        yield place, {"image": image, "text": text}


def _keyed_lines(document: Document, key: re.Pattern[str]) -> Iterator[PlacedRow]:
    """Read lines on which a space or a colon follows the image's name, which `key` matches."""
    for place, line in document.lines():
        match = key.match(f"{line} ")
        if match:
            yield place, {"image": match[1], "text": line[match.end() :]}
        else:
            yield place, {"image": line.rstrip(":"), "text": ""}


def open_token_file(document: Document) -> Table:
    """Open a file with no header, whose lines have an image's name or id and then a caption."""
    _, line = next(document.lines(), ("", ""))
    key = _TOKEN_KEY.match(line) or _NAME_KEY.match(line) or re.match(r"([^\s:]+):?\s", line)
    if not key or "\t" in line[: key.end()]:
        return Table("flickr_token", _tab_pairs(document, image_first=True))
    return Table("flickr_token", _keyed_lines(document, key.re))


def _has_two_columns(document: Document, delimiter: str) -> bool:
    """Return whether one of the first 100 lines clearly has nothing but an image and a caption.

    If none has, there may be a third column, which would be read as the end of each caption.
    """
    top_lines = [line for _, line in itertools.islice(document.lines(), 100)]
    for line in top_lines:
        rest = line.partition(delimiter)[2]
        if delimiter not in rest:
            return True
        if rest.strip().startswith('"') and rest.endswith('"'):
            return True
    return False


def _open_without_header(document: Document, wanted: Wanted) -> Table | None:
    """Open a file of two columns, one of which names images. Return None for any other file."""
    _, line = next(document.lines(), ("", ""))
    if wanted.named or len(wanted.required) > 2:
        return None
    key = _TOKEN_KEY.match(line)
    if key and ("\t" in key[0] or not re.search("[,;|]", key[0])):
        return open_token_file(document)
    if line.count("\t") == 1:
        is_url = [bool(_URL.fullmatch(_unquoted(cell))) for cell in line.split("\t")]
        if any(is_url):
            return Table("url_list", _tab_pairs(document, image_first=is_url[0]))
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in line]
    for delimiter in sorted(delimiters, key=line.index):
        first_cell, _, rest = line.partition(delimiter)
        if _is_image_or_url(first_cell) and _has_two_columns(document, delimiter):
            header = Header(["image", "text"], 0, delimiter, padded=rest.startswith(" "))
            return _open_with_header(document, header, wanted)
    if _ID_KEY.match(line):
        return open_token_file(document)
    if _NAME_KEY.match(line) and "\t" not in line and not re.search("[,;|]", line.split()[0]):
        return open_token_file(document)
    return None


def _delimited_records(document: Document, header: Header, open_ended: bool) -> Records:
    """Yield (place, cells by column name). Refuse a cell whose open quote took in later rows."""
    row_in_cell = re.compile(rf"\n[^\n]*\.(jpe?g|png|webp){re.escape(header.delimiter)}", re.I)
    is_kaggle_flickr30k = header.names == ["image_name", "comment_number", "comment"]
    for place, cells in read_rows(document, header, open_ended):
        if is_kaggle_flickr30k and len(cells) == 2:  # One row of that file lacks its second bar.
            cells[1:] = cells[1].split(maxsplit=1)
        if any("\n" in cell and row_in_cell.search(cell) for cell in cells):
            raise InputError(
                f"{place}: a quote opens here and takes in the rows below. Close it, or double it."
            )
        yield place, dict(zip(header.names, cells, strict=False))


def _open_with_header(document: Document, header: Header, wanted: Wanted) -> Table:
    names = [name for name in header.names if name]
    columns = wanted.columns(names, f"{document.name}, line {header.line}")
    records = _delimited_records(document, header, open_ended=columns["text"] == names[-1:])
    return table_by_role("tsv" if header.delimiter == "\t" else "csv", records, columns)


def _header_score(names: list[str], wanted: Wanted) -> int:
    """Return 2 if the cells name an image column and a text column, 1 for one of them, else 0."""
    is_data = any(map(_is_image_or_url, names))
    return 0 if is_data or len(names) < 2 else count_basic_columns(names, wanted.named)


def _any_header_score(names: list[str]) -> int:
    """Return 1 if at least two cells are filled, so that the line could be a header, else 0."""
    filled = [name for name in names if name]
    return 1 if len(filled) >= 2 else 0


def has_header(document: Document, wanted: Wanted) -> bool:
    """Return whether a line near the top names both an image column and a text column."""
    header = find_header(document, partial(_header_score, wanted=wanted))
    return header is not None and _header_score(header.names, wanted) == 2


def open_delimited(document: Document, wanted: Wanted) -> Table:
    """Open a CSV or similar file, detecting its delimiter and its header, which it may lack."""
    header = find_header(document, partial(_header_score, wanted=wanted))
    if not header or _header_score(header.names, wanted) < 2:
        table = _open_without_header(document, wanted)
        if table:
            return table
        # Even a header of unknown names lets the error message list the columns.
        header = header or find_header(document, _any_header_score)
    if not header or any(map(_is_image_or_url, header.names)):
        raise InputError(
            f"{document.name}: there is no header. Start with a line that names the columns, such "
            f"as `image,caption`. {USE_A_READER}"
        )
    return _open_with_header(document, header, wanted)
