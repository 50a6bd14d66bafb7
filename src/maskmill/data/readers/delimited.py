"""Read CSV, TSV and similar files, as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from maskmill.core import limits
from maskmill.core.errors import InputError
from maskmill.data.readers.archives import is_image
from maskmill.data.readers.columns import (
    Records,
    Wanted,
    from_records,
)
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import USE_A_READER, PlacedRow, Table
from maskmill.data.readers.splits import is_held_out

DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 30  # A title or notes may come before the header.
UNQUOTED_COMMAS = "unquoted_commas"  # the word in `accept` that joins surplus cells to a caption
_URL = re.compile(r"https?://\S+", re.IGNORECASE)
# These match the key that starts each line of a file with no header. Group 1 is the image.
_TOKEN_KEY = re.compile(r"([^\t#]+?)(?:#\w+)*#\d+[\t ]")  # 1.jpg#0 or 1.jpg#en#0
_NAME_KEY = re.compile(  # "1.jpg:" or 1.jpg alone
    r"(\S+?\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif))(?::\s*|\s+)(?=[^\s,;|])", re.I
)
_ID_KEY = re.compile(r"([\w./-]*\d[\w./-]*)\t(?=[^\t]*\w \w[^\t]*$)")  # an id, a tab, some words
csv.field_size_limit(limits.LINE_CHARACTERS)


@dataclass(frozen=True)
class Header:
    """A table's column names, and how its cells are separated."""

    names: list[str]
    line: int  # the header's line number, from 1; 0 if the file has no header line
    delimiter: str
    padded: bool  # A space follows each delimiter.


class _UnclosedQuoteError(InputError):
    """A cell opens with a quote that does not close at the cell's end."""


