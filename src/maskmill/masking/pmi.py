"""Scoring a corpus's collocations by pointwise mutual information (Uniform Masking, 2.3)."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.words import Words, blocks, bounds
from maskmill.settings import PmiSettings

LENGTHS = (2, 3, 4, 5)
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Ngrams:
    """The kept n-grams of one length, best first."""

    words: NDArray[np.int32]  # (n-grams, length): places in the table's vocabulary
    counts: NDArray[np.int64]
    scores: Floats
    candidates: int  # how many passed the count threshold, before the cut


@dataclass(frozen=True)
class PmiTable:
    vocabulary: list[str]
    ngrams: dict[int, Ngrams]

    def spell(self, length: int, limit: int | None = None) -> list[str]:
        rows = self.ngrams[length].words[:limit].tolist()
        return [" ".join(self.vocabulary[word] for word in row) for row in rows]

    def caveat(self) -> str | None:
        """Why this table would not mask as the paper's does, if it would not."""
        if not any(len(kept.counts) for kept in self.ngrams.values()):
            return "the PMI table is empty, so pmi masks as whole_word does. Lower min_count."
        if all(len(kept.counts) == kept.candidates for kept in self.ngrams.values()):
            return (
                "no n-gram was cut from the PMI table, so the score has no effect. "
                "For a small corpus, set keep_fraction to 0.5."
            )
        uncut = [n for n, kept in self.ngrams.items() if 1 < len(kept.counts) == kept.candidates]
        if uncut:
            return (
                f"no n-gram of {', '.join(map(str, uncut))} words was cut from the PMI table, so "
                "the score has no effect on those. Lower keep_fraction or min_count."
            )
        return None


def score_ngrams(log_p: Callable[[int, int], Floats], length: int, score: str) -> Floats:
    """Score n-grams of `length`, given the log probability of their parts [start, stop).

    `paper` divides by the least probable segmentation, and `levine` by the most probable.
    """
    cuts = itertools.chain.from_iterable(
        itertools.combinations(range(1, length), n) for n in range(1, length)
    )
    products = (sum(log_p(a, b) for a, b in itertools.pairwise((0, *cut, length))) for cut in cuts)
    # One at a time: with a min_count of 1, each is as long as the corpus.
    extreme: Any = np.minimum if score == "paper" else np.maximum
    return log_p(0, length) - functools.reduce(extreme, products)


def _frequent(
    shorter: NDArray[np.int32], words: NDArray[np.int32], k: int, size: int, least: int
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
    """Count the k-grams, given the numbers of the frequent (k - 1)-grams at each place.

    Returns the same for k, and each frequent k-gram's count and one of its places.
    """
    # Both (k - 1)-grams inside a frequent k-gram are frequent, and in one caption.
    possible = (shorter[:-1] >= 0) & (shorter[1:] >= 0)

    def keys_by_block() -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        for block in blocks(len(possible)):
            starts = block.start + np.flatnonzero(possible[block])
            yield starts, shorter[starts].astype(np.int64) * size + words[starts + k - 1]

    keys, filled = np.empty(possible.sum(), np.int64), 0
    for _, some in keys_by_block():
        keys[filled : filled + len(some)] = some
        filled += len(some)
    keys.sort()
    # In sorted keys, a frequent one is the same `least` - 1 places further on.
    repeats = keys[least - 1 :] == keys[: max(0, len(keys) - least + 1)]
    repeats[1:] &= keys[1 : len(repeats)] != keys[: max(0, len(repeats) - 1)]
    frequent = keys[firsts := np.flatnonzero(repeats)]
    counts = np.searchsorted(keys, frequent, side="right") - firsts
    del keys, repeats
    at, place = np.full(len(words), -1, np.int32), np.empty(len(frequent), np.int64)
    for starts, some in keys_by_block() if len(frequent) else ():
        numbers = np.searchsorted(frequent, some).clip(max=len(frequent) - 1)
        found = frequent[numbers] == some
        at[starts[found]], place[numbers[found]] = numbers[found], starts[found]
    return at, counts, place


def build_table(corpus: Words, settings: PmiSettings) -> PmiTable:
    """Count, score, rank and cut the n-grams of `corpus`, whose words are lower-cased."""
    stream, least, lengths = corpus.stream, max(1, settings.min_count), bounds(corpus.stream)[1]
    seen = np.zeros(len(corpus.vocabulary) + 1, np.int64)
    for block in blocks(len(stream)):
        seen += np.bincount(stream[block] + 1, minlength=len(seen))
    kept = sorted(np.flatnonzero(seen[1:] >= least).tolist(), key=corpus.vocabulary.__getitem__)
    renumber = np.full(len(seen), -1, np.int32)  # END finds the last entry.
    renumber[kept] = np.arange(len(kept))
    # at[k][i] numbers the k-gram that starts at word i, and is -1 if that one is too rare.
    at = {1: renumber[stream]}
    log_p = {1: np.log(seen[1:][kept] / max(1, lengths.sum()))}
    ngrams = {}
    for k in LENGTHS:
        at[k], counts, place = _frequent(at[k - 1], at[1], k, len(kept), least)
        log_p[k] = np.log(counts / max(1, (lengths - k + 1).clip(min=0).sum()))

        def part(start: int, stop: int, place: NDArray = place) -> Floats:
            return log_p[stop - start][at[stop - start][place + start]]

        scores = score_ngrams(part, k, settings.score)
        # N-grams are numbered in lexical order and lexsort is stable, which settles last ties.
        ranked = np.lexsort((-counts, -scores.round(9)))
        keep = math.ceil(len(ranked) * Fraction(str(settings.keep_fraction)))
        best = ranked[: min(keep, settings.max_per_length)]
        spelled = at[1][place[best, None] + np.arange(k)]
        ngrams[k] = Ngrams(spelled, counts[best], scores[best], candidates=len(ranked))
    return PmiTable([corpus.vocabulary[word] for word in kept], ngrams)
