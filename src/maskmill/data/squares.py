"""A store's images as ViLEM takes them: squashed to a square, or already encoded."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskmill.data.arrow import MappedTable, Matrix
from maskmill.data.augment import rand_augment
from maskmill.data.images import decode
from maskmill.data.store import FEATURES_FILE, Store

# Images that all fit in this much are decoded once per process.
_CACHE_BYTES = 256 << 20


def to_squares(images: Iterable[Image.Image], size: int) -> NDArray[np.uint8]:
    """(images, size, size, 3)"""
    return np.stack([np.asarray(i.resize((size, size), Image.Resampling.BICUBIC)) for i in images])


class Squares:
    """states: the folder with a frozen encoder's outputs, which then stand in for the pixels."""

    def __init__(self, store: Store, size: int, states: Path | None = None) -> None:
        self._arguments, self._store, self._size = (store, size, states), store, size
        self._states = None
        if states:
            file = MappedTable(states / FEATURES_FILE, "features")
            store.check_origin(states, file.facts["fingerprint"])
            self._states, self._shape = Matrix([file], "cells"), file.facts["shape"]
        self._small = store.image_count * 3 * size**2 <= _CACHE_BYTES
        self._decoded: dict[int, NDArray[np.uint8]] = {}

    def __reduce__(self) -> tuple[type, tuple[Store, int, Path | None]]:
        return Squares, self._arguments

    def _plain(self, number: int) -> NDArray[np.uint8]:
        if number in self._decoded:
            return self._decoded[number]
        square = to_squares([decode(self._store.image(number))], self._size)[0]
        if self._small:
            self._decoded[number] = square
        return square

    def take(self, numbers: NDArray[np.integer], augment: NDArray | None = None) -> NDArray:
        """`augment` has RandAugment's draws for each."""
        if self._states is not None:
            return self._states[numbers].reshape(len(numbers), *self._shape)
        if augment is None:
            return np.stack([self._plain(number) for number in numbers.tolist()])
        images = (decode(self._store.image(number)) for number in numbers.tolist())
        return to_squares(map(rand_augment, images, augment), self._size)
