"""The images of one micro-batch: loading them, augmenting them, and hiding their patches."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskmill.data.images.augment import DRAWS_PER_IMAGE
from maskmill.data.store.corpus import Corpus
from maskmill.masking.patches import cut, select_patches
from maskmill.models.api import Images
from maskmill.models.packing import pad_images
from maskmill.training.step import Step, load_images

Key = tuple[int, ...]  # an image's number and, if each example has its own version, its place


def square_patch(corpus: Corpus) -> int | None:
    """Return the side of a patch if the corpus gives squares of pixels, and otherwise None."""
    return math.isqrt(corpus.patch_width // 3) if corpus.form == "squares" else None


class ImageLoader:
    """Loads the images of the examples in `rows`, each once however many pairs show it.

    An example's augmentations and hidden patches come from its own draws, so all the objectives see
    the same version of its image.

    loaded: the images so far.
    kept: for each of those, (rows, columns) with True at the visible patches. None if all are.
    """

    def __init__(self, step: Step, rows: slice, augment: bool) -> None:
        self._step = step
        self._draws = step.draws[rows]
        self._augment = augment
        self._form = step.corpora[0].form
        self._patch = square_patch(step.corpora[0])
        self._index_of: dict[Key, int] = {}
        self._decoded: dict[int, NDArray] = {}  # by number, without augmentation
        self.loaded: list[NDArray] = []
        self.kept: list[NDArray[np.bool_]] | None = [] if step.settings.image_masking else None

    def load(self, numbers: NDArray[np.integer] | None) -> NDArray[np.int64]:
        """Load each example's images, and return their indices in `loaded`.

        numbers: (examples,) or (examples, images per example) image numbers. None gives every
            example an empty image, which has no patches.
        Returns (examples, images per example).
        """
        count = len(self._draws.keys)
        if numbers is None:
            if () not in self._index_of:  # The empty tuple is the key of the empty image.
                self._index_of[()] = len(self.loaded)
                self.loaded.append(self._decode(self._step.images[:1].ravel())[0][:0, :0])
                if self.kept is not None:
                    self.kept.append(np.zeros((0, 0), bool))
            return np.full((count, 1), self._index_of[()])
        numbers = numbers.reshape(count, -1).astype(np.int64)
        has_versions = self._augment or self.kept is not None
        keys = [
            (int(n), *place) if has_versions else (int(n),) for place, n in np.ndenumerate(numbers)
        ]
        missing = {key: n for n, key in enumerate(keys) if key not in self._index_of}
        self._index_of |= {key: len(self.loaded) + n for n, key in enumerate(missing)}
        self._add(numbers, np.array(list(missing.values()), np.int64))
        return np.array([self._index_of[key] for key in keys]).reshape(numbers.shape)

    def _decode(self, numbers: NDArray[np.int64]) -> list[NDArray]:
        new = np.setdiff1d(numbers, list(self._decoded))
        self._decoded |= zip(new.tolist(), load_images(self._step.corpora, new), strict=True)
        return [self._decoded[number] for number in numbers.tolist()]

    def _add(self, numbers: NDArray[np.int64], places: NDArray[np.int64]) -> None:
        """Load the images at these flat `places` of `numbers` (examples, images per example)."""
        per_example = numbers.shape[1]
        if self._augment:
            draws = self._draws.uniform("augment", DRAWS_PER_IMAGE * per_example)
            augment = draws.reshape(numbers.size, -1)[places]
            images = load_images(self._step.corpora, numbers.ravel()[places], augment)
        else:
            images = self._decode(numbers.ravel()[places])
        self.loaded += images
        masking = self._step.settings.image_masking
        if masking and self.kept is not None:
            strategy = self._step.image_strategy or masking.strategy
            own_draws = self._draws[places // per_example]
            masks = select_patches(images, strategy, masking.rate, own_draws, self._patch)
            self.kept += [~hidden for hidden in masks]

    def visible(self, indices: NDArray[np.int64]) -> Images:
        """Return these loaded images as the model takes them, without their hidden patches."""
        kept = None if self.kept is None else [self.kept[n] for n in indices]
        return pad_images([self.loaded[n] for n in indices], self._form, kept)

    def hidden(self, indices: NDArray[np.int64]) -> Images:
        """Return the hidden patches of these loaded images, as patches even if they are squares."""
        assert self.kept is not None
        patch = self._patch
        images = [cut(self.loaded[n], patch) if patch else self.loaded[n] for n in indices]
        return pad_images(images, "patches", [~self.kept[n] for n in indices])

    def patch_counts(self) -> Tensor | None:
        """Return (2,): the hidden patches and all patches so far. None without image masking."""
        if self.kept is None:
            return None
        total = sum(kept.size for kept in self.kept)
        return torch.tensor([total - sum(map(np.count_nonzero, self.kept)), total])
