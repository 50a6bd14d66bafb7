"""The masking paper's claims M1 to M18, as tests. G is a gain, and C is competitiveness."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from maskmill.analysis import paper
from maskmill.analysis.claims.evidence import Evidence
from maskmill.analysis.claims.judging import Claim
from maskmill.analysis.claims.verdicts import Part, Parts, Test, at_most, near, positive
from maskmill.analysis.measures import is_headline
from maskmill.analysis.plots.style import measure_label
from maskmill.analysis.statistics.estimates import Estimate
from maskmill.analysis.statistics.replicates import Measure


def tolerance(stated: float) -> float:
    """How far a gain may be from one that the paper calls about so many points."""
    return max(0.25, stated / 2)


@dataclass(frozen=True)
class Question:
    """asked: the tasks that answer questions. own_tasks: the paper's tasks that the study has."""

    evidence: Evidence
    focus: str = "uniform"
    margin: float = 0.5
    asked: Collection[str] = ("vqa",)
    own_tasks: Collection[str] = paper.TASKS

    def _compared(self, measure: Measure) -> bool:
        """A task that only one strategy was given is a side study, not a hole in the grid."""
        evidence = self.evidence
        return len(evidence.strategies) == 1 or len(evidence.strategies_at(measure)) > 1

    @property
    def headline(self) -> list[Measure]:
        return [m for m in self.evidence.measures if is_headline(m[0], m[2]) and self._compared(m)]

    @property
    def rivals(self) -> list[str]:
        known = self.evidence.strategies
        return [s for s in known if s != self.focus] if self.focus in known else []

    @property
    def led(self) -> list[Measure]:
        """Where the paper has uniform in the lead: questions, and text retrieval."""
        return [m for m in self.headline if m[0] in self.asked or m[2] == "text_r1"]

    def label(self, measure: Measure, detail: object = "") -> str:
        return f"{measure_label(*measure, separator=' ')}" + f", {detail}" * bool(detail)

    def gains(self, measures: Sequence[Measure], least_errors: float = 0) -> list[Part]:
        parts: list[Part] = []
        for measure, strategy in itertools.product(measures, self.evidence.strategies):
            gain = self.evidence.gain(measure, {strategy: 1})
            holds = gain.value > least_errors * gain.se if gain and least_errors else None
            parts.append([positive(self.label(measure, strategy), gain, holds)])
        return parts

    def lead(self, measure: Measure, rival: str, sign: int = 1) -> tuple[str, Estimate | None]:
        gap = self.evidence.gain(measure, {self.focus: sign, rival: -sign})
        return self.label(measure, f"against {rival}"), gap

    def above_half(self, measure: Measure) -> Test | None:
        if not (c := self.evidence.competition(measure, self.evidence.high, self.focus)):
            return None
        p_values = 2 * c.p_above, 2 * c.p_below
        return Test(self.label(measure), c.share, c.share > 0.5, *p_values, c.units[0], c.noise)

    def curve_step(self, measure: Measure, upper: float, lower: float) -> Test | None:
        """Between two rates, on the mean curve of the strategies that were run at every rate."""
        whole = self.evidence.strategies_at(measure, *self.evidence.rates(measure))
        weights = {(s, r): k / len(whole) for s in whole for r, k in ((upper, 1), (lower, -1))}
        step = self.evidence.contrast(measure, weights) if whole else None
        return positive(self.label(measure, f"{upper:g} over {lower:g}"), step)

    def about(self, task: str, metric: str, stated: float, *mixes: dict[str, float]) -> list[Part]:
        """Each mix of strategies gains about `stated` points, on the paper's own task."""
        found = [m for m in self.evidence.measures if (m[0], m[2]) == (task, metric)]
        if (
            not found
            or task not in self.own_tasks
            or (self.evidence.low, self.evidence.high) != (paper.LOW, paper.HIGH)
        ):
            return [[None]]
        return [
            [
                near(
                    self.label(m, " + ".join(mix)),
                    self.evidence.gain(m, mix),
                    tolerance(stated),
                    stated,
                )
            ]
            for m in found
            for mix in mixes
        ]


def _each_but(*left_out: str) -> list[dict[str, float]]:
    return [{strategy: 1} for strategy in paper.STRATEGIES if strategy not in left_out]


