"""The spread of the strategies' true means, without the noise in their measured means."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from maskmill.analysis.statistics.estimates import Estimate
from maskmill.analysis.statistics.matching import weighted
from maskmill.analysis.statistics.pooling import pool

_DRAWS = 20_000
# Beyond this many standard errors, a spread is estimated as a mean is, by Student's t.
_FAR_FROM_ZERO = 30


@dataclass(frozen=True)
class Spread:
    """The estimated spread, with draws from which its interval is taken."""

    value: float  # the standard deviation of the strategies' true means, in points
    draws: NDArray[np.float64]  # from its confidence distribution; NaN if noise is unknown


def _confidence_draws(variance: float, noise: float, count: int, df: float, seed: int) -> NDArray:
    """Return (_DRAWS,) values from the confidence distribution of the true spread.

    variance: the observed variance of `count` strategies' means.
    noise: the part of it that noise is expected to cause, estimated with `df` degrees of freedom.

    The observed variance follows a noncentral chi-square distribution, which is averaged over the
    possible true noise and then inverted. At a spread of 0 this is the F test of an analysis of
    variance.
    """
    levels = (np.random.default_rng(seed).permutation(_DRAWS) + 0.5) / _DRAWS
    observed = math.sqrt(variance)
    se = math.sqrt(noise / (count - 1))
    if observed > _FAR_FROM_ZERO * se:
        return np.maximum(0, math.sqrt(variance - noise) + se * special.stdtrit(df, levels))
    # A grid of 200 candidate spreads (rows) by 200 quantiles of the noise's precision (columns).
    precision = special.chdtri(df, (np.arange(200) + 0.5) / 200) / df / se**2
    spreads = np.linspace(0, 1, 200)[:, None] ** 2 * (observed + _FAR_FROM_ZERO * se)
    below = special.chndtr(variance * precision, count - 1, spreads**2 * precision)
    confidence = np.maximum.accumulate(1 - below.mean(axis=1))
    return np.interp(levels, confidence, spreads.ravel(), left=0)


def _mean_noise(distances: list[Estimate]) -> Estimate:
    """Return the noise of one strategy's mean, given each one's distance from the overall mean."""
    first = distances[0]
    free = len(distances) - 1
    return replace(
        first,
        seed_variance=sum(each.seed_variance for each in distances) / free,
        interaction=sum(each.interaction for each in distances) / free,
        image_variance=sum(each.image_variance for each in distances) / free,
        seed_df=(first.n - 1) * (free if first.paired else len(distances)),
    )


def spread_of(runs: pd.DataFrame, paired: bool, seed: int) -> Spread:
    """Estimate the spread from rows of `by_run`, for several strategies at one rate on one task."""
    strategies = runs["strategy"].unique()
    count = len(strategies)
    minus_overall_mean = weighted(runs, -1, "all")
    distances = []
    for name in strategies:
        strategy_mean = weighted(runs[runs["strategy"] == name], 1, "one")
        distances.append(pool(pd.concat([strategy_mean, minus_overall_mean]), paired))
    variance = sum(distance.value**2 for distance in distances) / (count - 1)
    noise = _mean_noise(distances)
    value = math.sqrt(max(0, variance - noise.seed_variance - noise.image_variance))
    if not noise.se > 0:
        return Spread(value, np.full(_DRAWS, np.nan))
    return Spread(value, _confidence_draws(variance, noise.se**2, count, noise.df, seed))
