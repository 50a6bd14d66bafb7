"""Captions as one array of word numbers, which is how ten million of them fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

END = -1
Stream = NDArray[np.int32]  # each caption's word numbers, then END


@dataclass(frozen=True)
class Words:
    vocabulary: list[str]
    stream: Stream

    @classmethod
    def of(cls, captions: Iterable[Sequence[str]]) -> "Words":
        seen: dict[str, int] = {}
        numbered = ([*(seen.setdefault(word, len(seen)) for word in c), END] for c in captions)
        stream = np.array([number for caption in numbered for number in caption], np.int32)
        return cls(list(seen), stream)


def bounds(stream: Stream) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each caption starts, and how many words it has."""
    ends = np.flatnonzero(stream == END)
    lengths = np.diff(ends, prepend=-1) - 1
    return ends - lengths, lengths


def ranges(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """The ranges from each start, end to end."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def take(stream: Stream, captions: NDArray, most: NDArray[np.integer] | None = None) -> Stream:
    """Some of the captions, each cut to its `most` words."""
    starts, lengths = (values[captions] for values in bounds(stream))
    lengths = lengths if most is None else np.minimum(lengths, most)
    taken = stream[ranges(starts, lengths + 1)]
    taken[(lengths + 1).cumsum() - 1] = END
    return taken


def blocks(size: int, step: int = 1 << 22) -> Iterator[slice]:
    return (slice(start, min(size, start + step)) for start in range(0, size, step))
