"""One endless stream of examples, cut into optimiser steps, ranks and micro-batches."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.masking.draws import Draws, permutation, shuffled

# Up to this many examples, an epoch's order is held in memory. For more, each position in the
# order is computed when it is needed.
_SORTED_UP_TO = 1 << 20


class Stream:
    """Repeats `size` examples epoch after epoch, and shuffles each epoch differently."""

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        # The latest epoch and its order are cached.
        self._epoch = -1
        self._order = np.empty(0, np.int64)

    def step(self, step: int) -> tuple[NDArray[np.int64], Draws]:
        """Return the example numbers of one global batch, (batch_size,), and their draws.

        A batch may span several epochs.
        """
        stream_positions = step * self.batch_size + np.arange(self.batch_size)
        epochs, positions = np.divmod(stream_positions, self.size)
        examples = np.empty(self.batch_size, np.int64)
        for epoch in np.unique(epochs).tolist():
            in_epoch = epochs == epoch
            examples[in_epoch] = self._examples_at(epoch, positions[in_epoch])
        return examples, Draws.keyed(self.seed, epochs, examples)

    def _examples_at(self, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.size > _SORTED_UP_TO:
            return shuffled(positions, self.size, self.seed, epoch)
        if epoch != self._epoch:
            self._order = permutation(self.size, self.seed, epoch, "order")
            self._epoch = epoch
        return self._order[positions]


@dataclass(frozen=True)
class BatchSplit:
    """How one global batch is divided among ranks, and into micro-batches on each rank."""

    batch_size: int
    ranks: int = 1  # the number of processes
    micro_batch: int | None = None  # the most examples that a rank takes at a time; None for all

    def __post_init__(self) -> None:
        if self.batch_size % self.ranks:
            raise InputError(
                f"a batch of {self.batch_size} does not divide among {self.ranks} devices. Set "
                f"compute.devices to {_nearest_divisors(self.batch_size, self.ranks)}."
            )
        per_rank = self.batch_size // self.ranks
        if per_rank % self._micro_size:
            raise InputError(
                f"a batch of {self.batch_size} is not a multiple of "
                f"{self._micro_size * self.ranks} ({self._micro_size} at a time x {self.ranks} "
                f"devices). Set micro_batch to {_nearest_divisors(per_rank, self._micro_size)}."
            )

    @property
    def _micro_size(self) -> int:
        per_rank = self.batch_size // self.ranks
        return min(per_rank, self.micro_batch or per_rank)

    def micro_batches(self, rank: int) -> list[slice]:
        """Return the slices of the global batch that `rank` computes, in order."""
        per_rank = self.batch_size // self.ranks
        starts = range(rank * per_rank, (rank + 1) * per_rank, self._micro_size)
        return [slice(start, start + self._micro_size) for start in starts]


def _nearest_divisors(total: int, near: int) -> str:
    """Return the divisors of `total` just below and above `near`, as text: "32 or 64"."""
    divisors = [n for n in range(1, total + 1) if total % n == 0]
    below = [n for n in divisors if n < near]
    above = [n for n in divisors if n > near]
    return " or ".join(map(str, below[-1:] + above[:1]))


def other_examples(
    image_of: NDArray[np.integer], examples: NDArray[np.int64], draws: Draws, count: int
) -> NDArray[np.int64]:
    """Draw `count` negatives for each example: uniformly, among the examples of other images.

    image_of: each example's image number, for the whole data set. It must hold at least two
        different images.
    Returns example numbers of shape (examples, count).
    """
    others = draws.below("negatives 0", len(image_of), count)
    attempt = 0
    while True:
        same_image = image_of[others] == image_of[examples][:, None]
        if not same_image.any():
            return others
        attempt += 1
        redrawn = draws.below(f"negatives {attempt}", len(image_of), count)
        others = np.where(same_image, redrawn, others)


def require_two_images(image_of: NDArray[np.integer], where: object) -> None:
    """Refuse data whose examples all have the same image, since it offers no negatives."""
    if image_of[-1] == image_of[0] and (image_of == image_of[0]).all():
        raise InputError(f"{where}: matching needs at least two training images, and this has one.")
