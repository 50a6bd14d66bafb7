"""How far strategies' true means lie apart, once the noise in their measured means is taken out."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from maskmill.analysis.statistics.matching import weighted
from maskmill.analysis.statistics.pooling import Pooled, joint_df, pool

_DRAWS = 20_000
# Beyond this many standard errors, a spread is estimated as a mean is, by Student's t.
_FAR_FROM_ZERO = 30


@dataclass(frozen=True)
class Spread:
    value: float  # the standard deviation of the strategies' true means, in points
    draws: NDArray[np.float64]  # from its confidence distribution; NaN if noise is unknown
    sample: Pooled  # one strategy's distance from the others, which says what noise is covered


def _confidence_draws(variance: float, noise: float, count: int, df: float, seed: int) -> NDArray:
    """Invert the noncentral chi-square law of the means' variance, averaged over what the true
    noise may be. At a spread of 0 that is the F test of an analysis of variance."""
    levels = (np.random.default_rng(seed).permutation(_DRAWS) + 0.5) / _DRAWS
    observed, se = math.sqrt(variance), math.sqrt(noise / (count - 1))
    if observed > _FAR_FROM_ZERO * se:
        return np.maximum(0, math.sqrt(variance - noise) + se * special.stdtrit(df, levels))
    precision = special.chdtri(df, (np.arange(200) + 0.5) / 200) / df / se**2
    spreads = np.linspace(0, 1, 200)[:, None] ** 2 * (observed + _FAR_FROM_ZERO * se)
    below = special.chndtr(variance * precision, count - 1, spreads**2 * precision)
    confidence = np.maximum.accumulate(1 - below.mean(axis=1))
    return np.interp(levels, confidence, spreads.ravel(), left=0)


def spread_of(runs: pd.DataFrame, paired: bool, seed: int) -> Spread:
    """`runs` has rows of `by_run`, for several strategies at one rate on one task."""
    strategies = runs["strategy"].unique()
    count, everyone = len(strategies), weighted(runs, -1, "all")
    distances = [
        pool(pd.concat([weighted(runs[runs["strategy"] == name], 1, "one"), everyone]), paired)
        for name in strategies
    ]
    first = distances[0]
    variance = sum(each.value**2 for each in distances) / (count - 1)
    of_seeds = sum(each.seed_variance for each in distances) / (count - 1)
    of_images = sum(each.image_variance for each in distances) / (count - 1)
    if (noise := of_seeds + of_images) < 1e-20:
        return Spread(math.sqrt(variance), np.full(_DRAWS, np.nan), first)
    seed_df = (first.n - 1) * (count - 1 if first.paired else count)
    df = joint_df(of_seeds, seed_df, of_images, first.images)
    draws = _confidence_draws(variance, noise, count, df, seed)
    return Spread(math.sqrt(max(0, variance - noise)), draws, first)
