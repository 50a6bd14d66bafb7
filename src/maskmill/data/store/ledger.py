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

from maskmill.data.readers.archives import Archive, file_key, is_image, outer_file, walk
from maskmill.data.sources.base import Reading, Source
from maskmill.data.sources.own import image_folder
from maskmill.data.store.arrow import MappedTable, table_writer

LEDGER_FILE = "sources.arrow"
NAMED_IMAGES = "images"  # the role of the images that a user's table names
ABSENT = -1  # the size of a file that does not exist
UNHASHED = 0  # the hash of a file that was not hashed
# There is one row per file, and the rows of a role are consecutive. A name is relative to the
# role's folder, or is empty if the role is a single file.
_SCHEMA = pa.schema(
    {"name": pa.string()}
    | dict.fromkeys(("size", "modified", "changed"), pa.int64())
    | {"hash": pa.uint64()}
)
_STATE_COLUMNS = ("size", "modified", "changed")
_ROWS_PER_BATCH = 100_000
_BYTES_PER_OPENING = 20_000  # Opening a file takes as long as hashing about this many bytes.
RoleBatch = tuple[str, pa.RecordBatch]  # a role, and a batch of its rows


def file_hash(path: Path) -> int:
    """Return the first 8 bytes of the file's SHA-256, as an integer."""
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])


def states(root: Path, names: list[str]) -> NDArray[np.int64]:
    """Return (files, 3): each file's size in bytes, and its mtime and ctime in nanoseconds.

    Unlike the mtime, the ctime cannot be set back. A missing file gets (ABSENT, 0, 0).
    """
    values: list[int] = []
    with ExitStack() as stack:
        folder = os.open(root, os.O_RDONLY) if root.is_dir() else None
        if folder is not None:
            stack.callback(os.close, folder)
        for name in names:
            try:
                stat = os.stat(name if folder is not None else root / name, dir_fd=folder)
                values += stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            except (OSError, ValueError):
                values += ABSENT, 0, 0
    return np.array(values, np.int64).reshape(-1, 3)


def rows_of(names: list[str], state: NDArray[np.int64], hashes: NDArray) -> pa.RecordBatch:
    """Return ledger rows for these files. `state` has the shape (files, 3), as from `states`."""
    return pa.record_batch([names, *np.ascontiguousarray(state.T), hashes], schema=_SCHEMA)


def list_whole(root: Path, hashed: bool) -> Iterator[pa.RecordBatch]:
    """Yield the ledger rows of a file, or of every file under a folder."""
    names = list(walk(root)) if root.is_dir() else [""]
    for start in range(0, len(names), _ROWS_PER_BATCH):
        batch_names = names[start : start + _ROWS_PER_BATCH]
        state = states(root, batch_names)
        is_present = state[:, 0] != ABSENT
        hashes = [
            file_hash(root / name) if hashed and present else UNHASHED
            for name, present in zip(batch_names, is_present, strict=True)
        ]
        yield rows_of(batch_names, state, np.array(hashes, np.uint64))


@dataclass
class Differences:
    """How the source files on disk differ from a ledger."""

    changed: list[Path] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    # Images that were absent when the store was built, and are present now.
    appeared: list[Path] = field(default_factory=list)
    gone: list[Path] = field(default_factory=list)  # the roots of roles whose files are all missing
    unread: int = 0  # files with new dates that were not hashed, because the budget ran out
    redated: int = 0  # files with new dates and the same content


