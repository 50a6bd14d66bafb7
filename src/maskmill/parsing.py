"""From bytes to text, and from text to JSON."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from maskmill import limits
from maskmill.errors import InputError, warn

SAY_ENCODING = (
    "Save it as UTF-8. For a data set you can instead give its `encoding` in the study, or "
    "--encoding to `maskmill data check`, such as cp1251 or shift_jis."
)
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_STRUCTURE = bytes(set(range(256)) - {*_STEPS, ord('"')})


def encoding_of(content: bytes, where: str) -> str:
    """Return the codec for a user's file: UTF-8, UTF-16 or Windows-1252."""
    from charset_normalizer import from_bytes  # A machine that only trains need not have it.

    # Given the choice, the library would take some short texts for UTF-16 without its mark.
    codecs = ["utf_16", "utf_16_le"] if b"\0" in content else ["utf_8", "cp1252", "utf_16"]
    matches = from_bytes(content, threshold=0.5, cp_isolation=codecs, preemptive_behaviour=False)
    fitting = [codec for match in matches for codec in match.could_be_from_charset]
    if not fitting:
        raise InputError(f"{where}: not text in UTF-8, UTF-16 or Windows-1252. {SAY_ENCODING}")
    if (codec := min(fitting, key=codecs.index)) == "cp1252":
        warn(f"{where}: not UTF-8, so it is read as Windows-1252. Is that wrong? {SAY_ENCODING}")
    return "utf-8-sig" if codec == "utf_8" else codec


def check_encoding(name: str) -> str:
    try:
        b" ".decode(name, "ignore")
    except (LookupError, ValueError):
        raise InputError(
            f"{name!r} is not an encoding. Use one of Python's, such as utf-8, cp1251 or shift_jis."
        ) from None
    return name


def undecodable(error: UnicodeDecodeError, where: str) -> InputError:
    before = error.object[: error.start][-40:].decode(error.encoding, "ignore")
    return InputError(
        f"{where}: the bytes after {before!r} are not {error.encoding}. {SAY_ENCODING}"
    )


def decode(content: bytes, where: str, encoding: str | None = None) -> str:
    """Return text as editors save it, with \\n line ends."""
    try:
        text = content.decode(encoding or encoding_of(content, where))
    except UnicodeDecodeError as error:
        raise undecodable(error, where) from None
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def check_line(line: str, where: str, number: int) -> None:
    if len(line) >= limits.LINE_CHARACTERS:
        raise InputError(
            f"{where}, line {number}: over the limit of {limits.LINE_CHARACTERS:,} characters. "
            "Put one record on each line."
        )


def lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only \\n ends a line."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield number, line.strip()


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: nested too deeply. The limit is {limits.NESTING} levels, so flatten it."
    )


class NestingGuard:
    """Sees JSON piece by piece before a parser, whose memory grows with the depth squared."""

    def __init__(self, where: str) -> None:
        self._where, self._depth, self._in_string, self._escape = where, 0, 0, b""

    def check(self, piece: bytes) -> None:
        piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * piece.endswith(b"\\")
        stretches = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        brackets = b"".join(stretches[self._in_string :: 2])
        self._in_string = (self._in_string + len(stretches) - 1) % 2
        depths = list(itertools.accumulate(map(_STEPS.__getitem__, brackets), initial=self._depth))
        if max(depths) > limits.NESTING:
            raise too_deep(self._where)
        self._depth = depths[-1]


def parse_json(text: str, where: str, fix: str = "restore it or get it again") -> Any:
    if text.count("[") + text.count("{") > limits.NESTING:
        NestingGuard(where).check(text.encode(errors="replace"))
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
            f"The file may be cut off: {fix}."
        ) from None
    except ValueError:
        raise InputError(f"{where}: a number has too many digits. Put it in quotes.") from None
