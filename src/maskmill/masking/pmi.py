"""Scoring a corpus's collocations by pointwise mutual information (Uniform Masking, 2.3)."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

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
        return None


def score_ngrams(log_p: Callable[[int, int], Floats], length: int, score: str) -> Floats:
    """Score n-grams of `length`, given the log probability of their parts [start, stop).

    `paper` divides by the least probable segmentation, and `levine` by the most probable.
    """
    cuts = itertools.chain.from_iterable(
        itertools.combinations(range(1, length), n) for n in range(1, length)
    )
    products = np.array(
        [sum(log_p(a, b) for a, b in itertools.pairwise((0, *cut, length))) for cut in cuts]
    )
    return log_p(0, length) - (products.min(axis=0) if score == "paper" else products.max(axis=0))


def _flatten(captions: Iterable[Sequence[str]]) -> tuple[list[str], NDArray[np.int32], NDArray]:
    """The sorted vocabulary; all words' places in it, with -1 after each caption; the lengths."""
    seen: dict[str, int] = {}
    stream, lengths = array("i"), array("i")
    for caption in captions:
        stream.extend([seen.setdefault(word, len(seen)) for word in caption])
        stream.append(-1)
        lengths.append(len(caption))
    vocabulary = sorted(seen)
    renumber = np.full(len(seen) + 1, -1, np.int32)
    renumber[[seen[word] for word in vocabulary]] = np.arange(len(seen))
    return vocabulary, renumber[np.asarray(stream, np.int32)], np.asarray(lengths, np.int64)


def build_table(captions: Iterable[Sequence[str]], settings: PmiSettings) -> PmiTable:
    """Count, score, rank and cut the n-grams of `captions`, each a list of lower-cased words."""
    vocabulary, words, lengths = _flatten(captions)
    counts = np.bincount(words[words >= 0], minlength=len(vocabulary))
    # at[k][i] numbers the k-gram that starts at word i, and is -1 if that one is too rare.
    at = {1: np.where(np.append(counts, -1)[words] >= settings.min_count, words, -1)}
    log_p = {1: np.log(counts / max(1, lengths.sum()))}
    ngrams = {}
    for k in LENGTHS:
        # Both (k - 1)-grams inside a frequent k-gram are frequent, and in one caption.
        starts = np.flatnonzero((at[k - 1][:-1] >= 0) & (at[k - 1][1:] >= 0))
        keys = at[k - 1][starts].astype(np.int64) * len(vocabulary) + words[starts + k - 1]
        _, first, which, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        frequent = counts >= settings.min_count
        at[k] = np.full(len(words), -1, np.int32)
        at[k][starts] = np.where(frequent, frequent.cumsum() - 1, -1)[which]
        first, counts = starts[first[frequent]], counts[frequent]
        log_p[k] = np.log(counts / max(1, (lengths - k + 1).clip(min=0).sum()))

        def part(start: int, stop: int, first: NDArray = first) -> Floats:
            return log_p[stop - start][at[stop - start][first + start]]

        scores = score_ngrams(part, k, settings.score)
        # N-grams are numbered in lexical order and lexsort is stable, which settles last ties.
        ranked = np.lexsort((-counts, -scores.round(9)))
        keep = math.ceil(len(ranked) * Fraction(str(settings.keep_fraction)))
        best = ranked[: min(keep, settings.max_per_length)]
        spelled = words[first[best, None] + np.arange(k)]
        ngrams[k] = Ngrams(spelled, counts[best], scores[best], candidates=len(ranked))
    return PmiTable(vocabulary, ngrams)