@dataclass
class Ledger:
    """The recorded state of a store's source files, by role (such as "table" or "images")."""

    fingerprint: str  # of the store
    roots: dict[str, str]  # by role: the name of its file or folder
    rows: list[RoleBatch]
    _budget: float = 0  # the bytes that `compare` may still hash

    @classmethod
    def read(cls, path: Path) -> "Ledger":
        """Read a ledger that `write` wrote."""
        file = MappedTable(path, "sources")
        rows = list(zip(file.facts["roles"], file.table.to_batches(), strict=True))
        return cls(file.facts["fingerprint"], file.facts["roots"], rows)

    def write(self, path: Path) -> None:
        """Write the ledger as an Arrow file."""
        roles = [role for role, _ in self.rows]
        facts = {"fingerprint": self.fingerprint, "roots": self.roots, "roles": roles}
        with table_writer(path, "sources", _SCHEMA, **facts) as writer:
            for _, batch in self.rows:
                writer.write_batch(batch)

    def compare(
        self, roots: Mapping[str, Path], differences: Differences, budget: float, hash_all: bool
    ) -> None:
        """Add to `differences` how the files under `roots` differ from the ledger.

        A file is hashed only if its dates have changed, or with `hash_all`. At most `budget` bytes
        are read. The rows of files that turn out to be unchanged get their new dates.
        """
        self._budget = budget
        for role, root in roots.items():
            absent_before: list[str] = []
            missing: list[Path] = []
            still_present = 0
            for number, (batch_role, batch) in enumerate(self.rows):
                if batch_role != role:
                    continue
                names = batch["name"].to_pylist()
                hashes = batch["hash"].to_numpy()
                old = np.column_stack([batch[column].to_numpy() for column in _STATE_COLUMNS])
                new = states(outer_file(root), names)
                was_present = old[:, 0] != ABSENT
                is_present = new[:, 0] != ABSENT
                absent_before += [names[row] for row in np.flatnonzero(~was_present)]
                missing += [root / names[row] for row in np.flatnonzero(was_present & ~is_present)]
                still_present += int((was_present & is_present).sum())
                to_check = was_present & is_present & (hash_all | (old != new).any(axis=1))
                for row in np.flatnonzero(to_check).tolist():
                    path = outer_file(root) / names[row]
                    old_hash = int(hashes[row])
                    if self._is_unchanged(path, old[row, 0], new[row, 0], old_hash, differences):
                        if (old[row] != new[row]).any():
                            differences.redated += 1
                        old[row] = new[row]
                self.rows[number] = (role, rows_of(names, old, hashes))
            # A folder that now holds only other images has changed, and is not gone.
            if still_present or (root.is_dir() and any(map(is_image, walk(root)))):
                differences.missing += missing
            elif missing:
                differences.gone.append(root)
            differences.appeared += _find_appeared(root, absent_before)

    def _is_unchanged(
        self, path: Path, old_size: int, new_size: int, old_hash: int, differences: Differences
    ) -> bool:
        """Compare a file's size, and its hash if the ledger has one.

        If the answer is False, the file is recorded in `differences` as changed or as unread.
        """
        if old_size != new_size:
            differences.changed.append(path)
            return False
        if old_hash == UNHASHED:
            return True
        if old_size > self._budget:
            differences.unread += 1
            return False
        self._budget -= max(old_size, _BYTES_PER_OPENING)
        if file_hash(path) != old_hash:
            differences.changed.append(path)
            return False
        return True


def _find_appeared(root: Path, names: list[str]) -> list[Path]:
    """Return the paths of those once absent `names` that can now be found under `root`."""
    if not names or not root.is_dir():
        return []
    name_by_key = {file_key(name): name for name in names}
    likely = [name_by_key[key] for key in map(file_key, walk(root)) if key in name_by_key]
    archive = Archive(root)
    appeared = []
    for name in dict.fromkeys(likely):
        member = archive.find(name)
        if member:
            appeared.append(root / member)
    return appeared


def roots_of(source: Source, reading: Reading) -> dict[str, Path]:
    """Return each role's file or folder."""
    if not source.own:
        return reading.paths
    return {"table": outer_file(reading.paths["table"]), NAMED_IMAGES: image_folder(reading)}


def named_images(
    root: Path, parts: Iterator[MappedTable], since: float
) -> Iterator[pa.RecordBatch]:
    """Yield the ledger rows of the images in a store's `parts`, reusing their stored hashes.

    since: when the writing of the parts began, in nanoseconds. A file that has changed since then
        gets dates of 0, so that the next check compares its hash.
    """
    for part in parts:
        names = part.table["name"].to_pylist()
        problems = part.table["problem"].to_pylist()
        state = states(root, names)
        hashes = part.table["file_hash"].to_numpy().copy()
        is_usable = np.array([not problem for problem in problems])
        sizes = part.table["size"].to_numpy()
        state[state[:, 2] >= since, 1:] = 0
        state[is_usable, 0] = sizes[is_usable]
        for row in np.flatnonzero(~is_usable).tolist():
            if problems[row].startswith("it is not in") or not (root / names[row]).is_file():
                state[row] = ABSENT, 0, 0
            else:
                hashes[row] = file_hash(root / names[row])
        yield rows_of(names, state, hashes)


def list_sources(
    source: Source, reading: Reading, holds_images: bool, parts: Iterator[MappedTable], since: float
) -> Ledger:
    """Return a ledger of the files that a store was built from, with an empty fingerprint.

    holds_images: whether a user's table has its images inside it.
    parts, since: the store's image parts and when they were begun, as for `named_images`.
    """
    roots = roots_of(source, reading)
    rows: list[RoleBatch] = []
    if source.own:
        table = roots["table"]
        images = roots.pop(NAMED_IMAGES)
        # A run's name already hashes a table that is one file, and the text in a folder. So the
        # table is listed only if it is a folder with the images inside.
        roots = {"table": table} if holds_images and table.is_dir() else {}
        if not holds_images and images.is_dir():
            rows += [(NAMED_IMAGES, batch) for batch in named_images(images, parts, since)]
        elif not holds_images and images != table:
            roots[NAMED_IMAGES] = images
    for role, root in roots.items():
        # A crawl is too large to hash here, and records its own checksums.
        rows += [(role, batch) for batch in list_whole(root, hashed=not source.links)]
    names = {role: root.name for role, root in roots_of(source, reading).items()}
    return Ledger("", names, rows)
