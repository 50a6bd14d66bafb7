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

from maskmill.core.settings import PmiSettings
from maskmill.masking.words import Words, blocks, bounds

LENGTHS = (2, 3, 4, 5)  # of the n-grams, in words
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Ngrams:
    """The kept n-grams of one length, best first."""

    words: NDArray[np.int32]  # (n-grams, length): indices into the table's vocabulary
    counts: NDArray[np.int64]  # (n-grams,): occurrences in the corpus
    scores: Floats  # (n-grams,): PMI, in nats
    candidates: int  # how many n-grams were frequent enough to score, before the best were kept


@dataclass(frozen=True)
class PmiTable:
    """The n-grams that the `pmi` strategy masks as a whole."""

    vocabulary: list[str]
    ngrams: dict[int, Ngrams]  # by length

    def spell(self, length: int, limit: int | None = None) -> list[str]:
        """Return the n-grams of `length` as text, best first, and at most `limit` of them."""
        rows = self.ngrams[length].words[:limit].tolist()
        return [" ".join(self.vocabulary[word] for word in row) for row in rows]

    def problem(self) -> str | None:
        """Return why masking by this table would not be masking by PMI, or else None."""
        if not any(len(kept.counts) for kept in self.ngrams.values()):
            return "the PMI table is empty, so pmi masks as whole_word does. Lower pmi.min_count."
        if all(len(kept.counts) == kept.candidates for kept in self.ngrams.values()):
            return (
                "no n-gram was cut from the PMI table, so the score has no effect. "
                "For a small corpus, set pmi.keep_fraction to 0.5."
            )
        return None

    def caveat(self) -> str | None:
        """Return a warning if this table would not mask as the paper's does, or else None."""
        if problem := self.problem():
            return problem
        uncut = [
            length
            for length, kept in self.ngrams.items()
            if len(kept.counts) > 1 and len(kept.counts) == kept.candidates
        ]
        if uncut:
            return (
                f"no n-gram of {', '.join(map(str, uncut))} words was cut from the PMI table, so "
                "the score has no effect on those. Lower keep_fraction or min_count."
            )
        return None


def score_ngrams(log_p: Callable[[int, int], Floats], length: int, score: str) -> Floats:
    """Return the PMI of each n-gram of `length` words.

    log_p: `log_p(start, stop)` gives the log probability of words [start, stop) of each n-gram.
    score: "paper" divides an n-gram's probability by that of its least probable segmentation, and
        "levine" by that of its most probable.
    """
    cuts = itertools.chain.from_iterable(
        itertools.combinations(range(1, length), n) for n in range(1, length)
    )
    # A generator holds one array at a time: with a min_count of 1, each is as long as the corpus.
    segmentation_log_ps = (
        sum(log_p(start, stop) for start, stop in itertools.pairwise((0, *cut, length)))
        for cut in cuts
    )
    extreme: Any = np.minimum if score == "paper" else np.maximum
    return log_p(0, length) - functools.reduce(extreme, segmentation_log_ps)


def _count_frequent(
    shorter: NDArray[np.int32],
    words: NDArray[np.int32],
    k: int,
    vocabulary_size: int,
    min_count: int,
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
    """Find, number and count the k-grams that occur at least `min_count` times.

    shorter: for each position in the corpus, the number of the frequent (k - 1)-gram that starts
        there, or -1.
    words: the same for single words.
    Returns the same array for k-grams, each frequent k-gram's count, and one position of each.
    """
    # Both (k - 1)-grams inside a frequent k-gram are frequent, and in one caption.
    possible = (shorter[:-1] >= 0) & (shorter[1:] >= 0)

    def keys_by_block() -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Yield the start positions of possible k-grams, and a key that identifies each."""
        for block in blocks(len(possible)):
            starts = block.start + np.flatnonzero(possible[block])
            yield starts, shorter[starts].astype(np.int64) * vocabulary_size + words[starts + k - 1]

    keys = np.empty(possible.sum(), np.int64)
    filled = 0
    for _, block_keys in keys_by_block():
        keys[filled : filled + len(block_keys)] = block_keys
        filled += len(block_keys)
    keys.sort()
    # Once sorted, a frequent key appears again `min_count` - 1 entries further on. Keep only the
    # first entry of each such key.
    repeats = keys[min_count - 1 :] == keys[: max(0, len(keys) - min_count + 1)]
    repeats[1:] &= keys[1 : len(repeats)] != keys[: max(0, len(repeats) - 1)]
    firsts = np.flatnonzero(repeats)
    frequent = keys[firsts]
    counts = np.searchsorted(keys, frequent, side="right") - firsts
    del keys, repeats
    kgram_at = np.full(len(words), -1, np.int32)
    positions = np.empty(len(frequent), np.int64)
    if len(frequent):
        for starts, block_keys in keys_by_block():
            numbers = np.searchsorted(frequent, block_keys).clip(max=len(frequent) - 1)
            is_frequent = frequent[numbers] == block_keys
            kgram_at[starts[is_frequent]] = numbers[is_frequent]
            positions[numbers[is_frequent]] = starts[is_frequent]
    return kgram_at, counts, positions


def build_table(corpus: Words, settings: PmiSettings) -> PmiTable:
    """Count and score the n-grams of `corpus`, whose words are lower-cased. Keep the best."""
    stream = corpus.stream
    min_count = max(1, settings.min_count)
    caption_lengths = bounds(corpus.stream)[1]
    # Entry 0 counts END, and entry n + 1 counts word n.
    word_counts = np.zeros(len(corpus.vocabulary) + 1, np.int64)
    for block in blocks(len(stream)):
        word_counts += np.bincount(stream[block] + 1, minlength=len(word_counts))
    frequent_words = np.flatnonzero(word_counts[1:] >= min_count).tolist()
    kept_words = sorted(frequent_words, key=corpus.vocabulary.__getitem__)
    renumber = np.full(len(word_counts), -1, np.int32)  # END finds the last entry.
    renumber[kept_words] = np.arange(len(kept_words))
    # ngram_at[k][i] is the number of the k-gram that starts at word i, or -1 if that is too rare.
    ngram_at = {1: renumber[stream]}
    log_p = {1: np.log(word_counts[1:][kept_words] / max(1, caption_lengths.sum()))}
    ngrams = {}
    for k in LENGTHS:
        ngram_at[k], counts, positions = _count_frequent(
            ngram_at[k - 1], ngram_at[1], k, len(kept_words), min_count
        )
        log_p[k] = np.log(counts / max(1, (caption_lengths - k + 1).clip(min=0).sum()))

        def part_log_p(start: int, stop: int, positions: NDArray = positions) -> Floats:
            return log_p[stop - start][ngram_at[stop - start][positions + start]]

        scores = score_ngrams(part_log_p, k, settings.score)
        # N-grams are numbered in lexical order and lexsort is stable, which breaks remaining ties.
        best_first = np.lexsort((-counts, -scores.round(9)))
        keep = math.ceil(len(best_first) * Fraction(str(settings.keep_fraction)))
        best = best_first[: min(keep, settings.max_per_length)]
        words = ngram_at[1][positions[best, None] + np.arange(k)]
        ngrams[k] = Ngrams(words, counts[best], scores[best], candidates=len(best_first))
    return PmiTable([corpus.vocabulary[word] for word in kept_words], ngrams)