def _m1(q: Question) -> Parts:
    return Parts(parts := q.gains(q.headline), may_fail=len(parts) // 30)


def _m2(q: Question) -> Parts:
    return Parts(parts := q.gains(q.headline, least_errors=1), may_fail=len(parts) // 15)


def _m3(q: Question) -> Parts:
    tests = [part[0] for part in q.gains(q.headline)]
    alone = sum(test.p_true < 0.05 for test in tests if test)
    parts = [[test and replace(test, holds=test.p_true < 0.05)] for test in tests]
    return Parts(parts, numbers=f"{alone} are significant before Holm's correction.")


def _m4(q: Question) -> Parts:
    low = q.evidence.low
    parts = [[q.curve_step(m, r, low) for r in q.evidence.rates(m) if r > low] for m in q.headline]
    return Parts(parts, why_not="It needs absolute scores at the low rate and above it.")


def _m5(q: Question) -> Parts:
    curves = {measure: q.evidence.rates(measure) for measure in q.headline}
    parts = [
        [q.curve_step(m, rate, rates[-1]) for rate in rates[1:-1]] for m, rates in curves.items()
    ]
    return Parts(parts, why_not="It needs absolute scores at three rates or more.")


_OWN_TASK = "It states a number for one of the paper's tasks, at the paper's scale and rates."


def _m6(q: Question) -> Parts:
    others = dict.fromkeys(paper.STRATEGIES[1:], 0.25)
    parts = q.about("vqa", "accuracy", 1.6, {"uniform": 1}) + q.about("vqa", "accuracy", 1, others)
    return Parts(parts, why_not=_OWN_TASK)


def _m7(q: Question) -> Parts:
    return Parts(q.about("nlvr2", "accuracy", 0.3, *_each_but("pmi")), why_not=_OWN_TASK)


def _m8(q: Question) -> Parts:
    return Parts(q.about("flickr30k", "image_r1", 3, *_each_but()), why_not=_OWN_TASK)


def _m9(q: Question) -> Parts:
    stated = (("flickr30k", "text_r1", 2), ("coco", "image_r1", 3), ("coco", "text_r1", 3))
    parts = [part for cell in stated for part in q.about(*cell, *_each_but("noun_verb"))]
    return Parts(parts, why_not=_OWN_TASK)


_NO_RIVAL = "It needs the strategy in focus and another, at both rates."


def _m10(q: Question) -> Parts:
    parts = [[positive(*q.lead(m, rival))] for m in q.led or q.headline for rival in q.rivals]
    return Parts(parts, why_not=_NO_RIVAL)


def _m11(q: Question) -> Parts:
    """No rival is ahead by more than the margin, and some rival is within it."""
    parts: list[Part] = []
    for m in ([m for m in q.headline if m not in q.led] or q.headline) if q.rivals else ():
        gaps = [q.lead(m, rival, sign=-1) for rival in q.rivals]
        parts += [[at_most(*gap, q.margin)] for gap in gaps]
        parts.append([near(*gap, q.margin) for gap in gaps])
    return Parts(parts, why_not=_NO_RIVAL)


def _m12(q: Question) -> Parts:
    """C must rise, and the test is on what moves it: the focus gains more than the others' mean."""
    parts: list[Part] = []
    for m in q.headline if q.rivals else ():
        low, high = (
            q.evidence.competition(m, r, q.focus) for r in (q.evidence.low, q.evidence.high)
        )
        weights = {q.focus: 1.0} | dict.fromkeys(q.rivals, -1 / len(q.rivals))
        test = positive(q.label(m), q.evidence.gain(m, weights))
        if test and low and high:
            rise = high.share - low.share
            sides = {
                "p_true": test.p_true if rise > 0 else 1,
                "p_false": test.p_false if rise <= 0 else 1,
            }
            test = replace(test, value=rise, holds=rise > 0, **sides)  # type: ignore[arg-type]
        parts.append([test])
    return Parts(parts, why_not=_NO_RIVAL)


def _m13(q: Question) -> Parts:
    parts = [[q.above_half(measure)] for measure in q.headline]
    return Parts(parts, may_fail=max(0, len(parts) - 1) // 2, why_not=_NO_RIVAL)


def _m14(q: Question) -> Parts:
    if q.evidence.published:  # It has only C to go by.
        return Parts([[q.above_half(measure)] for measure in q.headline])
    high = q.evidence.high
    parts = [
        [
            positive(
                q.label(m, f"against {s}"),
                q.evidence.contrast(m, {(q.focus, high): 1, (s, high): -1}),
            )
        ]
        for m in q.headline
        for s in q.rivals
    ]
    return Parts(parts, why_not=_NO_RIVAL)


def _m15(q: Question) -> Parts:
    parts: list[Part] = []
    for m in q.headline:
        cell = q.evidence.contrast(m, {(q.evidence.strategies[0], q.evidence.low): 1})
        if not (found := q.evidence.narrowing(m)) or not cell:
            parts.append([None])
            continue
        low, high, p = found
        sides = (p, 1.0) if high < low else (1.0, p)
        sides = (math.nan, math.nan) if math.isnan(p) else sides
        parts.append([Test(q.label(m), low - high, high < low, *sides, cell.n, cell.noise)])
    return Parts(parts, why_not="It needs absolute scores of several strategies at both rates.")


def _m16(q: Question) -> Parts:
    parts = q.gains([measure for measure in q.headline if measure[2].endswith("_r1")])
    return Parts(
        parts, may_fail=len(parts) // 20, why_not="It needs a retrieval task at both rates."
    )


def _m17(q: Question) -> Parts:
    parts: list[Part] = []
    for m in (measure for measure in q.headline if measure[2].endswith("_r1")):
        deeper = [d for k in ("5", "10") if (d := (*m[:2], m[2][:-1] + k)) in q.evidence.measures]
        for measure in deeper:
            for (first,), (other,) in zip(q.gains([m]), q.gains([measure]), strict=True):
                parts.append([_agreeing(first, other) if first and other else None])
    return Parts(parts, may_fail=len(parts) // 20, why_not="It needs R@1 with R@5 or R@10.")


def _agreeing(first: Test, other: Test) -> Test:
    """Both signs must be established, to agree or to differ."""
    p = max(min(test.p_true, test.p_false) for test in (other, first))
    agree = first.holds == other.holds
    return replace(other, holds=agree, p_true=p if agree else 1, p_false=1 if agree else p)


def _m18(q: Question) -> Parts:
    """A higher rate must gain more where MLM sees the image than where it does not."""
    blind = [arm for arm in q.evidence.arms if arm.endswith("+no_image")]
    pairs = [(arm.removesuffix("+no_image"), arm) for arm in blind]
    parts = [
        [positive(q.label(m, seeing), q.evidence.gain(m, {seeing: 1, arm: -1}))]
        for m in q.headline
        for seeing, arm in pairs
    ]
    return Parts(parts, why_not="It needs MLM without the image: the arm uniform+no_image.")


CLAIMS = (
    Claim("M1", "Going from {low} to {high} gains, in all but 1 of 30 headline cells", _m1),
    Claim("M2", "The gain exceeds its standard error, in all but 2 of 30", _m2),
    Claim("M3", "The gain is confidently positive everywhere", _m3),
    Claim("M4", "The best rate is above {low} on every metric", _m4),
    Claim("M5", "Scores fall again beyond the best rate", _m5),
    Claim("M6", "On VQA uniform gains about 1.6, and the others about 1 on average", _m6),
    Claim("M7", "On NLVR2 all but PMI gain about 0.3", _m7),
    Claim("M8", "On Flickr30k image R@1 all gain about 3", _m8),
    Claim("M9", "All but noun-verb gain about 2 on Flickr30k text R@1, and 3 on COCO R@1", _m9),
    Claim("M10", "{focus} gains most on questions and on text R@1", _m10, described=()),
    Claim("M11", "Elsewhere the gain of {focus} is equivalent to the best", _m11, described=()),
    Claim("M12", "{focus} is more competitive at {high} than at {low}, on every metric", _m12),
    Claim("M13", "At {high} {focus} wins more than half of its pairs, on most metrics", _m13),
    Claim("M14", "At {high} {focus} beats the other strategies", _m14, described=()),
    Claim("M15", "The strategies lie closer together at {high} than at {low}", _m15),
    Claim("M16", "A higher rate helps retrieval R@1, in all but 1 of 20 cells", _m16),
    Claim("M17", "R@5 and R@10 move the way R@1 does, in all but 1 of 20 cells", _m17),
    Claim("M18", "The image is why the best rate exceeds that of text-only models", _m18),
)
