"""A file on disk or inside an archive, read as text or JSON without holding it in memory."""

import codecs
import gzip
import io
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from maskmill import limits
from maskmill.errors import InputError
from maskmill.files import read_text
from maskmill.parsing import (
    SAY_ENCODING,
    NestingGuard,
    check_line,
    decode,
    encoding_of,
    lines,
    parse_json,
    undecodable,
)

# What a damaged or encrypted archive raises, when it is opened or while it is read.
DAMAGED = (
    *(EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile),
    NotImplementedError,
)
_PIECE = 1 << 20
_CONTINUATION = re.compile(rb"[\x80-\xbf]*")  # of a character in UTF-8


def is_web_page(start: bytes) -> bool:
    opening = rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|h1|title|\?xml|error)"
    return bool(re.match(opening, start, re.IGNORECASE))


class _Utf8:
    """The JSON parser takes UTF-8 alone."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._guard = text, NestingGuard(name)

    def read(self, size: int) -> bytes:
        self._guard.check(piece := self._text.read(size).encode())
        return piece


@dataclass(frozen=True)
class Document:
    name: str  # for messages; it ends with the file's own name
    open: Callable[[], IO[bytes]]
    given_encoding: str | None = None

    @classmethod
    def at(cls, path: Path, encoding: str | None = None) -> "Document":
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        return cls(str(path), lambda: opener(path, "rb"), encoding)

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.open() as file:
                yield file
        except DAMAGED as error:
            raise InputError(f"{self.name}: damaged or cut off ({error}). Get it again.") from None

    def start(self, size: int = 512) -> bytes:
        with self._bytes() as file:
            return file.read(size)

    @cached_property
    def encoding(self) -> str:
        if is_web_page(self.start()):
            raise InputError(f"{self.name}: this is a web page, not data. Get the file again.")
        if given := self.given_encoding:
            return "utf-8-sig" if codecs.lookup(given).name == "utf-8" else given
        return encoding_of(self._sample(), self.name)

    def _sample(self) -> bytes:
        """Return the first piece that is more than plain ASCII, ending with a whole character."""
        with self._bytes() as file:
            for piece in iter(lambda: file.read(_PIECE), b""):
                if not piece.isascii() or b"\0" in piece:
                    return piece + _CONTINUATION.match(file.read(3))[0] * (b"\0" not in piece)  # type: ignore[index]
        return b""

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        encoding = self.encoding
        try:
            with self._bytes() as file:
                yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            raise undecodable(error, self.name) from None
        except UnicodeError as error:
            raise InputError(f"{self.name}: not {encoding} ({error}). {SAY_ENCODING}") from None

    def raw_lines(self) -> Iterator[str]:
        """Every line, ending in \\n whatever the file has."""
        with self.text() as text:
            read = iter(lambda: text.readline(limits.LINE_CHARACTERS), "")
            for number, line in enumerate(read, start=1):
                check_line(line, self.name, number)
                if "\0" in line:
                    raise InputError(
                        f"{self.name}, line {number}: not text (it holds NUL bytes). {SAY_ENCODING}"
                    )
                yield line

    def lines(self) -> Iterator[tuple[str, str]]:
        """The lines that are not blank, stripped, each after its place for messages."""
        for number, line in enumerate(self.raw_lines(), start=1):
            if line := line.strip():
                yield f"{self.name}, line {number}", line

    def json_lines(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for place, line in self.lines():
            yield place, _record(place, parse_json(line.removeprefix("\ufeff"), place))

    def json(self, parser: str, *arguments: str) -> Iterator[Any]:
        """What one of ijson's parsers yields."""
        import ijson  # Here, so that a machine that only trains need not have it.

        with self.text() as text:
            try:
                yield from getattr(ijson, parser)(
                    _Utf8(text, self.name), *arguments, use_float=True
                )
            except ijson.JSONError as error:
                detail = error.args[0] if error.args else ""
                detail = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
                found = " ".join(str(detail).replace("(right here) ------^", "").split())
                raise InputError(
                    f"{self.name}: not valid JSON ({found}). Mend it there, or if it is cut off, "
                    "get it again."
                ) from None

    def records(self, under: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """The objects in the list at the top of the file, or in the one `under` a key."""
        items = self.json("items", f"{under}.item" if under else "item")
        for number, item in enumerate(items):
            place = f"{self.name}, {under or 'record '}[{number}]"
            yield place, _record(place, item)


def read_captions(path: Path) -> list[str]:
    """One caption per line. The path `-` is standard input."""
    if path.is_file():
        read = enumerate(map(str.strip, Document.at(path).raw_lines()), start=1)
        numbered = [(number, line) for number, line in read if line]
    else:  # A pipe can be read only once.
        is_stdin = path == Path("-")
        text = decode(sys.stdin.buffer.read(), "standard input") if is_stdin else read_text(path)
        numbered = list(lines(text))
    for number, line in numbered:
        check_line(line, str(path), number)
    if not numbered:
        raise InputError(f"{path}: there is no text. Give one caption per line.")
    return [line for _, line in numbered]


class _Record(dict[str, Any]):
    """A JSON object that says where it is when it lacks a key."""

    place: str

    def __missing__(self, key: str) -> Any:
        has = ", ".join(self) or "none"
        raise InputError(f"{self.place}: there is no key {key!r} (it has {has}). Add it.")


def _record(place: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected a JSON object, found {str(value)[:40]!r}. Mend it.")
    record = _Record(value)
    record.place = place
    return record


def inner_records(place: str, record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(record[key], list):
        raise InputError(f"{place}: {key} must be a list. Mend it.")
    return [_record(place, value) for value in record[key]]
