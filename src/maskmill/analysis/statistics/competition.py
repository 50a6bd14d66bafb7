"""Competitiveness: how often a run of one strategy beats a run of another."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from maskmill.analysis.arms import contenders
from maskmill.analysis.measures import MEASURE, is_rank
from maskmill.analysis.statistics.estimates import BOTH_NOISES, FINETUNING_NOISE
from maskmill.analysis.statistics.replicates import Measure, SeedScores

_MOST_SHUFFLES = 20_000


@dataclass(frozen=True)
class Competition:
    """`share` is (wins + ties / 2) / pairs. The p-values are one-sided, by permutation."""

    share: float
    pairs: int
    p_above: float
    p_below: float
    units: tuple[int, int]  # how many were shuffled: the focus's, and the others'
    noise: str = FINETUNING_NOISE


@cache
def _choices(total: int, chosen: int) -> NDArray[np.intp]:
    """Every way to choose, or else a fixed random sample of them. The first is the observed one."""
    if math.comb(total, chosen) <= _MOST_SHUFFLES:
        return np.array(list(itertools.combinations(range(total), chosen)))
    orders = np.random.default_rng(0).random((_MOST_SHUFFLES, total)).argsort(axis=1)
    orders[0] = np.arange(total)
    return orders[:, :chosen]


def compete(focus: Sequence[Sequence[float]], others: Sequence[Sequence[float]]) -> Competition:
    """Each inner list holds runs that are not independent. They change sides together."""
    units = [*focus, *others]
    values, sizes = np.concatenate(units), np.array([len(unit) for unit in units])
    ranks = pd.Series(values).rank().to_numpy()
    choices = _choices(len(units), len(focus))
    rank_sums = np.add.reduceat(ranks, sizes.cumsum() - sizes)[choices].sum(axis=1)
    ours = sizes[choices].sum(axis=1)
    pairs = ours * (len(values) - ours)
    shares = (rank_sums - ours * (ours + 1) / 2) / pairs
    tails = (np.mean(sign * (shares - shares[0]) > -1e-9) for sign in (1, -1))
    above, below = tails if len(focus) > 1 else (math.nan, math.nan)
    return Competition(shares[0], int(pairs[0]), above, below, (len(focus), len(others)))


def competition_in(
    cells: SeedScores, measure: Measure, rate: float, focus: str
) -> Competition | None:
    wanted = [(strategy, rate) for strategy in contenders(cells.strategies, focus)]
    configs = {c: runs for c, runs in cells.runs.get(measure, {}).items() if c in wanted}
    if (focus, rate) not in configs or len(configs) < 2:
        return None
    grouped = any(len(runs) > 1 for runs in configs.values())
    others = [u for c in configs if c[0] != focus for u in cells.units(measure, c, grouped)]
    found = compete(cells.units(measure, (focus, rate), grouped), others)
    return replace(found, noise=BOTH_NOISES) if grouped else found


def competitiveness(scores: pd.DataFrame, focus: str = "uniform") -> pd.DataFrame:
    """Per measure and rate: the share of (focus run, other run) `pairs` that the focus wins, with
    ties as halves, and the two-sided `p` of a permutation test."""
    cells = SeedScores(scores)
    rows = [
        (
            *measure,
            rate,
            c.share,
            c.pairs,
            np.minimum(1, 2 * min(c.p_above, c.p_below)),
            c.units[0],
            c.noise,
        )
        for measure, configs in cells.runs.items()
        if not is_rank(measure[2])
        for rate in sorted({rate for _, rate in configs})
        if (c := competition_in(cells, measure, rate, focus))
    ]
    return pd.DataFrame(
        rows, columns=[*MEASURE, "rate", "competitiveness", "pairs", "p", "n", "noise"]
    )


def chance_tails(focus: int, others: int, share: float) -> tuple[float, float]:
    """The one-sided p-values of a `share` that is known without its runs, to two decimals."""
    choices = _choices(focus + others, focus)
    shares = (choices.sum(axis=1) - focus * (focus - 1) / 2) / (focus * others)
    return float(np.mean(shares >= share - 0.005)), float(np.mean(shares <= share + 0.005))
