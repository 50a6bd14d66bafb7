"""Reading and writing files so that a crash never leaves half of one."""

import errno
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from maskmill.errors import InputError, MaskmillError
from maskmill.parsing import decode, parse_json

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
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
    "sources": 1,
    "seal": 1,
    "attempts": 1,
    "budget": 1,
    "doctor": 1,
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
    if not isinstance(content.get("version"), int):
        raise InputError(f"{path}: its version is not a number. Restore the file.")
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


def read_json(path: Path, kind: str, fix: str = "restore it or get it again") -> dict[str, Any]:
    """Read a file of ours. `fix` says what to do if it is cut off."""
    text = read_bytes(path).decode("utf-8-sig", "replace")
    return check_stamp(parse_json(text, str(path), fix), kind, path)


def is_cut_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return True
    return False


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """Without an `encoding`, the file is a user's, which an editor may have saved in another."""
    return decode(read_bytes(path), str(path), encoding)


def checksum(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


class Busy(MaskmillError):
    """Another process holds the lease."""


@contextmanager
def locked(path: Path, seconds: float = math.inf) -> Iterator[bool]:
    """Hold a lock that the system frees when its holder dies. Raise Timeout after `seconds`.

    Yield False on a file system that has no locks. A marker file would not do there: one that a
    killed job leaves behind would block every other node for ever.
    """
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=-1 if seconds == math.inf else seconds, poll_interval=0.2)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def lease(folder: Path, wait: bool = False, seconds: float = math.inf) -> Iterator[None]:
    """Be the only writer of `folder`. With `wait`, wait up to `seconds` for another to finish."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            is_alone = held.enter_context(locked(folder / ".lease", seconds if wait else 0))
        except Timeout:
            raise Busy(
                f"{folder}: another job is writing here. Wait for it to end, or stop it."
            ) from None
        if is_alone:
            remove_partials(folder)
        yield
