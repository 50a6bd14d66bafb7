"""Making a store's ledger."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from maskmill.data.readers.archives import outer_file
from maskmill.data.sources.base import Reading, Source
from maskmill.data.sources.own import image_folder
from maskmill.data.store import ledger
from maskmill.data.store.arrow import MappedTable
from maskmill.data.store.ledger import Ledger, RoleBatch

NAMED_IMAGES = "images"  # the role of the images that a user's table names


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
        state = ledger.states(root, names)
        hashes = part.table["file_hash"].to_numpy().copy()
        is_usable = np.array([not problem for problem in problems])
        sizes = part.table["size"].to_numpy()
        state[state[:, 2] >= since, 1:] = 0
        state[is_usable, 0] = sizes[is_usable]
        for row in np.flatnonzero(~is_usable).tolist():
            if problems[row].startswith("it is not in") or not (root / names[row]).is_file():
                state[row] = ledger.ABSENT, 0, 0
            else:
                hashes[row] = ledger.file_hash(root / names[row])
        yield ledger.rows_of(names, state, hashes)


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
        rows += [(role, batch) for batch in ledger.list_whole(root, hashed=not source.links)]
    names = {role: root.name for role, root in roots_of(source, reading).items()}
    return Ledger("", names, rows)
