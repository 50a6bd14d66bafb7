"""Read a file, on disk or inside an archive, as text or JSON without holding it in memory."""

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

from maskmill.core import limits, parsing
from maskmill.core.errors import InputError
from maskmill.core.files import read_bytes
from maskmill.core.parsing import ENCODING_ADVICE, NestingGuard, decoding_error, parse_json

# A damaged or encrypted archive raises one of these, when it is opened or while it is read.
ARCHIVE_ERRORS = (
    EOFError,
    zlib.error,
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    NotImplementedError,
)
_SAMPLE_BYTES = 1 << 20  # the size of the chunk from which an encoding is detected


def is_web_page(start: bytes) -> bool:
    """Return whether a file's first bytes are HTML or XML, as a server's error page is."""
    opening = rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|h1|title|\?xml|error)"
    return bool(re.match(opening, start, re.IGNORECASE))


class _Utf8Reader:
    """Re-encodes text as UTF-8, the only encoding that ijson takes, and limits JSON's nesting."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._guard = NestingGuard(name)

    def read(self, size: int) -> bytes:
        chunk = self._text.read(size).encode()
        self._guard.check(chunk)
        return chunk


@dataclass(frozen=True)
class Document:
    """A text file that can be read any number of times. Each method opens it anew."""

    name: str  # for messages; it ends with the file's own name
    open: Callable[[], IO[bytes]]
    given_encoding: str | None = None  # the user's choice; None to detect the encoding

    @classmethod
    def at(cls, path: Path, encoding: str | None = None) -> "Document":
        """Return the document at `path`. A .gz file is decompressed as it is read."""
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        return cls(str(path), lambda: opener(path, "rb"), encoding)

    @contextmanager
    def _open_bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.open() as file:
                yield file
        except ARCHIVE_ERRORS as error:
            raise InputError(
                f"{self.name}: the file is damaged or cut off ({error}). Get it again."
            ) from None

    def start(self, size: int = 512) -> bytes:
        """Return the file's first `size` bytes."""
        with self._open_bytes() as file:
            return file.read(size)

    @cached_property
    def encoding(self) -> str:
        """Return the codec to read the file with. Raise InputError if the file is a web page."""
        if is_web_page(self.start()):
            raise InputError(f"{self.name}: this is a web page, not data. Get the file again.")
        given = self.given_encoding
        if given:
            return "utf-8-sig" if codecs.lookup(given).name == "utf-8" else given
        chunks = self._telling_chunks()
        encoding = parsing.encoding_of(next(chunks, b""), self.name)
        if encoding == "cp1252":  # Any bytes decode so, also UTF-8 that comes after a damaged byte.
            for chunk in chunks:
                parsing.require_windows_1252(chunk, self.name)
        return encoding

    def _telling_chunks(self) -> Iterator[bytes]:
        """Yield the chunks that are more than plain ASCII, each ending with a whole character."""
        with self._open_bytes() as file:
            while chunk := file.read(_SAMPLE_BYTES):
                if b"\0" in chunk:  # as in UTF-16
                    yield chunk
                elif not chunk.isascii():
                    yield chunk + file.readline(limits.LINE_CHARACTERS)

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Open the file as text. Bytes that do not decode raise InputError."""
        encoding = self.encoding
        try:
            with self._open_bytes() as file:
                yield io.TextIOWrapper(file, encoding)
        except UnicodeDecodeError as error:
            raise decoding_error(error, self.name) from None
        except UnicodeError as error:
            raise InputError(f"{self.name}: not {encoding} ({error}). {ENCODING_ADVICE}") from None

    def raw_lines(self) -> Iterator[str]:
        """Yield every line unstripped, with \\n for whatever line end the file has."""
        with self.text() as text:
            limited_lines = iter(lambda: text.readline(limits.LINE_CHARACTERS), "")
            for number, line in enumerate(limited_lines, start=1):
                if len(line) >= limits.LINE_CHARACTERS:
                    raise InputError(
                        f"{self.name}, line {number}: over the limit of "
                        f"{limits.LINE_CHARACTERS:,} characters. Put one record on each line."
                    )
                if "\0" in line:
                    raise InputError(
                        f"{self.name}, line {number}: not text (it holds NUL bytes). "
                        f"{ENCODING_ADVICE}"
                    )
                yield line

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield (place, stripped line) for each line that is not blank."""
        for number, raw_line in enumerate(self.raw_lines(), start=1):
            line = raw_line.strip()
            if line:
                yield f"{self.name}, line {number}", line

    def json_lines(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (place, object) for each line of a JSON Lines file."""
        for place, line in self.lines():
            yield place, _as_record(place, parse_json(line.removeprefix("\ufeff"), place))

    def json(self, parser: str, *arguments: str, several: bool = False) -> Iterator[Any]:
        """Stream the file through the ijson function named `parser`: parse, items or kvitems.

        several: allow JSON values one after another.
        """
        import ijson  # It is imported here so that a machine that only trains need not have it.

        with self.text() as text:
            try:
                yield from getattr(ijson, parser)(
                    _Utf8Reader(text, self.name),
                    *arguments,
                    use_float=True,
                    multiple_values=several,
                )
            except ijson.JSONError as error:
                detail = error.args[0] if error.args else ""
                if isinstance(detail, bytes):
                    detail = detail.decode(errors="replace")
                reason = " ".join(str(detail).replace("(right here) ------^", "").split())
                raise InputError(
                    f"{self.name}: not valid JSON ({reason}). Fix the file there, or if it is cut "
                    "off, get it again."
                ) from None

    def json_sequence(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (place, object) for objects that follow each other, on any number of lines each."""
        for number, item in enumerate(self.json("items", "", several=True)):
            place = f"{self.name}, record [{number}]"
            yield place, _as_record(place, item)

    def records(self, under: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (place, object) from the file's top-level list, or from the list `under` a key."""
        items = self.json("items", f"{under}.item" if under else "item")
        for number, item in enumerate(items):
            place = f"{self.name}, {under or 'record '}[{number}]"
            yield place, _as_record(place, item)


def read_captions(path: Path) -> Iterator[str]:
    """Yield one caption per line, skipping blank lines. The path `-` is standard input."""
    document = Document.at(path)
    if not path.is_file():  # A pipe can be read only once, and a Document opens its file again.
        is_stdin = path == Path("-")
        content = sys.stdin.buffer.read() if is_stdin else read_bytes(path)
        document = Document(
            "standard input" if is_stdin else str(path), lambda: io.BytesIO(content)
        )
    captions = filter(None, map(str.strip, document.raw_lines()))
    if not (first := next(captions, None)):
        raise InputError(f"{path}: there is no text. Give one caption per line.")
    yield first
    yield from captions


class _JsonRecord(dict[str, Any]):
    """A JSON object. A missing key raises an InputError that names the object's place."""

    place: str

    def __missing__(self, key: str) -> Any:
        keys = ", ".join(self) or "none"
        raise InputError(f"{self.place}: there is no key {key!r} (it has {keys}). Add it.")


def _as_record(place: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected a JSON object, found {str(value)[:40]!r}. Fix it.")
    record = _JsonRecord(value)
    record.place = place
    return record


def inner_records(place: str, record: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return `record[key]`, after checking that it is a list of JSON objects."""
    if not isinstance(record[key], list):
        raise InputError(f"{place}: {key} must be a list. Fix it.")
    return [_as_record(place, value) for value in record[key]]
