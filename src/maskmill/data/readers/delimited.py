"""Read CSV, TSV and similar files, as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from maskmill import limits
from maskmill.data.readers.documents import Document
from maskmill.errors import InputError

DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 30  # A title or notes may come before the header.
csv.field_size_limit(limits.LINE_CHARACTERS)


def plain_name(column: str) -> str:
    """Return a name in snake case: `Image Path`, `imagePath` and `image-path` give image_path."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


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


def read_rows(
    document: Document, header: Header, open_ended: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """Yield (place, stripped cells) for each row that is not empty. A row may lack its last cells.

    open_ended: the last column is free text, so any extra delimiter in a row is part of that text.
    """
    names = list(header.names)
    while names and not names[-1]:
        names.pop()
    width = len(names)
    separator = f"{header.delimiter} " if header.padded else header.delimiter
    for line, raw_cells in _raw_rows(document, header, _is_quoted(document, header)):
        place = f"{document.name}, line {line}"
        while raw_cells and not raw_cells[-1].strip():
            raw_cells.pop()
        if len(raw_cells) > width:
            if not open_ended:
                raise InputError(
                    f"{place}: {len(raw_cells)} cells under {width} columns. Put quotes around any "
                    f"cell that holds {header.delimiter!r}."
                )
            raw_cells[width - 1 :] = [separator.join(raw_cells[width - 1 :])]
        cells = [cell.strip() for cell in raw_cells]
        # Files that were joined end to end repeat their header, perhaps with a byte order mark.
        if cells and [cells[0].lstrip("\ufeff"), *cells[1:]] != names:
            yield place, cells
