"""A ledger: the size, dates and hash of every file that a store was built from.

A file whose size and dates are as listed is taken as unchanged, so most checks read no image.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.data.readers.archives import Archive, file_key, outer_file, walk
from maskmill.data.store.arrow import MappedTable, table_writer

LEDGER_FILE = "sources.arrow"
ABSENT, UNHASHED = -1, 0  # as a size, and as a hash
# A role's rows lie together. A name starts in the role's folder, or is empty if that is a file.
_SCHEMA = pa.schema(
    {"name": pa.string()}
    | dict.fromkeys(("size", "modified", "changed"), pa.int64())
    | {"hash": pa.uint64()}
)
_STATE = ("size", "modified", "changed")
_ROWS = 100_000
_BYTES_PER_OPENING = 20_000  # Opening a file takes about as long as hashing these.
Rows = tuple[str, pa.RecordBatch]  # with their role


def file_hash(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])


def states(root: Path, names: list[str]) -> NDArray[np.int64]:
    """Return each file's size and dates. Unlike its first date, its second cannot be set back."""
    found: list[int] = []
    with ExitStack() as stack:
        folder = os.open(root, os.O_RDONLY) if root.is_dir() else None
        if folder is not None:
            stack.callback(os.close, folder)
        for name in names:
            try:
                stat = os.stat(name if folder is not None else root / name, dir_fd=folder)
                found += stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            except (OSError, ValueError):
                found += ABSENT, 0, 0
    return np.array(found, np.int64).reshape(-1, 3)


def rows_of(names: list[str], state: NDArray[np.int64], hashes: NDArray) -> pa.RecordBatch:
    return pa.record_batch([names, *np.ascontiguousarray(state.T), hashes], schema=_SCHEMA)


def list_whole(root: Path, hashed: bool) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a file, or of all that a folder holds."""
    names = list(walk(root)) if root.is_dir() else [""]
    for start in range(0, len(names), _ROWS):
        state = states(root, some := names[start : start + _ROWS])
        is_there = state[:, 0] != ABSENT
        hashes = [
            file_hash(root / name) if hashed and there else UNHASHED
            for name, there in zip(some, is_there, strict=True)
        ]
        yield rows_of(some, state, np.array(hashes, np.uint64))


@dataclass
class Differences:
    changed: list[Path] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    appeared: list[Path] = field(default_factory=list)  # images that the store had to leave out
    gone: list[Path] = field(default_factory=list)  # a role's files, all of them
    unread: int = 0  # files with new dates, past the budget
    redated: int = 0  # files with new dates and the same content


@dataclass
class Ledger:
    fingerprint: str  # of the store
    roots: dict[str, str]  # by role: the name of its file or folder
    rows: list[Rows]
    _budget: float = 0

    @classmethod
    def read(cls, path: Path) -> "Ledger":
        file = MappedTable(path, "sources")
        rows = list(zip(file.facts["roles"], file.table.to_batches(), strict=True))
        return cls(file.facts["fingerprint"], file.facts["roots"], rows)

    def write(self, path: Path) -> None:
        roles = [role for role, _ in self.rows]
        facts = {"fingerprint": self.fingerprint, "roots": self.roots, "roles": roles}
        with table_writer(path, "sources", _SCHEMA, **facts) as writer:
            for _, batch in self.rows:
                writer.write_batch(batch)

    def compare(
        self, roots: Mapping[str, Path], found: Differences, budget: float, hash_all: bool
    ) -> None:
        """Add to `found` how the files under `roots` differ, reading at most `budget` bytes.

        The rows of files that turn out to be unchanged get their new dates.
        """
        self._budget = budget
        for role, root in roots.items():
            absent, there, missing = list[str](), 0, list[Path]()
            for n, (_, batch) in ((n, r) for n, r in enumerate(self.rows) if r[0] == role):
                names, hashes = batch["name"].to_pylist(), batch["hash"].to_numpy()
                then = np.column_stack([batch[column].to_numpy() for column in _STATE])
                now = states(outer_file(root), names)
                was_there, is_there = then[:, 0] != ABSENT, now[:, 0] != ABSENT
                absent += [names[row] for row in np.flatnonzero(~was_there)]
                missing += [root / names[row] for row in np.flatnonzero(was_there & ~is_there)]
                there += int((was_there & is_there).sum())
                doubtful = was_there & is_there & (hash_all | (then != now).any(axis=1))
                for row in np.flatnonzero(doubtful).tolist():
                    path = outer_file(root) / names[row]
                    if self._is_same(path, then[row, 0], now[row, 0], int(hashes[row]), found):
                        found.redated += bool((then[row] != now[row]).any())
                        then[row] = now[row]
                self.rows[n] = role, rows_of(names, then, hashes)
            found.missing += missing if there else []
            found.gone += [root] if missing and not there else []
            found.appeared += _appeared(root, absent)

    def _is_same(
        self, path: Path, size: int, new_size: int, hash_: int, found: Differences
    ) -> bool:
        if size == new_size and hash_ != UNHASHED and size > self._budget:
            found.unread += 1
            return False
        if size == new_size and hash_ != UNHASHED:
            self._budget -= max(size, _BYTES_PER_OPENING)
        if size != new_size or (hash_ != UNHASHED and file_hash(path) != hash_):
            found.changed.append(path)
            return False
        return True


def _appeared(root: Path, names: list[str]) -> list[Path]:
    if not names or not root.is_dir():
        return []
    keys = {file_key(name): name for name in names}
    likely = [keys[key] for name in walk(root) if (key := file_key(name)) in keys]
    archive = Archive(root)
    return [root / found for name in dict.fromkeys(likely) if (found := archive.find(name))]
