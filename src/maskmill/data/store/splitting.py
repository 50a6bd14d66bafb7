"""Deciding which examples each split keeps. `maskmill data check` and a store both do it here."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.data.sources.base import CHOOSING, Reading, Source
from maskmill.data.store.accounts import BROKEN, SHARED
from maskmill.data.store.arrow import Matrix
from maskmill.data.store.images import StoredImages
from maskmill.data.store.index import UNSPLIT
from maskmill.data.store.reading import ROW_TYPE, open_parts, part_paths

TRAIN, DEV, TEST = range(3)
_MAX_HELD_OUT = 1000  # Caps a default split: all-pairs scoring grows with its square.


def _split_images(
    hashes: NDArray[np.uint64],
    used: NDArray[np.bool_],
    pairs: NDArray[np.integer] | None,
    sizes: dict[str, int],
    where: object,
) -> NDArray[np.int8]:
    """Return each image's split: TRAIN, DEV or TEST.

    The split depends only on the content of the images. So neither their names, the order of the
    rows nor the machine changes it, and copies of an image stay together.

    hashes: (images,), the hash of each image's file.
    used: (images,), True at the images that a usable example has. Only those count towards a size.
    pairs: (examples, 2), images that must be in the same split.
    sizes: how many distinct images "dev" and "test" should have. By default each gets a tenth,
        within limits.
    where: the data's name, for messages.
    """
    distinct, content_of = np.unique(hashes, return_inverse=True)
    weights = np.zeros(len(distinct), np.int64)
    weights[content_of[used]] = 1
    # A cluster is a set of distinct images that pairs link together. It goes to one split whole.
    cluster_of = np.arange(len(distinct))
    if pairs is not None:
        from scipy.sparse import coo_array, csgraph

        links = coo_array((np.ones(len(pairs)), tuple(content_of[pairs].T)), (len(distinct),) * 2)
        cluster_of = csgraph.connected_components(links, directed=False)[1]
    # Clusters are numbered in the order of their lowest hash.
    cluster_sizes = np.bincount(cluster_of, weights).astype(np.int64)
    total = int(weights.sum())
    default_size = min(_MAX_HELD_OUT, max(2, total // 10)) if total >= 6 else 0
    splits = np.full(len(cluster_sizes), TRAIN, np.int8)
    for split, name in ((TEST, "test"), (DEV, "dev")):
        wanted = sizes.get(name, default_size)
        room = wanted
        is_candidate = (splits == TRAIN) & (cluster_sizes > 0) & (cluster_sizes <= room)
        for cluster in np.flatnonzero(is_candidate):
            if cluster_sizes[cluster] <= room:
                splits[cluster] = split
                room -= cluster_sizes[cluster]
            if not room:
                break
        if not cluster_sizes[splits == TRAIN].any():
            raise InputError(
                f"{where}: a {name} split of {wanted} leaves none of its {total} images for "
                "training. Lower this data set's `sizes` in the study."
            )
        if wanted > 0 and room == wanted:
            raise InputError(
                f"{where}: the pairs link so many images that no {name} split of {wanted} images "
                "can be separated from the rest. Add a split column."
            )
    return splits[cluster_of][content_of]


@dataclass(frozen=True)
class Sorted:
    """A block of texts, with what became of each. All arrays have one row for each text."""

    rows: NDArray[np.int64]  # the texts' rows in the store
    splits: NDArray[np.integer]
    images: NDArray[np.integer]  # (texts, pictures), with each copy replaced by its original
    broken: NDArray[np.bool_]
    leaked: NDArray[np.bool_]

    def examples(self, split: int) -> NDArray[np.integer]:
        """Return (examples, 1 + pictures): the row and the images of each text that is kept."""
        is_kept = (self.splits == split) & ~self.broken & ~self.leaked
        return np.column_stack([self.rows, self.images])[is_kept].astype(ROW_TYPE)


class Splitter:
    """Sorts a data set's texts into its splits, and leaves out those that cannot be used.

    In a user's own captions, choices and classes, equal images are one image, and the training
    split loses every copy of a held-out image. A published data set stays as it is, so that
    its scores are comparable.

    folder, layout: where the store's parts are, and how many.

    The attribute `images` is None with `reading.text_only`. All are then taken to be sound and
    distinct, and data that names no splits counts as training data. `lost` has the numbers of the
    held-out images that are broken.
    """

    def __init__(
        self, folder: Path, layout: dict[str, int], source: Source, reading: Reading
    ) -> None:
        self._source = source
        self.where = where = ", ".join(map(str, reading.paths.values())) or folder
        self.text_parts = list(open_parts(folder, "texts", layout))
        paths = part_paths(folder, "images", layout)
        self.images = images = (
            None if reading.text_only else StoredImages(paths, source.kind == "clips")
        )
        image_count = layout["images"]
        sizes = reading.sizes
        self._training = [source.splits.index(split) for split in source.train_splits]
        self._broken = images.broken if images else np.zeros(image_count, bool)
        self._original = np.arange(image_count)
        self._assigned = np.full(image_count, TRAIN, np.int8)  # for texts that name no split
        self._shared = np.zeros(image_count, bool)
        is_held_out, pairs = self._survey()
        self.lost = np.flatnonzero(is_held_out & self._broken)
        if not (images and source.own and self.used.any()):
            return
        originals = images.originals()
        if self.is_unsplit:
            # Copies with other metadata all get the lowest of their files' hashes.
            hashes = images.file_hashes.copy()
            np.minimum.at(hashes, originals, images.file_hashes)
            is_all_scored = source.kind in CHOOSING and "test" not in sizes
            sizes = sizes | {"test": 0} if is_all_scored else sizes
            self._assigned = _split_images(hashes[originals], self.used, pairs, sizes, where)
            if is_all_scored:
                self._assigned[self._assigned == TRAIN] = TEST
            is_held_out = self.used & (self._assigned != TRAIN)
        if source.kind in ("captions", *CHOOSING):
            self._original = originals
            is_held_out &= ~self._broken
            self._shared = np.isin(originals, originals[is_held_out])
            self._shared |= images.lookalikes_of(is_held_out)

    def _blocks(self) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield each part's split numbers (texts,) and image numbers (texts, 2)."""
        for part in self.text_parts:
            yield part.table["split"].to_numpy(), Matrix([part], "images").chunks[0]
            part.release()

    def _survey(self) -> tuple[NDArray[np.bool_], NDArray[np.integer] | None]:
        """Find the `used` images. Return those that the data holds out, and any unsplit pairs."""
        self.used = np.zeros_like(self._broken)
        self.is_unsplit = False
        is_held_out = np.zeros_like(self._broken)
        pairs = []
        for splits, images in self._blocks():
            is_held_out[images[~np.isin(splits, [*self._training, UNSPLIT])]] = True
            usable = images[~self._broken[images].any(axis=1)]
            self.used[usable] = True
            self.is_unsplit |= bool((splits == UNSPLIT).any())
            if self.is_unsplit and self._source.pictures == 2:
                pairs.append(usable)
        return is_held_out, np.concatenate(pairs) if pairs else None

    def __iter__(self) -> Iterator[Sorted]:
        start = 0
        for named_splits, both_images in self._blocks():
            images = both_images[:, : self._source.pictures]
            splits = self._assigned[images[:, 0]] if self.is_unsplit else named_splits
            broken = np.asarray(self._broken[images].any(axis=1))
            leaked = self._shared[images[:, 0]] & np.isin(splits, self._training) & ~broken
            rows = start + np.arange(len(images))
            yield Sorted(rows, splits, self._original[images], broken, leaked)
            start += len(images)

    def facts(self, rejected: Iterable[str]) -> dict[str, Any]:
        """Count what is kept and left out. `rejected` has the reasons of the index's rejects."""
        splits = self._source.splits
        texts = dict.fromkeys(splits, 0)
        skipped = Counter[str]()
        in_split = np.zeros((len(splits), len(self.used)), bool)
        for block in self:
            skipped.update({BROKEN: int(block.broken.sum()), SHARED: int(block.leaked.sum())})
            for number, split in enumerate(splits):
                examples = block.examples(number)
                texts[split] += len(examples)
                in_split[number, examples[:, 1:]] = True
        skipped.update(rejected)
        return {
            "texts": texts,
            "images": int(in_split.any(axis=0).sum()),
            "images_by_split": dict(zip(splits, in_split.sum(axis=1).tolist(), strict=True)),
            "training_images": int(in_split[self._training].any(axis=0).sum()),
            "training_texts": sum(texts[split] for split in self._source.train_splits),
            "split_by_hash": self.is_unsplit,
            "merged_copies": int((self._original != np.arange(len(self.used))).sum()),
            "skipped": dict(+skipped),  # The + drops counts of 0.
            "records": sum(texts.values()) + skipped.total(),
            "broken_images": int(self._broken.sum()),
        }
