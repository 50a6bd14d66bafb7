"""The examples of some splits of a store, with their images as the model takes them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskmill.data.edits.cache import Edits
from maskmill.data.images.augment import rand_augment
from maskmill.data.images.decoding import decode
from maskmill.data.images.patches import to_patches
from maskmill.data.images.squares import to_square
from maskmill.data.store.arrow import MappedTable, Matrix
from maskmill.data.store.leaks import screened
from maskmill.data.store.reading import FEATURES_FILE, Store
from maskmill.data.text.pmi_files import read_groups
from maskmill.masking.draws import permutation
from maskmill.settings import ImageSettings

# A corpus whose patches all fit in this much is decoded once per process.
_CACHE_BYTES = 256 << 20


class Corpus:
    """Examples are numbered from 0, in the store's order.

    features, groups, edits: the folders with a frozen network's outputs, the PMI groups and the
        editor's candidates, if they are used.
    screen: the folder that says which examples of the training splits may be pretrained on.
    shuffled: give every text the images of another example, the same ones in every epoch.
    text_only: give every image no patches.
    form: whether images are cut into patches, or squashed to squares.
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
        self.store, self.splits, self.form = store, splits, form
        self._settings, self._text_only = images, text_only
        self.selection = screened(screen, store) if screen else store.select(splits)
        self.rows, self.image_rows = self.selection.rows, self.selection.images
        if shuffled:
            self.image_rows = self.image_rows[permutation(len(self.rows), 0, 0, "control")]
        self.groups = read_groups(groups, store) if groups else None
        self.edits = Edits(edits, store) if edits else None
        self._features = None
        self.patch_width = 3 * images.patch**2
        if features:
            file = MappedTable(features / FEATURES_FILE, "features")
            store.check_origin(features, file.facts["fingerprint"])
            self._features, self._feature_shape = Matrix([file], "cells"), file.facts["shape"]
            self.patch_width = self._feature_shape[-1]
        small = store.image_count * 5 * images.size**2 <= _CACHE_BYTES
        self._decoded: dict[int, NDArray] | None = {} if small else None

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Corpus, self._arguments

    def __len__(self) -> int:
        return len(self.rows)

    def texts(self, examples: NDArray[np.integer]) -> tuple[NDArray, NDArray[np.int64]]:
        """Token ids (examples, max_tokens), and lengths with [CLS] and [SEP]."""
        rows = self.rows[examples]
        return self.store.token_ids[rows], (self.store.word_ids[rows] >= 0).sum(axis=1) + 2

    def values(self, column: str, examples: NDArray[np.integer] | None = None) -> list[Any]:
        return self.store.values(column, self.rows if examples is None else self.rows[examples])

    def each(self, column: str) -> Iterator[Any]:
        """A column's values without holding them all."""
        return self.store.each(column, self.rows)

    def token_blocks(self) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield the token ids and word numbers of all examples, some at a time."""
        for rows in np.array_split(self.rows, len(self) // 100_000 + 1):
            yield self.store.token_ids[rows], self.store.word_ids[rows]

    def images(
        self, image_rows: NDArray[np.integer], augment: NDArray[np.float64] | None = None
    ) -> list[NDArray]:
        """The images in `image_rows` of the store. `augment` has RandAugment's draws for each."""
        if self._text_only:
            return [np.zeros((0, 0, self.patch_width), np.uint8)] * len(image_rows)
        if self._features is not None:
            return list(self._features[image_rows].reshape(-1, *self._feature_shape))
        if augment is None:
            return [self._plain(row) for row in image_rows.tolist()]
        return [
            self.prepare(rand_augment(decode(self.store.image(row)), draws))
            for row, draws in zip(image_rows.tolist(), augment, strict=True)
        ]

    def image_identities(self, image_rows: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return a number for each image, which is the same for those that the model sees alike."""
        if self._text_only:
            return np.zeros(len(image_rows), np.int64)
        hashes = [part.table["pixel_hash"].to_numpy() for part in self.store.image_parts()]
        return np.unique(np.concatenate(hashes)[image_rows], return_inverse=True)[1]

    def prepare(self, image: Image.Image) -> NDArray:
        if self.form == "squares":
            return to_square(image, self._settings.size)
        return to_patches(image, self._settings)

    def _plain(self, row: int) -> NDArray:
        if self._decoded is not None and row in self._decoded:
            return self._decoded[row]
        image = self.prepare(decode(self.store.image(row)))
        if self._decoded is not None:
            self._decoded[row] = image
        return image
