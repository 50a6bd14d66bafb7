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

from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.parsing import decode, parse_json

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# Files in a run's folder. Training needs these names, and so does monitoring, which has no torch.
WEIGHTS_FILE = "weights.safetensors"
CURVES_FILE = "curves.csv"
TRAINED_FILE = "trained.json"
STEP_FILE = "step"  # holds the step of the newest checkpoint
LEASE_FILE = ".lease"  # locked by whoever writes in its folder
WORKFLOW_FOLDER = ".workflow"  # in a study's results; the running workflow holds its lease
# The version of each stored format that this release writes. It also reads all older versions.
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
    "archive": 1,
    "rounds": 1,
}


def weights_file(snapshot: int | None = None) -> str:
    """Return the name of a run's final weights, or of those after `snapshot` steps."""
    return WEIGHTS_FILE if snapshot is None else f"weights-step{snapshot}.safetensors"


def stamp(kind: str) -> dict[str, Any]:
    """Return the stamp of a `kind` file: the fields that give its format and version."""
    return {"format": f"maskmill.{kind}", "version": FORMATS[kind]}


def check_stamp(content: Any, kind: str, path: Path) -> dict[str, Any]:
    """Return `content` without its stamp. Refuse another format, or a newer version."""
    if not isinstance(content, dict) or content.get("format") != f"maskmill.{kind}":
        raise InputError(f"{path}: this is not a maskmill {kind} file. Check the path.")
    if not isinstance(content.get("version"), int):
        raise InputError(f"{path}: the format version is not a number. Restore the file.")
    if content["version"] > FORMATS[kind]:
        raise InputError(
            f"{path}: written in {kind} format {content['version']}, and this release reads up "
            f"to {FORMATS[kind]}. Upgrade maskmill."
        )
    return {key: value for key, value in content.items() if key not in ("format", "version")}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. On success, sync it and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        # Report the error under `path`: a failed write names no file, and the name of the
        # temporary file would only confuse.
        if error.errno in DISK_FULL or error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, name: str = "*") -> None:
    """Delete the temporary files that `atomic` leaves in `folder` after a crash.

    `name` is a glob for the files that were being written. The caller must be their only writer.
    """
    partials = list(folder.glob(f".{name}.*.partial"))
    if name == "*":
        # safetensors writes to a temporary file of its own, which is not named after its target.
        partials += folder.glob(".tmp??????")
    for partial in partials:
        partial.unlink(missing_ok=True)


def nearest_existing(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its nearest ancestor that does."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def write_text(path: Path, text: str) -> None:
    """Write atomically, but leave an identical file alone: a newer date would cause reruns."""
    content = text.encode()
    if not path.is_file() or path.read_bytes() != content:
        with atomic(path) as partial:
            partial.write_bytes(content)


def json_text(kind: str, content: dict[str, Any]) -> str:
    """Return `content` as the text of a JSON file, stamped with the format `kind`."""
    return json.dumps(stamp(kind) | content, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    """Write `content` atomically, as JSON that is stamped with the format `kind`."""
    write_text(path, json_text(kind, content))


def read_json(path: Path, kind: str, fix: str = "restore it or get it again") -> dict[str, Any]:
    """Read a JSON file that `write_json` wrote, and return it without its stamp.

    `fix` is the advice that the error gives if the file is cut off.
    """
    text = read_bytes(path).decode("utf-8-sig", "replace")
    return check_stamp(parse_json(text, str(path), fix), kind, path)


def is_invalid_json(path: Path) -> bool:
    """Return whether the file is not valid JSON, as happens when it is cut off."""
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return True
    return False


def read_bytes(path: Path) -> bytes:
    """Return the file's content, or raise an InputError that names the file."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with \\n line ends.

    Without an `encoding`, it is detected: a user's editor may not have saved the file as UTF-8.
    """
    return decode(read_bytes(path), str(path), encoding)


def checksum(path: Path, algorithm: str = "sha256") -> str:
    """Return the hash of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


class Busy(MaskmillError):
    """Another process is writing to the folder, and holds its `lease`."""


@contextmanager
def locked(path: Path, seconds: float = math.inf) -> Iterator[bool]:
    """Hold a file lock, which the system frees if this process dies.

    Wait up to `seconds` for the lock, then raise Timeout. Yield True, or False on a file system
    that has no locks. A marker file would not do there: one that a killed job leaves behind would
    block every other node for ever.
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


def is_held(path: Path, without_locks: bool = False) -> bool:
    """Return whether a process holds this lock, or `without_locks` if its disk has none."""
    try:
        with locked(path, 0) as has_locks:
            return without_locks and not has_locks
    except Timeout:
        return True


@contextmanager
def lease(folder: Path, wait: bool = False, seconds: float = math.inf) -> Iterator[None]:
    """Lock `folder` for writing, and delete the temporary files of writers that crashed.

    Raise Busy if another process has the lock. With `wait`, first wait up to `seconds` for it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            is_locked = stack.enter_context(locked(folder / LEASE_FILE, seconds if wait else 0))
        except Timeout:
            raise Busy(
                f"{folder}: another job is writing here. Wait for it to end, or stop it."
            ) from None
        if is_locked:
            remove_partials(folder)
        yield