def find_header(document: Document, score: Callable[[list[str]], int]) -> Header | None:
    """Return the line near the top that looks most like a header, trying every delimiter.

    score: rates a line's cells, for example by counting known column names. The first line with
        the highest score wins. If every score is 0, there is no header and the result is None.
    """
    best = None
    best_score = 0
    top_lines = list(itertools.islice(document.raw_lines(), _HEADER_SEARCH_LINES))
    for number, line in enumerate(top_lines, start=1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            line_score = score(names)
            if line_score > best_score:
                padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                best = Header(names, number, delimiter, padded)
                best_score = line_score
    return best


def _raw_rows(document: Document, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield (number of its first line, cells) for each row below the header."""
    reader = csv.reader(
        itertools.islice(document.raw_lines(), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
        strict=True,
    )
    first_line = header.line + 1
    try:
        for cells in reader:
            yield first_line, cells
            first_line = header.line + reader.line_num + 1
    except csv.Error:
        raise _UnclosedQuoteError(
            f"{document.name}, line {first_line}: a cell opens with a quote that does not close at "
            'its end. Put the whole cell in quotes, and double those inside it: """Hi"" he said".'
        ) from None


def _is_quoted(document: Document, header: Header) -> bool:
    """Return whether quotes enclose cells in this file, or are ordinary text.

    Spreadsheets quote tab-separated cells, and scripts do not. So a file with tabs or bars counts
    as quoted only if all of it parses that way.
    """
    if header.delimiter in ",;":
        return True
    try:
        for _ in _raw_rows(document, header, quoted=True):
            pass
    except _UnclosedQuoteError:
        return False
    return True


def _surplus_error(place: str, problem: str, delimiter: str, can_join: bool) -> InputError:
    joining = (
        f" If the caption always runs to the end of the line, set `accept: [{UNQUOTED_COMMAS}]` on "
        f"the data set (or --accept {UNQUOTED_COMMAS})."
    )
    return InputError(
        f"{place}: {problem}. Name every column in a header, and put quotes around any cell that "
        f"holds {delimiter!r}.{joining if can_join else ''}"
    )


def read_rows(
    document: Document, header: Header, ends_in_text: bool = False, join: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """Yield (place, stripped cells) for each row that is not empty. A row may lack its last cells.

    ends_in_text: the last named column is free text. With `join`, surplus cells are part of it.
    Otherwise they are refused, as they may be a column of their own. Only cells under an unnamed
    last column are ignored, in a file whose rows all have the header's length, as a sheet's do.
    """
    names = list(header.names)
    while names and not names[-1]:
        names.pop()
    width = len(names)
    separator = f"{header.delimiter} " if header.padded else header.delimiter
    can_join = ends_in_text and width == len(header.names)
    is_ragged = False
    first_surplus = None
    for line, cells in _raw_rows(document, header, _is_quoted(document, header)):
        place = f"{document.name}, line {line}"
        length = len(cells)
        while cells and not cells[-1].strip():
            cells.pop()
        is_ragged |= len(cells) > 1 and length != len(header.names)
        # In `a.jpg,A dog, running,` under three columns, a comma has pushed out an empty last cell.
        # Where rows leave out their last cell, the second half of a caption may fill it.
        is_shifted = length >= len(header.names) and any(cell[:1] == " " for cell in cells[2:])
        unnamed = (cell for name, cell in zip(header.names, cells, strict=False) if not name)
        if "split" not in map(str.lower, names) and any(map(is_held_out, unnamed)):
            raise InputError(f"{place}: a column with no name holds a split. Name it `split`.")
        if len(cells) > width and can_join and join:
            cells[width - 1 :] = [separator.join(cells[width - 1 :])]
        elif len(cells) > width or is_shifted:
            problem = f"{length} cells under {width} columns"
            if length <= width:
                problem = "a cell starts with a space, as if it were the rest of the one before"
            first_surplus = first_surplus or (place, problem)
        if first_surplus and is_ragged:
            raise _surplus_error(*first_surplus, header.delimiter, can_join)
        cells = [cell.strip() for cell in cells[:width]]
        # Files that were joined end to end repeat their header, perhaps with a byte order mark.
        if cells and [cells[0].lstrip("\ufeff"), *cells[1:]] != names:
            yield place, cells


def _is_image_or_url(cell: str) -> bool:
    return is_image(cell.strip(' "')) or bool(_URL.fullmatch(cell.strip()))


def _unquoted(cell: str) -> str:
    """Remove a spreadsheet's quoting from a cell, if it has any."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _caption(cell: str, place: str, wanted: Wanted) -> str:
    """Return the caption of a line with no header, and refuse one with a further column in it."""
    text = _unquoted(cell)
    if text == cell and "\t" in text.strip() and UNQUOTED_COMMAS not in wanted.accept:
        raise _surplus_error(place, "over two cells, and no header", "\t", can_join=True)
    return text


def _tab_pairs(document: Document, wanted: Wanted, image_first: bool) -> Iterator[PlacedRow]:
    """Read lines with a tab between image and caption, in which a stray quote is just text.

    Flickr's token files have the image first, and Conceptual Captions 3M has the caption first.
    """
    for place, line in document.lines():
        if image_first:
            image, _, text = line.partition("\t")
        else:
            text, _, image = line.rpartition("\t")
        image = _unquoted(image)
        if not (is_image(image) or _URL.fullmatch(image)):
            image = re.sub(r"(#\w+)*#\d+$", "", image)  # Drop the caption's number in 1.jpg#0.
        yield place, {"image": image, "text": _caption(text, place, wanted)}


def _keyed_lines(document: Document, wanted: Wanted, key: re.Pattern[str]) -> Iterator[PlacedRow]:
    """Read lines on which a space or a colon follows the image's name, which `key` matches."""
    for place, line in document.lines():
        match = key.match(f"{line} ")
        if match:
            text = line[match.end() :]
            _caption(text, place, wanted)
            yield place, {"image": match[1], "text": text}
        else:
            yield place, {"image": line.rstrip(":"), "text": ""}


def open_token_file(document: Document, wanted: Wanted) -> Table:
    """Open a file with no header, whose lines have an image's name or id and then a caption."""
    _, line = next(document.lines(), ("", ""))
    key = _TOKEN_KEY.match(line) or _NAME_KEY.match(line) or re.match(r"([^\s:]+):?\s", line)
    if not key or "\t" in line[: key.end()]:
        return Table("flickr_token", _tab_pairs(document, wanted, image_first=True))
    return Table("flickr_token", _keyed_lines(document, wanted, key.re))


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
        return open_token_file(document, wanted)
    if line.count("\t") == 1:
        is_url = [bool(_URL.fullmatch(_unquoted(cell))) for cell in line.split("\t")]
        if any(is_url):
            return Table("url_list", _tab_pairs(document, wanted, image_first=is_url[0]))
    delimiters = [delimiter for delimiter in DELIMITERS if delimiter in line]
    for delimiter in sorted(delimiters, key=line.index):
        first_cell, _, rest = line.partition(delimiter)
        if _is_image_or_url(first_cell) and _has_two_columns(document, delimiter):
            header = Header(list(wanted.required), 0, delimiter, padded=rest.startswith(" "))
            return _open_with_header(document, header, wanted)
    if _ID_KEY.match(line):
        return open_token_file(document, wanted)
    if _NAME_KEY.match(line) and "\t" not in line and not re.search("[,;|]", line.split()[0]):
        return open_token_file(document, wanted)
    return None


def _open_with_header(document: Document, header: Header, wanted: Wanted) -> Table:
    names = [name for name in header.names if name]
    origin = f"{document.name}, line {header.line}"
    ends_in_text = wanted.columns(names, origin)[wanted.required[1]] == names[-1:]
    row_in_cell = re.compile(rf"\n[^\n]*\.(jpe?g|png|webp){re.escape(header.delimiter)}", re.I)

    def records() -> Records:
        join = UNQUOTED_COMMAS in wanted.accept
        for place, cells in read_rows(document, header, ends_in_text, join):
            if any("\n" in cell and row_in_cell.search(cell) for cell in cells):
                raise InputError(
                    f"{place}: a quote opens here and takes in the rows below. Close it, or double "
                    "it."
                )
            yield place, dict(zip(header.names, cells, strict=False))

    format_ = "tsv" if header.delimiter == "\t" else "csv"
    return from_records(format_, origin, records(), wanted, names)


def _header_score(names: list[str], wanted: Wanted) -> int:
    """Return 2 if the cells name an image column and a text column, 1 for one of them, else 0."""
    is_data = any(map(_is_image_or_url, names))
    return 0 if is_data or len(names) < 2 else wanted.count_basic(names)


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
