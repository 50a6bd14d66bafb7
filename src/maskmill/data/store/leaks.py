"""Keeping evaluation images out of pretraining, by their ids and by their pixels."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.data.store.reading import Selection, Store
from maskmill.errors import InputError
from maskmill.files import atomic, read_json

SCREEN_FILE = "screen.json"


def _images_of(store: Store, splits: Sequence[str]) -> NDArray[np.bool_]:
    used = np.zeros(store.image_count, bool)
    for split in (split for split in splits if store.facts["texts"][split]):
        for block in store.select([split]).blocks():
            used[block[:, 1:]] = True
    return used


def _marks(store: Store, wanted: NDArray[np.bool_]) -> Iterator[tuple[NDArray, NDArray, list[str]]]:
    """The numbers, pixel hashes and aliases of the wanted images, part by part."""
    start = 0
    for part in store.image_parts():
        places = np.flatnonzero(wanted[start : start + part.table.num_rows])
        aliases = part.table["aliases"].take(places).to_pylist()
        yield start + places, part.table["pixel_hash"].to_numpy()[places], aliases
        start += part.table.num_rows


@dataclass(frozen=True)
class HeldOut:
    """What the evaluation images of one store can be known by."""

    name: str
    hashes: NDArray[np.uint64]
    aliases: frozenset[str]

    @classmethod
    def of(cls, store: Store, splits: Sequence[str]) -> "HeldOut":
        parts = list(_marks(store, _images_of(store, splits)))
        aliases = frozenset(a for _, _, listed in parts for ids in listed for a in ids.split())
        return cls(store.folder.name, np.concatenate([hashes for _, hashes, _ in parts]), aliases)


def find_leaks(
    store: Store, used: NDArray[np.bool_], held_out: Sequence[HeldOut]
) -> tuple[NDArray[np.bool_], dict[str, dict[str, int]]]:
    """Which of the `used` images are held out, and their counts by where and how they were found.

    An image counts once: for the first set that has it, and by its id if it can.
    """
    leaked = np.zeros_like(used)
    counts = {held.name: {"by_id": 0, "by_content": 0} for held in held_out}
    for numbers, hashes, aliases in _marks(store, used):
        for held in held_out:
            by_id = np.array([not held.aliases.isdisjoint(ids.split()) for ids in aliases], bool)
            for how, found in (("by_id", by_id), ("by_content", np.isin(hashes, held.hashes))):
                counts[held.name][how] += int((found & ~leaked[numbers]).sum())
                leaked[numbers[found]] = True
    return leaked, counts


def screened_path(folder: Path, store: str) -> Path:
    return folder / f"rows-{store}.i32"


def screen(
    folder: Path, store: Store, splits: Sequence[str], held_out: Sequence[HeldOut]
) -> dict[str, Any]:
    """Write the examples of `splits` whose images are not held out. Return the counts."""
    used = _images_of(store, splits)
    leaked, found = find_leaks(store, used, held_out)
    kept, digest = 0, hashlib.sha256()
    with atomic(screened_path(folder, store.folder.name)) as partial, partial.open("wb") as file:
        for split in (split for split in store.facts["texts"] if split in splits):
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
        "found": found,
        "images_removed": int(leaked.sum()),
        "texts_removed": sum(store.facts["texts"][split] for split in splits) - kept,
        "images": int((used & ~leaked).sum()),
        "texts": kept,
    }


def screened(folder: Path, store: Store) -> Selection:
    facts = read_json(folder / SCREEN_FILE, "screen")["stores"][store.folder.name]
    store.check_origin(folder, facts["fingerprint"])
    return Selection({screened_path(folder, store.folder.name): facts["texts"]}, pictures=1)


def count_seen(folder: Path, store: Store, held: HeldOut) -> int:
    """How many of `held`'s images the screen in `folder` lets through."""
    used = np.zeros(store.image_count, bool)
    for block in screened(folder, store).blocks():
        used[block[:, 1]] = True
    return int(find_leaks(store, used, [held])[0].sum())
