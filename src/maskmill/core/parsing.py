"""Decoding bytes to text and parsing JSON, with errors that a user can act on.

In this module, `where` names the file or the place in it for error messages.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from maskmill.core import limits
from maskmill.core.errors import InputError, warn

ENCODING_ADVICE = (
    "Save it as UTF-8. For a data set you can instead give its `encoding` in the study, or "
    "--encoding to `maskmill data check`, such as cp1251 or shift_jis."
)
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
# Every byte but brackets and quotes.
_NOT_STRUCTURE = bytes(set(range(256)) - {*_DEPTH_CHANGE, ord('"')})


def encoding_of(content: bytes, where: str) -> str:
    """Detect the codec of a user's file: UTF-8, UTF-16 or Windows-1252."""
    from charset_normalizer import from_bytes  # A machine that only trains need not have it.

    # If allowed, the library would take some short texts for UTF-16 with no byte order mark.
    codecs = ["utf_16", "utf_16_le"] if b"\0" in content else ["utf_8", "cp1252", "utf_16"]
    matches = from_bytes(content, threshold=0.5, cp_isolation=codecs, preemptive_behaviour=False)
    fitting = [codec for match in matches for codec in match.could_be_from_charset]
    if not fitting:
        raise InputError(f"{where}: not text in UTF-8, UTF-16 or Windows-1252. {ENCODING_ADVICE}")
    codec = min(fitting, key=codecs.index)
    if codec == "cp1252":
        require_windows_1252(content, where)
        warn(f"{where}: not UTF-8, so it is read as Windows-1252. Is that wrong? {ENCODING_ADVICE}")
    return "utf-8-sig" if codec == "utf_8" else codec


def require_windows_1252(content: bytes, where: str) -> None:
    """Refuse content that is not UTF-8 throughout, but shows that it is no Western text either."""
    # Bytes that do not decode become the surrogates that the pattern leaves out.
    character = re.search(r"[^\0-\x7f\udc80-\udcff]", content.decode("utf-8", "surrogateescape"))
    if character:
        raise InputError(
            f"{where}: this is UTF-8, with characters such as {character[0]!r}, but some of its "
            f"bytes are damaged or in another encoding. Mend those. {ENCODING_ADVICE}"
        )
    if re.search(rb"[\xc0-\xff]{5}", content):  # as in a word of Russian or Greek
        raise InputError(f"{where}: not text in UTF-8, UTF-16 or Windows-1252. {ENCODING_ADVICE}")


def check_encoding(name: str) -> str:
    """Return `name`, or raise an InputError if Python has no such text encoding."""
    try:
        b" ".decode(name, "ignore")
    except (LookupError, ValueError):
        raise InputError(
            f"{name!r} is not an encoding. Use one of Python's, such as utf-8, cp1251 or shift_jis."
        ) from None
    return name


def decoding_error(error: UnicodeDecodeError, where: str) -> InputError:
    """Return the error for undecodable bytes. It quotes the text just before them."""
    before = error.object[: error.start][-40:].decode(error.encoding, "ignore")
    return InputError(
        f"{where}: the bytes after {before!r} are not {error.encoding}. {ENCODING_ADVICE}"
    )


def decode(content: bytes, where: str, encoding: str | None = None) -> str:
    """Decode `content`, drop any byte order mark, and turn all line ends into \\n.

    Without an `encoding`, it is detected.
    """
    try:
        text = content.decode(encoding or encoding_of(content, where))
    except UnicodeDecodeError as error:
        raise decoding_error(error, where) from None
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number (from 1) and stripped text of each line that is not blank.

    Only \\n ends a line.
    """
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield number, line.strip()


def nesting_error(where: str) -> InputError:
    """Return the error for JSON or YAML that is nested beyond the limit."""
    return InputError(
        f"{where}: nested too deeply. The limit is {limits.NESTING} levels, so flatten it."
    )


class NestingGuard:
    """Refuses deeply nested JSON before a parser sees it.

    A parser's memory grows with the square of the depth.
    """

    def __init__(self, where: str) -> None:
        self._where = where
        # The state at the end of the previous piece.
        self._depth = 0
        self._in_string = 0  # 1 inside a JSON string, else 0
        self._escape = b""  # a backslash that escapes the first byte of the next piece

    def check(self, piece: bytes) -> None:
        """Read the next piece of the document, and raise an InputError if it nests too deeply."""
        piece = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        # The segments between quotes are alternately outside and inside strings.
        segments = piece.translate(None, _NOT_STRUCTURE).split(b'"')
        brackets = b"".join(segments[self._in_string :: 2])
        self._in_string = (self._in_string + len(segments) - 1) % 2
        changes = map(_DEPTH_CHANGE.__getitem__, brackets)
        depths = list(itertools.accumulate(changes, initial=self._depth))
        if max(depths) > limits.NESTING:
            raise nesting_error(self._where)
        self._depth = depths[-1]


def parse_json(text: str, where: str, fix: str = "restore it or get it again") -> Any:
    """Parse JSON, or raise an InputError. `fix` is its advice for a file that is cut off."""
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
