"""Random numbers as a pure function of (seed, epoch, example, purpose, column).

Nothing here has state, so an example gets the same draws whatever its batch, worker or rank,
and after resuming. The mixer is SplitMix64's, which does not change with NumPy's version.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _mix(state: NDArray[np.uint64], value: ArrayLike) -> NDArray[np.uint64]:
    """Hash `value` into `state`: return output number `value` of SplitMix64 from that state."""
    increment = np.uint64(0x9E3779B97F4A7C15)
    x = state + (np.atleast_1d(value).astype(np.uint64) + np.uint64(1)) * increment
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


@dataclass(frozen=True)
class Draws:
    """One independent stream of random numbers per example.

    The methods take a `purpose`, which is any name. The same purpose gives the same numbers again,
    and different purposes give independent ones.
    """

    keys: NDArray[np.uint64]  # (examples,): a hash of the seed, the epoch and the example's number

    @classmethod
    def keyed(cls, seed: int, epoch: ArrayLike, examples: ArrayLike) -> "Draws":
        """Return the draws of these `examples`. `epoch` is one number, or one per example."""
        seed_key = _mix(np.zeros(1, np.uint64), seed)
        epoch_keys = _mix(seed_key, epoch)
        return cls(_mix(epoch_keys, examples))

    def __getitem__(self, rows: NDArray | slice) -> "Draws":
        return Draws(self.keys[rows])

    def uniform(self, purpose: str, columns: int, start: int = 0) -> NDArray[np.float64]:
        """Return (examples, columns) uniform numbers on [0, 1), beginning at column `start`.

        Asking for more columns does not change the first ones.
        """
        rows = np.arange(len(self.keys))[:, None]
        return self.uniform_at(purpose, rows, np.arange(start, start + columns))

    def uniform_at(self, purpose: str, rows: NDArray, columns: NDArray) -> NDArray[np.float64]:
        """Return the entries [rows, columns] of `uniform`, without computing the others."""
        bits = _mix(_mix(self.keys, zlib.crc32(purpose.encode()))[rows], columns)
        top_53_bits = (bits >> np.uint64(11)).view(np.int64)  # Signed integers convert faster.
        return np.multiply(top_53_bits, 2.0**-53, dtype=np.float64)

    def per_unit(self, purpose: str, unit_ids: NDArray[np.integer]) -> NDArray[np.float64]:
        """Return (examples, tokens) numbers on [0, 1), equal within a word or group.

        unit_ids: (examples, tokens), each token's word or group number.
        """
        return self.uniform_at(purpose, np.arange(len(self.keys))[:, None], unit_ids.clip(min=0))

    def below(self, purpose: str, limit: ArrayLike, columns: int = 1) -> NDArray[np.int64]:
        """Return (examples, columns) uniform integers from 0 to `limit` - 1."""
        return (self.uniform(purpose, columns) * np.asarray(limit)).astype(np.int64)


def shuffled(positions: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return the entries at `positions` of a permutation of range(size), without building it.

    A Feistel network permutes the numbers below the next power of four. A result that is `size` or
    more goes through the network again, until it is in range.
    """
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = Draws.keyed(seed, epoch, np.arange(8)).keys
    values = positions.astype(np.uint64)
    pending = np.ones(len(positions), bool)
    while pending.any():
        left = values[pending] >> half_bits
        right = values[pending] & low_mask
        for key in round_keys[:, None]:
            left, right = right, left ^ (_mix(key, right) & low_mask)
        values[pending] = left << half_bits | right
        pending = values >= size
    return values.astype(np.int64)


def permutation(size: int, seed: int, epoch: int, purpose: str) -> NDArray[np.int64]:
    """Return a permutation of range(size) that depends only on the arguments."""
    draws = Draws.keyed(seed, epoch, np.arange(size)).uniform(purpose, 1)[:, 0]
    return np.argsort(draws, kind="stable")
