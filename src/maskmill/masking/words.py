"""Captions as one array of word numbers, which is how ten million of them fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

END = -1
WordStream = NDArray[np.int32]  # each caption's word numbers, then END


@dataclass(frozen=True)
class Words:
    """Captions as a stream of word numbers, with the vocabulary that those numbers index."""

    vocabulary: list[str]
    stream: WordStream

    @classmethod
    def of(cls, captions: Iterable[Sequence[str]]) -> "Words":
        """Number the words of `captions` in the order in which they first appear."""
        numbers: dict[str, int] = {}
        stream: list[int] = []
        for caption in captions:
            stream.extend(numbers.setdefault(word, len(numbers)) for word in caption)
            stream.append(END)
        return cls(list(numbers), np.array(stream, np.int32))


def bounds(stream: WordStream) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each caption starts in `stream`, and how many words it has."""
    ends = np.flatnonzero(stream == END)
    lengths = np.diff(ends, prepend=-1) - 1
    return ends - lengths, lengths


def ranges(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return the concatenation of range(start, start + length) for each start and length."""
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())


def take(
    stream: WordStream, captions: NDArray, max_words: NDArray[np.integer] | None = None
) -> WordStream:
    """Return a stream of only some `captions`, which are given as indices or as a mask.

    With `max_words`, each of those captions is truncated to its entry there.
    """
    all_starts, all_lengths = bounds(stream)
    starts = all_starts[captions]
    lengths = all_lengths[captions]
    if max_words is not None:
        lengths = np.minimum(lengths, max_words)
    taken = stream[ranges(starts, lengths + 1)]
    taken[(lengths + 1).cumsum() - 1] = END
    return taken


def blocks(size: int, step: int = 1 << 22) -> Iterator[slice]:
    """Yield slices of at most `step` entries that cover range(size)."""
    return (slice(start, min(size, start + step)) for start in range(0, size, step))
