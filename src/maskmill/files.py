"""Reading and writing files so that a crash never leaves half of one."""

import codecs
import errno
import hashlib
import io
import itertools
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from maskmill.errors import InputError, MaskmillError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A run's files that both training and those who watch it, without torch, must find.
WEIGHTS_FILE = "weights.safetensors"
CURVES_FILE = "curves.csv"
TRAINED_FILE = "trained.json"
STEP_FILE = "step"  # of the newest checkpoint
# The version of each stored format that this release writes. Readers take any up to it.
FORMATS = {
    "study": 1,
    "site": 1,
    "spec": 1,
    "download": 1,
    "crawl": 1,
    "store": 1,
    "screen": 1,
    "features": 1,
    "pmi": 1,
    "groups": 1,
    "edits": 1,
    "weights": 1,
    "dual_weights": 1,
    "family_weights": 1,
    "embeddings": 1,
    "resume": 1,
    "result": 1,
    "outcomes": 1,
    "entered": 1,
    "manifest": 1,
}


def weights_file(snapshot: int | None = None) -> str:
    """Return the name of a run's final weights, or of those after `snapshot` steps."""
    return WEIGHTS_FILE if snapshot is None else f"weights-step{snapshot}.safetensors"


def stamp(kind: str) -> dict[str, Any]:
    """The fields that say which format, and which version of it, a file is in."""
    return {"format": f"maskmill.{kind}", "version": FORMATS[kind]}


def check_stamp(content: Any, kind: str, path: Path) -> dict[str, Any]:
    """Return `content` without its stamp, if this release can read it."""
    if not isinstance(content, dict) or content.get("format") != f"maskmill.{kind}":
        raise InputError(f"{path}: this is not a maskmill {kind} file. Check the path.")
    if content["version"] > FORMATS[kind]:
        raise InputError(
            f"{path}: written in {kind} format {content['version']}, and this release reads up "
            f"to {FORMATS[kind]}. Upgrade maskmill."
        )
    return {key: value for key, value in content.items() if key not in ("format", "version")}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path beside `path`; once written it is synced and renamed into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        # A failed write names no file, and the partial one's name would only confuse.
        if error.errno in DISK_FULL or error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, name: str = "*") -> None:
    """What `atomic` leaves after a crash. Only their sole writer may remove them."""
    # safetensors writes to a temporary file of its own, which does not bear its target's name.
    unnamed = folder.glob(".tmp??????") if name == "*" else ()
    for partial in (*folder.glob(f".{name}.*.partial"), *unnamed):
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def write_text(path: Path, text: str) -> None:
    """Write atomically, but leave an identical file alone: its date decides what reruns."""
    content = text.encode()
    if not path.is_file() or path.read_bytes() != content:
        with atomic(path) as partial:
            partial.write_bytes(content)


def json_text(kind: str, content: dict[str, Any]) -> str:
    return json.dumps(stamp(kind) | content, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    write_text(path, json_text(kind, content))


def read_json(path: Path, kind: str) -> dict[str, Any]:
    return check_stamp(parse_json(read_text(path), str(path)), kind, path)


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{where}: this JSON is nested too deeply. Check the file.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
            "The file may be cut off: restore it or get it again."
        ) from None


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only \\n ends a line."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield number, line.strip()


def read_captions(path: Path) -> list[str]:
    """One caption per line. The path `-` is standard input."""
    text = (
        decode(sys.stdin.buffer.read(), "standard input") if path == Path("-") else read_text(path)
    )
    if not (captions := [line for _, line in lines(text)]):
        raise InputError(f"{path}: there is no text. Give one caption per line.")
    return captions


def decode(content: bytes, where: str) -> str:
    """Text as editors save it, with \\n line ends."""
    return re.sub(
        r"\r\n?", "\n", content.decode(encoding_of(io.BytesIO(content), where), "replace")
    )


def encoding_of(file: IO[bytes], where: str) -> str:
    """UTF-8, UTF-16 or Windows-1252, decided on the whole file, which is read in pieces."""
    chunk, encoding = file.read(1 << 20), "utf-8-sig"
    if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif re.match(rb"([\t-~]\0){4}", chunk):
        encoding = "utf-16-le"
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    line, first_bad, real_utf8 = 1, 0, False
    try:
        for piece in itertools.chain([chunk], iter(lambda: file.read(1 << 20), b"")):
            text = decoder.decode(piece, final=len(piece) < 1 << 20)
            if "\0" in text:
                raise InputError(f"{where}: not text (it holds NUL bytes). Save it as UTF-8.")
            if not text.isascii():
                real_utf8 = real_utf8 or bool(re.search("[^\0-\x7f\udc80-\udcff]", text))
                if not first_bad and (bad := re.search("[\udc80-\udcff]", text)):
                    first_bad = line + text.count("\n", 0, bad.start())
            line += text.count("\n")
    except UnicodeDecodeError:
        first_bad = line
    if not first_bad:
        return encoding
    problem = f"{where}, line {first_bad}: not valid {'UTF-16' if '16' in encoding else 'UTF-8'}"
    # A file with real UTF-8 sequences in it is damaged, not in another encoding.
    if "16" in encoding or real_utf8:
        raise InputError(f"{problem}. Mend that line, or save the file as UTF-8.")
    warn(f"{problem}, so the file is read as Windows-1252.")
    return "cp1252"


def checksum(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


class Busy(MaskmillError):
    """Another process holds the lease."""


@contextmanager
def lease(folder: Path, wait: bool = False) -> Iterator[None]:
    """Be the only writer of `folder`. The system frees the lease when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lease")
    try:
        lock.acquire(timeout=-1 if wait else 0, poll_interval=0.5)
    except Timeout:
        raise Busy(
            f"{folder}: another job is writing here. Wait for it to end, or stop it."
        ) from None
    try:
        remove_partials(folder)
        yield
    finally:
        lock.release()


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)
