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
from maskmill.data.store.ledger import Ledger, Rows

NAMED_IMAGES = "images"  # the role of the images that a user's table names


def roots_of(source: Source, reading: Reading) -> dict[str, Path]:
    """Return each role's file or folder."""
    if not source.own:
        return reading.paths
    return {"table": outer_file(reading.paths["table"]), NAMED_IMAGES: image_folder(reading)}


def named_images(
    root: Path, parts: Iterator[MappedTable], since: float
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of the images in a store's parts, whose hashes need not be computed again.

    A file that has changed `since` the parts were begun gets no dates, so that it is compared.
    """
    for part in parts:
        names, problems = (part.table[column].to_pylist() for column in ("name", "problem"))
        state, hashes = ledger.states(root, names), part.table["file_hash"].to_numpy().copy()
        is_sound, sizes = np.array([not p for p in problems]), part.table["size"].to_numpy()
        state[state[:, 2] >= since, 1:] = 0
        state[is_sound, 0] = sizes[is_sound]
        for row in np.flatnonzero(~is_sound).tolist():
            if problems[row].startswith("it is not in") or not (root / names[row]).is_file():
                state[row] = ledger.ABSENT, 0, 0
            else:
                hashes[row] = ledger.file_hash(root / names[row])
        yield ledger.rows_of(names, state, hashes)


def list_sources(
    source: Source, reading: Reading, holds_images: bool, parts: Iterator[MappedTable], since: float
) -> Ledger:
    """holds_images: a user's table has its images inside it. The fingerprint is left empty."""
    roots, rows = roots_of(source, reading), list[Rows]()
    if source.own:
        table, images = roots["table"], roots.pop(NAMED_IMAGES)
        # A run's name covers a table that is one file, and a folder's text.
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
