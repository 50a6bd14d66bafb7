"""Estimates with their standard errors, and t-tests on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

# The values of `Estimate.noise`, which says what a standard error covers.
BOTH_NOISES = "pretraining seeds"  # pretraining and finetuning noise
FINETUNING_NOISE = "finetuning noise only"
IMAGE_NOISE = "test images only"
ONE_RUN = "one run"

# A smaller standard error comes from rounding alone, and is taken as 0.
SMALLEST_SE = 1e-10


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error, its degrees of freedom and its number of replicates `n`.

    With one replicate, `se` is NaN. Unless `se` is positive, intervals and p-values are NaN.
    """

    value: float
    se: float
    df: float
    n: int
    noise: str = FINETUNING_NOISE
    paired: bool = False

    def p_above(self, bound: float = 0.0) -> float:
        """Return a one-sided p-value, which is small if the true value is above `bound`."""
        return special.stdtr(self.df, (bound - self.value) / self.se) if self.se > 0 else math.nan

    def p_below(self, bound: float = 0.0) -> float:
        """Return a one-sided p-value, which is small if the true value is below `bound`."""
        return replace(self, value=-self.value).p_above(-bound)

    @property
    def p(self) -> float:
        """The two-sided p-value against 0."""
        return 2 * min(self.p_above(), self.p_below())

    def p_within(self, margin: float, centre: float = 0.0) -> float:
        """Return the p-value of an equivalence test (two one-sided tests).

        It is under 0.05 if the 90% interval lies within `margin` of `centre`.
        """
        return max(self.p_above(centre - margin), self.p_below(centre + margin))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the ends of the confidence interval, by Student's t."""
        half_width = math.nan
        if self.se > 0:
            half_width = special.stdtrit(self.df, (1 + level) / 2) * self.se
        return self.value - half_width, self.value + half_width


def mean_of(values: ArrayLike, noise: str = FINETUNING_NOISE, paired: bool = False) -> Estimate:
    """Return the mean of independent replicates, with its standard error."""
    values = np.asarray(values, float)
    n = len(values)
    if n == 1:
        return Estimate(values[0], math.nan, 0, 1, ONE_RUN, paired)
    se = values.std(ddof=1) / math.sqrt(n)
    if se <= SMALLEST_SE:
        se = 0.0
    return Estimate(values.mean(), se, n - 1, n, noise, paired)


def combine(terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """Return a weighted sum of independent estimates, given (weight, estimate) pairs.

    The degrees of freedom are those of the Welch-Satterthwaite equation.
    """
    value = sum(weight * estimate.value for weight, estimate in terms)
    n = min(estimate.n for _, estimate in terms)
    if n == 1:
        return Estimate(value, math.nan, 0, 1, ONE_RUN)
    variances = [(weight * estimate.se) ** 2 for weight, estimate in terms]
    dfs = [estimate.df for _, estimate in terms]
    denominator = sum(variance**2 / df for variance, df in zip(variances, dfs, strict=True))
    df = sum(variances) ** 2 / denominator if denominator else n - 1
    _, first = terms[0]
    return Estimate(value, math.sqrt(sum(variances)), df, n, first.noise)


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Return the p-values after Holm's correction. A NaN stays NaN, and counts as a test."""
    p_values = np.asarray(p_values, float)
    order = np.argsort(p_values)
    steps = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.minimum(1, steps)
    return adjusted
