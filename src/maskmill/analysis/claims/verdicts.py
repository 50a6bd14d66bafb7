"""From tests to a verdict. A claim is a list of parts, of which a stated number may fail."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from maskmill.analysis.statistics.estimates import Estimate, holm

ALPHA = 0.05
SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_TESTABLE = (
    "supported",
    "contradicted",
    "inconclusive",
    "not testable",
)


@dataclass(frozen=True)
class Test:
    """Small `p_true` is evidence that a statement is true, and small `p_false` that it is false."""

    __test__ = False  # to pytest
    label: str
    value: float
    holds: bool  # on the means alone
    p_true: float = math.nan
    p_false: float = math.nan
    n: int = 0
    noise: str = ""


def positive(label: str, estimate: Estimate | None, holds: bool | None = None) -> Test | None:
    """Two-sided, so that both verdicts together err at most at the level ALPHA."""
    if estimate is None:
        return None
    on_means = estimate.value > 0 if holds is None else holds
    p_values = 2 * estimate.p_above(), 2 * estimate.p_below()
    return Test(label, estimate.value, on_means, *p_values, estimate.n, estimate.noise)


def near(label: str, estimate: Estimate | None, margin: float, centre: float = 0) -> Test | None:
    if estimate is None:
        return None
    beyond = 2 * min(estimate.p_above(centre + margin), estimate.p_below(centre - margin))
    holds, within = abs(estimate.value - centre) <= margin, estimate.p_within(margin, centre)
    return Test(label, estimate.value, holds, within, beyond, estimate.n, estimate.noise)


def at_most(label: str, estimate: Estimate | None, bound: float) -> Test | None:
    if estimate is None:
        return None
    p_values = estimate.p_below(bound), estimate.p_above(bound)
    return Test(
        label, estimate.value, estimate.value <= bound, *p_values, estimate.n, estimate.noise
    )


# A part is true if any of its tests is, and false if all are. A None is a test that lacks runs.
Part = Sequence[Test | None]


@dataclass(frozen=True)
class Parts:
    """What a claim comes to, on one study."""

    parts: Sequence[Part]
    may_fail: int = 0
    numbers: str = ""  # what the verdict rests on, beyond the counts
    why_not: str = "The runs that it needs are not in this study."

    @property
    def tests(self) -> list[Test]:
        return [test for part in self.parts for test in part if test]

    def _whole(self) -> list[list[Test]]:
        return [[test for test in part if test] for part in self.parts if part and all(part)]

    def on_means(self) -> tuple[int, int]:
        """How many parts hold, and how many fail, if noise is ignored."""
        holding = [any(test.holds for test in part) for part in self._whole()]
        return sum(holding), len(holding) - sum(holding)

    def shown(self) -> tuple[int, int]:
        """How many parts are shown true, and how many false, after Holm's correction."""
        tests = [test for part in self._whole() for test in part]
        true, false = (
            iter(holm([getattr(test, side) for test in tests]) < ALPHA)
            for side in ("p_true", "p_false")
        )
        outcomes = [[(next(true), next(false)) for _ in part] for part in self._whole()]
        return sum(any(t for t, _ in o) for o in outcomes), sum(
            all(f for _, f in o) for o in outcomes
        )

    @property
    def missing(self) -> int:
        return len(self.parts) - len(self._whole())

    def verdict(self, by_means: bool = False) -> str:
        true, false = self.on_means() if by_means else self.shown()
        if false > self.may_fail:
            return CONTRADICTED
        if self.missing or not self.parts:
            return NOT_TESTABLE
        return SUPPORTED if true >= len(self.parts) - self.may_fail else INCONCLUSIVE


def judge_together(tests: Sequence[Test | None]) -> list[tuple[str, float]]:
    """Return each test's verdict and corrected p, by Holm's correction over those that have one."""
    smaller = [min(1.0, t.p_true, t.p_false) if t and t.p_true >= 0 else math.nan for t in tests]
    corrected = iter(holm([p for p in smaller if p >= 0]).tolist())
    judged = []
    for test, p in zip(tests, smaller, strict=True):
        if test is None or not p >= 0:
            judged.append((INCONCLUSIVE if test else NOT_TESTABLE, math.nan))
            continue
        p = next(corrected)
        alone = replace(test, **{"p_true" if test.p_true < test.p_false else "p_false": p})
        judged.append((Parts([[alone]]).verdict(), p))
    return judged
