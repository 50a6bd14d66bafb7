"""The examples of some splits of a store, with their images as the model takes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskmill.core.settings import ImageSettings
from maskmill.data.edits.cache import Edits
from maskmill.data.images.augment import rand_augment
from maskmill.data.images.patches import to_patches
from maskmill.data.images.squares import to_square
from maskmill.data.store.arrow import MappedTable, Matrix
from maskmill.data.store.leaks import screened
from maskmill.data.store.reading import FEATURES_FILE, Store
from maskmill.data.text.pmi_files import read_groups
from maskmill.masking.draws import permutation

# A corpus whose patches all fit in this much is decoded once per process.
_CACHE_BYTES = 256 << 20


class Corpus:
    """The examples of some `splits` of a store, numbered from 0 in the store's order.

    features, groups, edits: the folders with a frozen network's outputs, the PMI groups and the
        editor's candidates, if they are used.
    screen: the leak filter's folder. If given, the examples are those of the training splits that
        the filter let through.
    shuffled: give every text the images of another example, the same ones in every epoch.
    text_only: give every image no patches.
    form: whether images are cut into patches, or squashed to squares.

    The attribute `rows`, (examples,), holds each example's text row in the store. `image_rows`,
    (examples, pictures), holds its image numbers.
    """

    def __init__(
        self,
        store: Store,
        splits: Sequence[str],
        images: ImageSettings,
        features: Path | None = None,
        groups: Path | None = None,
        shuffled: bool = False,
        text_only: bool = False,
        screen: Path | None = None,
        edits: Path | None = None,
        form: Literal["patches", "squares"] = "patches",
    ) -> None:
        options = (features, groups, shuffled, text_only, screen, edits, form)
        self._arguments = (store, splits, images, *options)
        self.store = store
        self.splits = splits
        self.form = form
        self._settings = images
        self._text_only = text_only
        self.selection = screened(screen, store) if screen else store.select(splits)
        self.rows = self.selection.rows
        self.image_rows = self.selection.images
        if shuffled:
            self.image_rows = self.image_rows[permutation(len(self.rows), 0, 0, "control")]
        self.groups = read_groups(groups, store) if groups else None
        self.edits = Edits(edits, store) if edits else None
        self._features = None
        self.patch_width = 3 * images.patch**2
        if features:
            file = MappedTable(features / FEATURES_FILE, "features")
            store.check_origin(features, file.facts["fingerprint"])
            self._features = Matrix([file], "cells")
            self._feature_shape = file.facts["shape"]
            self.patch_width = self._feature_shape[-1]
        fits_in_cache = store.image_count * 5 * images.size**2 <= _CACHE_BYTES
        self._decoded: dict[int, NDArray] | None = {} if fits_in_cache else None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Corpus, self._arguments

    def __len__(self) -> int:
        return len(self.rows)

    def texts(self, examples: NDArray[np.integer]) -> tuple[NDArray, NDArray[np.int64]]:
        """Return the token ids (examples, max_tokens), and the lengths with [CLS] and [SEP]."""
        rows = self.rows[examples]
        return self.store.token_ids[rows], (self.store.word_ids[rows] >= 0).sum(axis=1) + 2

    def values(self, column: str, examples: NDArray[np.integer] | None = None) -> list[Any]:
        """Return the values of a text column for these `examples`, or for all."""
        return self.store.values(column, self.rows if examples is None else self.rows[examples])

    def each(self, column: str) -> Iterator[Any]:
        """Yield the value of a text column for every example, without holding them all."""
        return self.store.each(column, self.rows)

    def first_captions(self, count: int | None) -> NDArray[np.int64]:
        """Return the examples, ordered by image, with at most the first `count` of each image."""
        by_image = np.argsort(self.image_rows[:, 0], kind="stable")
        images = self.image_rows[by_image, 0]
        position = np.arange(len(images)) - np.searchsorted(images, images)
        return by_image[position < (count or len(images))]

    def token_blocks(self) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield the token ids and word numbers of all examples, some at a time."""
        for rows in np.array_split(self.rows, len(self) // 100_000 + 1):
            yield self.store.token_ids[rows], self.store.word_ids[rows]

    def images(
        self, image_rows: NDArray[np.integer], augment: NDArray[np.float64] | None = None
    ) -> list[NDArray]:
        """Return the store's images with these numbers, in the form that the model takes.

        augment: RandAugment's draws, one row per image. Stored features are never augmented.
        """
        if self._text_only:
            return [np.zeros((0, 0, self.patch_width), np.uint8)] * len(image_rows)
        if self._features is not None:
            return list(self._features[image_rows].reshape(-1, *self._feature_shape))
        if augment is None:
            return [self._unaugmented(row) for row in image_rows.tolist()]
        return [
            self.prepare(rand_augment(self.store.decoded(row), draws))
            for row, draws in zip(image_rows.tolist(), augment, strict=True)
        ]

    def image_identities(self, image_rows: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return a number per image, equal for images that look the same to the model."""
        if self._text_only:
            return np.zeros(len(image_rows), np.int64)
        hashes = [part.table["pixel_hash"].to_numpy() for part in self.store.image_parts()]
        return np.unique(np.concatenate(hashes)[image_rows], return_inverse=True)[1]

    def prepare(self, image: Image.Image) -> NDArray:
        """Resize a decoded image to a square, or resize it and cut it into patches."""
        if self.form == "squares":
            return to_square(image, self._settings)
        return to_patches(image, self._settings)

    def _unaugmented(self, row: int) -> NDArray:
        if self._decoded is not None and row in self._decoded:
            return self._decoded[row]
        image = self.prepare(self.store.decoded(row))
        if self._decoded is not None:
            self._decoded[row] = image
        return image
