"""The leak filter ("screen"), which keeps evaluation images out of pretraining.

Images are recognised by their ids in other data sets (aliases), by a hash of their pixels, and by
their thumbnails.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.files import atomic, read_json
from maskmill.data.store.images import Lookalikes, described
from maskmill.data.store.reading import ExampleSelection, Store

SCREEN_FILE = "screen.json"


def _images_of(store: Store, splits: Sequence[str]) -> NDArray[np.bool_]:
    """Return a mask over the store's images: True at those that `splits` use."""
    used = np.zeros(store.image_count, bool)
    for split in splits:
        if not store.facts["texts"][split]:
            continue
        for block in store.select([split]).blocks():
            used[block[:, 1:]] = True
    return used


def _rows_of(
    store: Store, wanted: NDArray[np.bool_], by_look: bool
) -> Iterator[tuple[NDArray, Any]]:
    """Yield the numbers and the table of the `wanted` images, part by part.

    Only with `by_look` are the tables sure to have thumbnails.
    """
    start = 0
    for part in store.image_parts():
        rows = np.flatnonzero(wanted[start : start + part.table.num_rows])
        if len(rows):
            video = store.facts["kind"] == "clips"
            table = described(part, video) if by_look else part.table.drop_columns("content")
            yield start + rows, table.take(rows)
        start += part.table.num_rows


class HeldOut:
    """Recognises the images of some `splits` of a store, which are for evaluation.

    own: whether the store has a user's own data. Resized copies are looked for if either side has.
        Between published data sets they are not, as the papers did not.
    """

    def __init__(self, store: Store, splits: Sequence[str], own: bool = False) -> None:
        self.name = store.folder.name
        self.own = own
        self._store = store
        self._images = _images_of(store, splits)
        tables = [table for _, table in _rows_of(store, self._images, by_look=False)]
        hashes = (table["pixel_hash"].to_numpy() for table in tables)
        self.hashes = np.concatenate([np.zeros(0, np.uint64), *hashes])
        self.aliases = {
            alias
            for table in tables
            for ids in table["aliases"].to_pylist()
            for alias in ids.split()
        }

    @cached_property
    def _lookalikes(self) -> Lookalikes:
        return Lookalikes([table for _, table in _rows_of(self._store, self._images, by_look=True)])

    def matches(self, table: Any, by_look: bool) -> dict[str, NDArray[np.bool_]]:
        """Return, for each way to recognise one, a mask of the held-out images in `table`."""
        by_id = [not self.aliases.isdisjoint(ids.split()) for ids in table["aliases"].to_pylist()]
        found = {
            "by_id": np.array(by_id, bool),
            "by_content": np.isin(table["pixel_hash"].to_numpy(), self.hashes),
        }
        if by_look and len(self.hashes):
            found["by_look"] = self._lookalikes.among(table)
        return found


def _find_leaks(
    store: Store, used: NDArray[np.bool_], held_out: Sequence[HeldOut], own: bool
) -> tuple[NDArray[np.bool_], dict[str, dict[str, int]]]:
    """Return a mask of the `used` images that are held out, and how many there are.

    The counts are by the held-out set's name, and then by the way in which they were recognised. An
    image counts once: for the first set that has it, and for the first way.
    """
    leaked = np.zeros_like(used)
    counts = {held.name: {"by_id": 0, "by_content": 0} for held in held_out}
    # A store of a user's captions has already lost the copies of its own evaluation images.
    by_look = [(own or held.own) and held.name != store.folder.name for held in held_out]
    for numbers, table in _rows_of(store, used, any(by_look)):
        for held, is_by_look in zip(held_out, by_look, strict=True):
            for way, matches in held.matches(table, is_by_look).items():
                found = int((matches & ~leaked[numbers]).sum())
                counts[held.name][way] = counts[held.name].get(way, 0) + found
                leaked[numbers[matches]] = True
    return leaked, counts


def screened_path(folder: Path, store: str) -> Path:
    """Return the file in `folder` with the examples kept from the store of this name."""
    return folder / f"rows-{store}.i32"


def screen(
    folder: Path,
    store: Store,
    splits: Sequence[str],
    held_out: Sequence[HeldOut],
    own: bool = False,
) -> dict[str, Any]:
    """Write the examples of `splits` whose images are not held out. Return the counts.

    own: whether `store` has a user's own data.
    """
    used = _images_of(store, splits)
    leaked, leak_counts = _find_leaks(store, used, held_out, own)
    kept = 0
    digest = hashlib.sha256()
    with atomic(screened_path(folder, store.folder.name)) as partial, partial.open("wb") as file:
        for split in store.facts["texts"]:  # in the store's order
            if split not in splits:
                continue
            for block in store.select([split]).blocks():
                clean = block[~leaked[block[:, 1]]]
                file.write(clean.tobytes())
                digest.update(clean.tobytes())
                kept += len(clean)
    if not kept:
        raise InputError(
            f"{store.folder}: every training image is an evaluation image of another data set, so "
            "none is left to pretrain on. Give the two the same splits, or use one for both."
        )
    return {
        "fingerprint": store.facts["fingerprint"],
        "selection": digest.hexdigest(),
        "found": leak_counts,
        "images_removed": int(leaked.sum()),
        "texts_removed": sum(store.facts["texts"][split] for split in splits) - kept,
        "images": int((used & ~leaked).sum()),
        "texts": kept,
    }


def screened(folder: Path, store: Store) -> ExampleSelection:
    """Return the examples of `store` that the leak filter in `folder` let through."""
    facts = read_json(folder / SCREEN_FILE, "screen")["stores"][store.folder.name]
    store.check_origin(folder, facts["fingerprint"])
    return ExampleSelection({screened_path(folder, store.folder.name): facts["texts"]}, pictures=1)


def count_seen(folder: Path, store: Store, held: HeldOut, own: bool = False) -> int:
    """Return how many of the images that the filter in `folder` let through are in `held`."""
    used = np.zeros(store.image_count, bool)
    for block in screened(folder, store).blocks():
        used[block[:, 1]] = True
    return int(_find_leaks(store, used, [held], own)[0].sum())
