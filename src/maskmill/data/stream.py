"""One endless stream of examples, cut into optimiser steps, ranks and micro-batches."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.errors import InputError
from maskmill.masking.draws import Draws, permutation, shuffled

# The order of a longer stream is computed place by place, so it takes no memory.
_SORTED_UP_TO = 1 << 20


class Stream:
    """Epoch after epoch of `size` examples, each epoch in an order of its own."""

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        self.size, self.batch_size, self.seed = size, batch_size, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def step(self, step: int) -> tuple[NDArray[np.int64], Draws]:
        """The examples of one global batch, and their random draws."""
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), self.size)
        examples = np.empty(self.batch_size, np.int64)
        for epoch in np.unique(epochs).tolist():
            examples[epochs == epoch] = self._at(epoch, places[epochs == epoch])
        return examples, Draws.keyed(self.seed, epochs, examples)

    def _at(self, epoch: int, places: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.size > _SORTED_UP_TO:
            return shuffled(places, self.size, self.seed, epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, permutation(self.size, self.seed, epoch, "order")
        return self._order[places]


@dataclass(frozen=True)
class BatchSplit:
    """How one global batch is shared out."""

    batch_size: int
    ranks: int = 1
    micro_batch: int | None = None

    def __post_init__(self) -> None:
        if self.batch_size % self.ranks:
            raise InputError(
                f"a batch of {self.batch_size} does not divide among {self.ranks} devices. Set "
                f"compute.devices to {_nearest_divisors(self.batch_size, self.ranks)}."
            )
        share = self.batch_size // self.ranks
        if share % self._micro:
            raise InputError(
                f"a batch of {self.batch_size} is not a multiple of {self._micro * self.ranks} "
                f"({self._micro} at a time x {self.ranks} devices). Set micro_batch to "
                f"{_nearest_divisors(share, self._micro)}."
            )

    @property
    def _micro(self) -> int:
        share = self.batch_size // self.ranks
        return min(share, self.micro_batch or share)

    def micro_batches(self, rank: int) -> list[slice]:
        share = self.batch_size // self.ranks
        starts = range(rank * share, (rank + 1) * share, self._micro)
        return [slice(start, start + self._micro) for start in starts]


def _nearest_divisors(total: int, near: int) -> str:
    divisors = [n for n in range(1, total + 1) if total % n == 0]
    nearest = [n for n in divisors if n < near][-1:] + [n for n in divisors if n > near][:1]
    return " or ".join(map(str, nearest))


def other_examples(
    image_of: NDArray[np.integer], examples: NDArray[np.int64], draws: Draws, count: int
) -> NDArray[np.int64]:
    """(examples, count): uniformly drawn examples whose image is not that example's own.

    `image_of` must hold at least two different images.
    """
    others = draws.below("negatives 0", len(image_of), count)
    attempt = 0
    while (same := image_of[others] == image_of[examples][:, None]).any():
        attempt += 1
        others = np.where(same, draws.below(f"negatives {attempt}", len(image_of), count), others)
    return others


def require_two_images(image_of: NDArray[np.integer], where: object) -> None:
    if image_of[-1] == image_of[0] and (image_of == image_of[0]).all():
        raise InputError(f"{where}: matching needs at least two training images, and this has one.")
