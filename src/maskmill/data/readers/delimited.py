"""CSV and its kin, as people and spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from maskmill import limits
from maskmill.data.readers.documents import Document
from maskmill.errors import InputError

DELIMITERS = ",\t;|"
_LINES_ABOVE_A_HEADER = 30
csv.field_size_limit(limits.LINE_CHARACTERS)


def plain_name(column: str) -> str:
    """`Image Path`, `imagePath` and `image-path` are all image_path."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column)
    return re.sub(r"[\W_]+", "_", spaced).strip("_").lower()


@dataclass(frozen=True)
class Header:
    names: list[str]
    line: int
    delimiter: str
    padded: bool  # a space follows each delimiter


def find_header(document: Document, known: Callable[[list[str]], int]) -> Header | None:
    """The line near the top in which `known` counts the most column names, if any."""
    best, most = None, 0
    top = itertools.islice(document.raw_lines(), _LINES_ABOVE_A_HEADER)
    for (number, line), delimiter in itertools.product(enumerate(top, start=1), DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        names = [cell.strip() for cell in cells]
        if (count := known(names)) > most:
            padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            best, most = Header(names, number, delimiter, padded), count
    return best


def _records(document: Document, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        itertools.islice(document.raw_lines(), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
        strict=True,
    )
    first = header.line + 1
    try:
        for cells in reader:
            yield first, cells
            first = header.line + reader.line_num + 1
    except csv.Error:
        raise _Quotes(
            f"{document.name}, line {first}: a cell opens with a quote that does not close at its "
            'end. Put the whole cell in quotes, and double those inside it: """Hi"" he said".'
        ) from None


class _Quotes(InputError):
    pass


def _is_quoted(document: Document, header: Header) -> bool:
    """Spreadsheets quote tab-separated cells, and scripts do not: there a quote is just text."""
    if header.delimiter in ",;":
        return True
    try:
        for _ in _records(document, header, quoted=True):
            pass
    except _Quotes:
        return False
    return True


def read_rows(
    document: Document, header: Header, open_ended: bool = False
) -> Iterator[tuple[str, list[str]]]:
    """(place, stripped cells) of each row that is not empty. A row may be short.

    open_ended: the last column is free text, so a further delimiter in a row belongs to it.
    """
    names = list(itertools.dropwhile(lambda name: not name, reversed(header.names)))[::-1]
    width = len(names)
    for line, raw in _records(document, header, _is_quoted(document, header)):
        place = f"{document.name}, line {line}"
        while raw and not raw[-1].strip():
            raw.pop()
        if len(raw) > width:
            if not open_ended:
                raise InputError(
                    f"{place}: {len(raw)} cells under {width} columns. Put quotes around any "
                    f"cell that holds {header.delimiter!r}."
                )
            raw[width - 1 :] = [(header.delimiter + " " * header.padded).join(raw[width - 1 :])]
        cells = [cell.strip() for cell in raw]
        # Files that were joined end to end repeat their header.
        if cells and [cells[0].lstrip("\ufeff"), *cells[1:]] != names:
            yield place, cells
