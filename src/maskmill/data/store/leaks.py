"""The leak filter ("screen"), which keeps evaluation images out of pretraining.

Images are recognised by their ids in other data sets (aliases), and by a hash of their pixels.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.data.store.reading import ExampleSelection, Store
from maskmill.errors import InputError
from maskmill.files import atomic, read_json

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


def _identifiers(
    store: Store, wanted: NDArray[np.bool_]
) -> Iterator[tuple[NDArray, NDArray, list[str]]]:
    """Yield the numbers, pixel hashes and aliases of the `wanted` images, part by part.

    An image's aliases are one string, joined by spaces.
    """
    start = 0
    for part in store.image_parts():
        rows = np.flatnonzero(wanted[start : start + part.table.num_rows])
        aliases = part.table["aliases"].take(rows).to_pylist()
        yield start + rows, part.table["pixel_hash"].to_numpy()[rows], aliases
        start += part.table.num_rows


@dataclass(frozen=True)
class HeldOut:
    """The pixel hashes and aliases by which one store's evaluation images are recognised."""

    name: str  # of the store's folder
    hashes: NDArray[np.uint64]
    aliases: frozenset[str]

    @classmethod
    def of(cls, store: Store, splits: Sequence[str]) -> "HeldOut":
        """Collect the hashes and aliases of the images of `splits`."""
        hashes = []
        aliases: set[str] = set()
        for _, part_hashes, part_aliases in _identifiers(store, _images_of(store, splits)):
            hashes.append(part_hashes)
            for image_aliases in part_aliases:
                aliases.update(image_aliases.split())
        return cls(store.folder.name, np.concatenate(hashes), frozenset(aliases))


def find_leaks(
    store: Store, used: NDArray[np.bool_], held_out: Sequence[HeldOut]
) -> tuple[NDArray[np.bool_], dict[str, dict[str, int]]]:
    """Return a mask of the `used` images that are held out, and how many there are.

    The counts are by the held-out set's name, and then "by_id" or "by_content". An image counts
    once: for the first set that has it, and by its id if that matches.
    """
    leaked = np.zeros_like(used)
    counts = {held.name: {"by_id": 0, "by_content": 0} for held in held_out}
    for numbers, hashes, aliases in _identifiers(store, used):
        for held in held_out:
            by_id = np.array([not held.aliases.isdisjoint(ids.split()) for ids in aliases], bool)
            by_content = np.isin(hashes, held.hashes)
            for method, matches in (("by_id", by_id), ("by_content", by_content)):
                counts[held.name][method] += int((matches & ~leaked[numbers]).sum())
                leaked[numbers[matches]] = True
    return leaked, counts


def screened_path(folder: Path, store: str) -> Path:
    """Return the file in `folder` with the examples kept from the store of this name."""
    return folder / f"rows-{store}.i32"


def screen(
    folder: Path, store: Store, splits: Sequence[str], held_out: Sequence[HeldOut]
) -> dict[str, Any]:
    """Write the examples of `splits` whose images are not held out. Return the counts."""
    used = _images_of(store, splits)
    leaked, leak_counts = find_leaks(store, used, held_out)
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


def count_seen(folder: Path, store: Store, held: HeldOut) -> int:
    """Return how many of the images that the filter in `folder` let through are in `held`."""
    used = np.zeros(store.image_count, bool)
    for block in screened(folder, store).blocks():
        used[block[:, 1]] = True
    return int(find_leaks(store, used, [held])[0].sum())
