"""Random numbers as a pure function of (seed, epoch, example, purpose, column).

Nothing here has state, so an example gets the same draws whatever its batch, worker or rank,
and after resuming. The mixer is SplitMix64's, which does not change with NumPy's version.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _mix(state: NDArray[np.uint64], value: ArrayLike) -> NDArray[np.uint64]:
    x = state + (np.atleast_1d(value).astype(np.uint64) + np.uint64(1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


@dataclass(frozen=True)
class Draws:
    """One independent stream of random numbers per example."""

    keys: NDArray[np.uint64]

    @classmethod
    def keyed(cls, seed: int, epoch: ArrayLike, examples: ArrayLike) -> "Draws":
        """`epoch` is one number, or one per example."""
        return cls(_mix(_mix(_mix(np.zeros(1, np.uint64), seed), epoch), examples))

    def __getitem__(self, rows: NDArray | slice) -> "Draws":
        return Draws(self.keys[rows])

    def uniform(self, purpose: str, columns: int, start: int = 0) -> NDArray[np.float64]:
        """(examples, columns) on [0, 1). Asking for more columns leaves the first ones alone."""
        rows = np.arange(len(self.keys))[:, None]
        return self.uniform_at(purpose, rows, np.arange(start, start + columns))

    def uniform_at(self, purpose: str, rows: NDArray, columns: NDArray) -> NDArray[np.float64]:
        """Those entries of `uniform`, without drawing the others."""
        bits = _mix(_mix(self.keys, zlib.crc32(purpose.encode()))[rows], columns)
        whole = (bits >> np.uint64(11)).view(np.int64)  # Signed ones convert faster.
        return np.multiply(whole, 2.0**-53, dtype=np.float64)

    def per_unit(self, purpose: str, unit_ids: NDArray[np.integer]) -> NDArray[np.float64]:
        """(examples, tokens) on [0, 1), the same for the tokens of one word or group."""
        return self.uniform_at(purpose, np.arange(len(self.keys))[:, None], unit_ids.clip(min=0))

    def below(self, purpose: str, limit: ArrayLike, columns: int = 1) -> NDArray[np.int64]:
        """(examples, columns) of whole numbers from 0 to `limit` - 1."""
        return (self.uniform(purpose, columns) * np.asarray(limit)).astype(np.int64)


def shuffled(places: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Those places of a permutation of `size` numbers, without holding the rest.

    A Feistel network permutes the next power of four. What lands beyond `size` goes round again.
    """
    bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low, keys = (np.uint64(1) << bits) - np.uint64(1), Draws.keyed(seed, epoch, np.arange(8)).keys
    values, going = places.astype(np.uint64), np.ones(len(places), bool)
    while going.any():
        left, right = values[going] >> bits, values[going] & low
        for key in keys[:, None]:
            left, right = right, left ^ (_mix(key, right) & low)
        values[going] = left << bits | right
        going = values >= size
    return values.astype(np.int64)


def permutation(size: int, seed: int, epoch: int, purpose: str) -> NDArray[np.int64]:
    draws = Draws.keyed(seed, epoch, np.arange(size)).uniform(purpose, 1)[:, 0]
    return np.argsort(draws, kind="stable")
