"""Competitiveness: how often a run of one strategy beats a run of another."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from maskmill.analysis.arms import masking_strategies
from maskmill.analysis.measures import MEASURE, is_rank
from maskmill.analysis.statistics.estimates import BOTH_NOISES, FINETUNING_NOISE
from maskmill.analysis.statistics.replicates import Measure, SeedScores

_MAX_PERMUTATIONS = 20_000


@dataclass(frozen=True)
class Competition:
    """How the runs of the strategy in focus fare against the runs of the other strategies.

    `share` is (wins + ties / 2) / pairs. The p-values are one-sided, from a permutation test.
    """

    share: float
    pairs: int
    p_above: float
    p_below: float
    groups: tuple[int, int]  # independent groups of runs: of the focus, and of the others
    noise: str = FINETUNING_NOISE


@cache
def _subsets(total: int, chosen: int) -> NDArray[np.intp]:
    """Return (subsets, chosen) indices: all subsets of range(total), or a fixed random sample.

    The first row is range(chosen), which is the subset that was observed.
    """
    if math.comb(total, chosen) <= _MAX_PERMUTATIONS:
        return np.array(list(itertools.combinations(range(total), chosen)))
    orders = np.random.default_rng(0).random((_MAX_PERMUTATIONS, total)).argsort(axis=1)
    orders[0] = np.arange(total)
    return orders[:, :chosen]


def compete(focus: Sequence[Sequence[float]], others: Sequence[Sequence[float]]) -> Competition:
    """Compare two sets of scores by the Mann-Whitney statistic, with a permutation test.

    Each inner list holds runs that are not independent, so a permutation moves them together.
    """
    groups = [*focus, *others]
    values = np.concatenate(groups)
    sizes = np.array([len(group) for group in groups])
    ranks = pd.Series(values).rank().to_numpy()
    group_rank_sums = np.add.reduceat(ranks, sizes.cumsum() - sizes)

    # From here on, each array has one entry per permutation. The first is the observed one.
    subsets = _subsets(len(groups), len(focus))
    rank_sums = group_rank_sums[subsets].sum(axis=1)
    focus_runs = sizes[subsets].sum(axis=1)
    pairs = focus_runs * (len(values) - focus_runs)
    shares = (rank_sums - focus_runs * (focus_runs + 1) / 2) / pairs

    p_above = p_below = math.nan
    if len(focus) > 1:
        p_above = float(np.mean(shares - shares[0] > -1e-9))
        p_below = float(np.mean(shares[0] - shares > -1e-9))
    return Competition(shares[0], int(pairs[0]), p_above, p_below, (len(focus), len(others)))


def competition_in(
    cells: SeedScores, measure: Measure, rate: float, focus: str
) -> Competition | None:
    """Compare `focus` with the other strategies at one rate. Return None if a side has no runs."""
    wanted = [(strategy, rate) for strategy in masking_strategies(cells.strategies, focus)]
    all_configs = cells.runs.get(measure, {})
    configs = {config: runs for config, runs in all_configs.items() if config in wanted}
    if (focus, rate) not in configs or len(configs) < 2:
        return None
    by_pretraining = any(len(runs) > 1 for runs in configs.values())
    others = []
    for config in configs:
        if config != (focus, rate):
            others += cells.independent_groups(measure, config, by_pretraining)
    result = compete(cells.independent_groups(measure, (focus, rate), by_pretraining), others)
    return replace(result, noise=BOTH_NOISES) if by_pretraining else result


def competitiveness(scores: pd.DataFrame, focus: str = "uniform") -> pd.DataFrame:
    """Return, for each measure and rate, how often `focus` beats the other strategies.

    `competitiveness` is the share of the (focus run, other run) `pairs` that the focus wins, with
    a tie as half a win. `p` is two-sided, from a permutation test.
    """
    cells = SeedScores(scores)
    rows = []
    for measure, configs in cells.runs.items():
        _, _, metric = measure
        if is_rank(metric):
            continue
        for rate in sorted({rate for _, rate in configs}):
            if result := competition_in(cells, measure, rate, focus):
                p = np.minimum(1, 2 * min(result.p_above, result.p_below))
                n = result.groups[0]
                rows.append((*measure, rate, result.share, result.pairs, p, n, result.noise))
    return pd.DataFrame(
        rows, columns=[*MEASURE, "rate", "competitiveness", "pairs", "p", "n", "noise"]
    )


def chance_tails(focus: int, others: int, share: float) -> tuple[float, float]:
    """Return the one-sided p-values (above, below) of a `share` that is printed to two decimals.

    `focus` and `others` are the numbers of runs. Their scores are not needed.
    """
    subsets = _subsets(focus + others, focus)
    shares = (subsets.sum(axis=1) - focus * (focus - 1) / 2) / (focus * others)
    return float(np.mean(shares >= share - 0.005)), float(np.mean(shares <= share + 0.005))
