"""Estimates with their standard errors, and the tests on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

BOTH_NOISES, FINETUNING_NOISE, ONE_RUN = "pretraining seeds", "finetuning noise only", "one run"
IMAGE_NOISE = "test images only"


@dataclass(frozen=True)
class Estimate:
    """With one replicate, `se` is NaN. Without a positive `se` there is no interval and no p."""

    value: float
    se: float
    df: float
    n: int
    noise: str = FINETUNING_NOISE
    paired: bool = False

    def p_above(self, bound: float = 0.0) -> float:
        """One-sided: small if the true value is above `bound`."""
        return special.stdtr(self.df, (bound - self.value) / self.se) if self.se > 0 else math.nan

    def p_below(self, bound: float = 0.0) -> float:
        return replace(self, value=-self.value).p_above(-bound)

    @property
    def p(self) -> float:
        """Two-sided, against 0."""
        return 2 * min(self.p_above(), self.p_below())

    def p_within(self, margin: float, centre: float = 0.0) -> float:
        """Two one-sided tests: under 0.05 if the 90% interval lies within the margin."""
        return max(self.p_above(centre - margin), self.p_below(centre + margin))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        reach = special.stdtrit(self.df, (1 + level) / 2) * self.se if self.se > 0 else math.nan
        return self.value - reach, self.value + reach


def mean_of(values: ArrayLike, noise: str = FINETUNING_NOISE, paired: bool = False) -> Estimate:
    values = np.asarray(values, float)
    if (n := len(values)) == 1:
        return Estimate(values[0], math.nan, 0, 1, ONE_RUN, paired)
    # Differences that are equal but for rounding have no spread.
    se = values.std(ddof=1) / math.sqrt(n)
    return Estimate(values.mean(), se * (se > 1e-10), n - 1, n, noise, paired)


def combine(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """A weighted sum of independent estimates, with Welch's and Satterthwaite's df."""
    value, n = sum(w * e.value for w, e in terms), min(e.n for _, e in terms)
    if n == 1:
        return Estimate(value, math.nan, 0, 1, ONE_RUN)
    variances = [(w * e.se) ** 2 for w, e in terms]
    spread = sum(v**2 / e.df for v, (_, e) in zip(variances, terms, strict=True))
    df = sum(variances) ** 2 / spread if spread else n - 1
    return Estimate(value, math.sqrt(sum(variances)), df, n, terms[0][1].noise)


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Adjusted p-values. A NaN stays one, and counts as a test."""
    p_values = np.asarray(p_values, float)
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    steps = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    adjusted[order] = np.minimum(1, steps)
    return adjusted
