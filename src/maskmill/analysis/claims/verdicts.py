"""Turn statistical tests into a verdict.

A claim is a list of parts, such as one per strategy and metric. A stated number of them may fail.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from maskmill.analysis.statistics.estimates import Estimate, holm

ALPHA = 0.05
SUPPORTED = "supported"
CONTRADICTED = "contradicted"
INCONCLUSIVE = "inconclusive"
NOT_TESTABLE = "not testable"


@dataclass(frozen=True)
class Test:
    """One statistical test of a statement.

    A small `p_true` is evidence that the statement is true, and a small `p_false` that it is false.
    """

    __test__ = False  # Stops pytest from collecting this class.
    label: str
    value: float
    holds: bool  # whether the statement is true of the means, if noise is ignored
    p_true: float = math.nan
    p_false: float = math.nan
    n: int = 0
    noise: str = ""


def positive(label: str, estimate: Estimate | None, holds: bool | None = None) -> Test | None:
    """Test that the true value is above 0. `holds` overrides the verdict on the means.

    The p-values are doubled, so that the two verdicts together have the error rate ALPHA.
    """
    if estimate is None:
        return None
    if holds is None:
        holds = estimate.value > 0
    p_true = 2 * estimate.p_above()
    p_false = 2 * estimate.p_below()
    return Test(label, estimate.value, holds, p_true, p_false, estimate.n, estimate.noise)


def near(label: str, estimate: Estimate | None, margin: float, centre: float = 0) -> Test | None:
    """Test that the true value is within `margin` of `centre`."""
    if estimate is None:
        return None
    holds = abs(estimate.value - centre) <= margin
    p_true = estimate.p_within(margin, centre)
    p_false = 2 * min(estimate.p_above(centre + margin), estimate.p_below(centre - margin))
    return Test(label, estimate.value, holds, p_true, p_false, estimate.n, estimate.noise)


def at_most(label: str, estimate: Estimate | None, bound: float) -> Test | None:
    """Test that the true value is at most `bound`."""
    if estimate is None:
        return None
    holds = estimate.value <= bound
    p_true = estimate.p_below(bound)
    p_false = estimate.p_above(bound)
    return Test(label, estimate.value, holds, p_true, p_false, estimate.n, estimate.noise)


# A part is true if any of its tests is true, and false if all are false.
# None stands for a test whose runs are missing.
Part = Sequence[Test | None]


@dataclass(frozen=True)
class Parts:
    """The parts of one claim, tested on one study."""

    parts: Sequence[Part]
    may_fail: int = 0  # how many parts may be false while the claim holds
    numbers: str = ""  # a sentence that is reported after the counts of true and false parts
    why_not: str = "The runs that it needs are not in this study."

    @property
    def tests(self) -> list[Test]:
        return [test for part in self.parts for test in part if test]

    def _complete_parts(self) -> list[list[Test]]:
        """Return the parts that have the runs for all their tests."""
        complete = []
        for part in self.parts:
            tests = [test for test in part if test]
            if tests and len(tests) == len(part):
                complete.append(tests)
        return complete

    def count_on_means(self) -> tuple[int, int]:
        """Return how many parts hold, and how many fail, if noise is ignored."""
        holding = [any(test.holds for test in part) for part in self._complete_parts()]
        return sum(holding), len(holding) - sum(holding)

    def count_significant(self) -> tuple[int, int]:
        """Return how many parts are shown true, and how many false, after Holm's correction."""
        parts = self._complete_parts()
        tests = [test for part in parts for test in part]
        is_true = holm([test.p_true for test in tests]) < ALPHA
        is_false = holm([test.p_false for test in tests]) < ALPHA
        true_parts = false_parts = start = 0
        for part in parts:
            end = start + len(part)
            if is_true[start:end].any():
                true_parts += 1
            if is_false[start:end].all():
                false_parts += 1
            start = end
        return true_parts, false_parts

    @property
    def missing(self) -> int:
        """The number of parts that lack runs."""
        return len(self.parts) - len(self._complete_parts())

    def verdict(self, by_means: bool = False) -> str:
        """Return the claim's verdict: by its tests, or with `by_means` on the means alone."""
        true, false = self.count_on_means() if by_means else self.count_significant()
        if false > self.may_fail:
            return CONTRADICTED
        if self.missing or not self.parts:
            return NOT_TESTABLE
        return SUPPORTED if true >= len(self.parts) - self.may_fail else INCONCLUSIVE


def judge_together(tests: Sequence[Test | None], count_all: bool) -> list[tuple[str, float]]:
    """Return each test's verdict and its p-value after Holm's correction.

    A test without a p-value gets NaN, and counts in the correction only with `count_all`.
    """
    p_values = np.full(len(tests), math.nan)
    for index, test in enumerate(tests):
        if test and not math.isnan(test.p_true):
            p_values[index] = min(1.0, test.p_true, test.p_false)
    counted = count_all | ~np.isnan(p_values)
    p_values[counted] = holm(p_values[counted])
    verdicts = []
    for test, p in zip(tests, p_values.tolist(), strict=True):
        if test is None:
            verdicts.append((NOT_TESTABLE, math.nan))
        elif math.isnan(p):
            verdicts.append((INCONCLUSIVE, math.nan))
        else:
            if test.p_true < test.p_false:
                corrected_test = replace(test, p_true=p)
            else:
                corrected_test = replace(test, p_false=p)
            verdicts.append((Parts([[corrected_test]]).verdict(), p))
    return verdicts
