"""The masking paper's claims M1 to M18, as statistical tests. `CLAIMS` has their wording."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from maskmill.analysis import paper
from maskmill.analysis.claims.evidence import Evidence
from maskmill.analysis.claims.judging import Claim
from maskmill.analysis.claims.verdicts import ALPHA, Part, Parts, Test, at_most, near, positive
from maskmill.analysis.measures import is_headline
from maskmill.analysis.plots.style import measure_label
from maskmill.analysis.statistics.estimates import Estimate
from maskmill.analysis.statistics.replicates import Measure

_NEEDS_PAPER_TASK = (
    "It states a number for one of the paper's tasks, at the paper's scale and rates."
)
_NEEDS_RIVAL = "It needs the strategy in focus and another, at both rates."


def tolerance(stated: float) -> float:
    """Return how many points a gain may be off, where the paper says "about `stated` points"."""
    return max(0.25, stated / 2)


@dataclass(frozen=True)
class Question:
    """The evidence and the settings with which the claims are tested.

    vqa_tasks: the study's question-answering tasks.
    paper_tasks: the paper's tasks that the study ran at the paper's scale.
    """

    evidence: Evidence
    focus: str = "uniform"
    margin: float = 0.5
    vqa_tasks: Collection[str] = ("vqa",)
    paper_tasks: Collection[str] = paper.TASKS

    def _is_compared(self, measure: Measure) -> bool:
        """Return False for a side study: a task that only one of several strategies was given."""
        evidence = self.evidence
        return len(evidence.strategies) == 1 or len(evidence.strategies_at(measure)) > 1

    @property
    def headline(self) -> list[Measure]:
        """The measures of the paper's main figures."""
        measures = []
        for measure in self.evidence.measures:
            task, _, metric = measure
            if is_headline(task, metric) and self._is_compared(measure):
                measures.append(measure)
        return measures

    @property
    def recalls_at_1(self) -> list[Measure]:
        return [
            (task, split, metric) for task, split, metric in self.headline if metric.endswith("_r1")
        ]

    @property
    def rivals(self) -> list[str]:
        """The strategies other than the focus. There are none if the focus was not run."""
        strategies = self.evidence.strategies
        if self.focus not in strategies:
            return []
        return [strategy for strategy in strategies if strategy != self.focus]

    @property
    def measures_where_uniform_leads(self) -> list[Measure]:
        """The measures on which uniform gains most in the paper: VQA, and text retrieval."""
        return [
            (task, split, metric)
            for task, split, metric in self.headline
            if task in self.vqa_tasks or metric == "text_r1"
        ]

    def label(self, measure: Measure, detail: str = "") -> str:
        label = measure_label(*measure, separator=" ")
        return f"{label}, {detail}" if detail else label

    def positive_gains(self, measures: Sequence[Measure], min_errors: float = 0) -> list[Part]:
        """Test that each strategy gains on each measure, with one part for each such pair.

        On the means, a part holds if its gain exceeds `min_errors` standard errors.
        """
        parts: list[Part] = []
        for measure, strategy in itertools.product(measures, self.evidence.strategies):
            gain = self.evidence.gain(measure, {strategy: 1})
            holds = gain.value > min_errors * gain.se if gain and min_errors else None
            parts.append([positive(self.label(measure, strategy), gain, holds)])
        return parts

    def lead(self, measure: Measure, rival: str, sign: int = 1) -> tuple[str, Estimate | None]:
        """Return a label, and the gain of the focus minus the gain of `rival`, times `sign`."""
        difference = self.evidence.gain(measure, {self.focus: sign, rival: -sign})
        return self.label(measure, f"against {rival}"), difference

    def wins_over_half(self, measure: Measure) -> Test | None:
        """Test that the focus wins more than half of its pairs at the high rate."""
        result = self.evidence.competition(measure, self.evidence.high, self.focus)
        if not result:
            return None
        return Test(
            self.label(measure),
            result.share,
            holds=result.share > 0.5,
            p_true=2 * result.p_above,
            p_false=2 * result.p_below,
            n=result.groups[0],
            noise=result.noise,
        )

    def rate_beats(self, measure: Measure, rate: float, other_rate: float) -> Test | None:
        """Test that `rate` beats `other_rate`, over the strategies that were run at every rate."""
        strategies = self.evidence.strategies_at(measure, *self.evidence.rates(measure))
        if not strategies:
            return None
        weights = {}
        for strategy in strategies:
            weights[strategy, rate] = 1 / len(strategies)
            weights[strategy, other_rate] = -1 / len(strategies)
        label = self.label(measure, f"{rate:g} over {other_rate:g}")
        return positive(label, self.evidence.contrast(measure, weights))

    def gains_about(
        self, task: str, metric: str, stated: float, *mixes: dict[str, float]
    ) -> list[Part]:
        """Test that each mix gains about `stated` points on one of the paper's tasks.

        A mix maps strategies to their weights in a mean.
        """
        evidence = self.evidence
        measures = [each for each in evidence.measures if each[0] == task and each[2] == metric]
        has_paper_rates = (evidence.low, evidence.high) == (paper.LOW, paper.HIGH)
        if not measures or task not in self.paper_tasks or not has_paper_rates:
            return [[None]]
        parts: list[Part] = []
        for measure, mix in itertools.product(measures, mixes):
            label = self.label(measure, " + ".join(mix))
            parts.append([near(label, evidence.gain(measure, mix), tolerance(stated), stated)])
        return parts


def _each_strategy(without: str = "") -> list[dict[str, float]]:
    """Return each of the paper's strategies as a mix of its own."""
    return [{strategy: 1} for strategy in paper.STRATEGIES if strategy != without]


def _higher_rate_gains(question: Question) -> Parts:
    parts = question.positive_gains(question.headline)
    return Parts(parts, may_fail=len(parts) // 30)


def _gain_exceeds_its_error(question: Question) -> Parts:
    parts = question.positive_gains(question.headline, min_errors=1)
    return Parts(parts, may_fail=len(parts) // 15)


def _gain_is_significant(question: Question) -> Parts:
    tests = [part[0] for part in question.positive_gains(question.headline)]
    significant = sum(test.p_true < ALPHA for test in tests if test)
    parts = [[replace(test, holds=test.p_true < ALPHA) if test else None] for test in tests]
    return Parts(parts, numbers=f"{significant} are significant before Holm's correction.")


def _best_rate_is_above_low(question: Question) -> Parts:
    low = question.evidence.low
    parts: list[Part] = []
    for measure in question.headline:
        higher_rates = [rate for rate in question.evidence.rates(measure) if rate > low]
        parts.append([question.rate_beats(measure, rate, low) for rate in higher_rates])
    return Parts(parts, why_not="It needs absolute scores at the low rate and above it.")


def _scores_fall_again(question: Question) -> Parts:
    """Test that some rate between the lowest and the highest beats the highest."""
    parts: list[Part] = []
    for measure in question.headline:
        rates = question.evidence.rates(measure)
        parts.append([question.rate_beats(measure, rate, rates[-1]) for rate in rates[1:-1]])
    return Parts(parts, why_not="It needs absolute scores at three rates or more.")


def _vqa_gains(question: Question) -> Parts:
    mean_of_others = dict.fromkeys(paper.STRATEGIES[1:], 0.25)
    parts = question.gains_about("vqa", "accuracy", 1.6, {"uniform": 1})
    parts += question.gains_about("vqa", "accuracy", 1, mean_of_others)
    return Parts(parts, why_not=_NEEDS_PAPER_TASK)


def _nlvr2_gains(question: Question) -> Parts:
    parts = question.gains_about("nlvr2", "accuracy", 0.3, *_each_strategy(without="pmi"))
    return Parts(parts, why_not=_NEEDS_PAPER_TASK)


def _flickr30k_image_gains(question: Question) -> Parts:
    parts = question.gains_about("flickr30k", "image_r1", 3, *_each_strategy())
    return Parts(parts, why_not=_NEEDS_PAPER_TASK)


def _other_retrieval_gains(question: Question) -> Parts:
    mixes = _each_strategy(without="noun_verb")
    parts = question.gains_about("flickr30k", "text_r1", 2, *mixes)
    parts += question.gains_about("coco", "image_r1", 3, *mixes)
    parts += question.gains_about("coco", "text_r1", 3, *mixes)
    return Parts(parts, why_not=_NEEDS_PAPER_TASK)


def _focus_gains_most(question: Question) -> Parts:
    measures = question.measures_where_uniform_leads or question.headline
    parts = [
        [positive(*question.lead(measure, rival))]
        for measure, rival in itertools.product(measures, question.rivals)
    ]
    return Parts(parts, why_not=_NEEDS_RIVAL)


def _focus_matches_the_best(question: Question) -> Parts:
    """Test that no rival is ahead by more than the margin, and that some rival is within it."""
    if not question.rivals:
        return Parts([], why_not=_NEEDS_RIVAL)
    excluded = question.measures_where_uniform_leads
    measures = [measure for measure in question.headline if measure not in excluded]
    parts: list[Part] = []
    for measure in measures or question.headline:
        rival_leads = [question.lead(measure, rival, sign=-1) for rival in question.rivals]
        parts += [[at_most(label, lead, question.margin)] for label, lead in rival_leads]
        parts.append([near(label, lead, question.margin) for label, lead in rival_leads])
    return Parts(parts, why_not=_NEEDS_RIVAL)


def _focus_grows_more_competitive(question: Question) -> Parts:
    """Require competitiveness to rise, and test its cause: the focus gains more than the rest."""
    if not question.rivals:
        return Parts([], why_not=_NEEDS_RIVAL)
    evidence = question.evidence
    weights = {question.focus: 1.0} | dict.fromkeys(question.rivals, -1 / len(question.rivals))
    parts: list[Part] = []
    for measure in question.headline:
        at_low = evidence.competition(measure, evidence.low, question.focus)
        at_high = evidence.competition(measure, evidence.high, question.focus)
        test = positive(question.label(measure), evidence.gain(measure, weights))
        if test and at_low and at_high:
            rise = at_high.share - at_low.share
            if rise > 0:
                test = replace(test, value=rise, holds=True, p_false=1)
            else:
                test = replace(test, value=rise, holds=False, p_true=1)
        parts.append([test])
    return Parts(parts, why_not=_NEEDS_RIVAL)


def _focus_wins_most_pairs(question: Question) -> Parts:
    parts = [[question.wins_over_half(measure)] for measure in question.headline]
    return Parts(parts, may_fail=max(0, len(parts) - 1) // 2, why_not=_NEEDS_RIVAL)


def _focus_beats_rivals(question: Question) -> Parts:
    evidence = question.evidence
    if evidence.published:  # The paper has no absolute scores, so competitiveness stands in.
        return Parts([[question.wins_over_half(measure)] for measure in question.headline])
    parts: list[Part] = []
    for measure, rival in itertools.product(question.headline, question.rivals):
        weights = {(question.focus, evidence.high): 1, (rival, evidence.high): -1}
        label = question.label(measure, f"against {rival}")
        parts.append([positive(label, evidence.contrast(measure, weights))])
    return Parts(parts, why_not=_NEEDS_RIVAL)


def _strategies_draw_together(question: Question) -> Parts:
    evidence = question.evidence
    parts: list[Part] = []
    for measure in question.headline:
        # One cell gives the number of replicates and the kind of noise.
        cell = evidence.contrast(measure, {(evidence.strategies[0], evidence.low): 1})
        spreads = evidence.narrowing(measure)
        if not spreads or not cell:
            parts.append([None])
            continue
        at_low, at_high, p = spreads
        narrows = at_high < at_low
        p_true = p_false = math.nan
        if not math.isnan(p):
            p_true = p if narrows else 1.0
            p_false = 1.0 if narrows else p
        label = question.label(measure)
        parts.append([Test(label, at_low - at_high, narrows, p_true, p_false, cell.n, cell.noise)])
    return Parts(parts, why_not="It needs absolute scores of several strategies at both rates.")


def _retrieval_gains(question: Question) -> Parts:
    parts = question.positive_gains(question.recalls_at_1)
    why_not = "It needs a retrieval task at both rates."
    return Parts(parts, may_fail=len(parts) // 20, why_not=why_not)


def _deeper_recalls_agree(question: Question) -> Parts:
    parts: list[Part] = []
    for measure, depth in itertools.product(question.recalls_at_1, ("5", "10")):
        task, split, metric = measure
        deeper = (task, split, metric.removesuffix("1") + depth)
        if deeper not in question.evidence.measures:
            continue
        gains = question.positive_gains([measure])
        deeper_gains = question.positive_gains([deeper])
        for (first,), (other,) in zip(gains, deeper_gains, strict=True):
            parts.append([_same_sign(first, other) if first and other else None])
    return Parts(parts, may_fail=len(parts) // 20, why_not="It needs R@1 with R@5 or R@10.")


def _same_sign(first: Test, other: Test) -> Test:
    """Test that two gains have the same sign. Either verdict needs both signs to be significant."""
    p = max(min(test.p_true, test.p_false) for test in (other, first))
    agree = first.holds == other.holds
    return replace(other, holds=agree, p_true=p if agree else 1, p_false=1 if agree else p)


def _image_explains_the_gain(question: Question) -> Parts:
    """Test that a higher rate gains more if MLM sees the image than if it does not."""
    text_only_arms = [arm for arm in question.evidence.arms if arm.endswith("+no_image")]
    parts: list[Part] = []
    for measure, text_only in itertools.product(question.headline, text_only_arms):
        with_image = text_only.removesuffix("+no_image")
        difference = question.evidence.gain(measure, {with_image: 1, text_only: -1})
        parts.append([positive(question.label(measure, with_image), difference)])
    return Parts(parts, why_not="It needs MLM without the image: the arm uniform+no_image.")


CLAIMS = (
    Claim(
        "M1",
        "Going from {low} to {high} gains, in all but 1 of 30 headline cells",
        _higher_rate_gains,
    ),
    Claim("M2", "The gain exceeds its standard error, in all but 2 of 30", _gain_exceeds_its_error),
    Claim("M3", "The gain is confidently positive everywhere", _gain_is_significant),
    Claim("M4", "The best rate is above {low} on every metric", _best_rate_is_above_low),
    Claim("M5", "Scores fall again beyond the best rate", _scores_fall_again),
    Claim("M6", "On VQA uniform gains about 1.6, and the others about 1 on average", _vqa_gains),
    Claim("M7", "On NLVR2 all but PMI gain about 0.3", _nlvr2_gains),
    Claim("M8", "On Flickr30k image R@1 all gain about 3", _flickr30k_image_gains),
    Claim(
        "M9",
        "All but noun-verb gain about 2 on Flickr30k text R@1, and 3 on COCO R@1",
        _other_retrieval_gains,
    ),
    Claim(
        "M10",
        "{focus} gains most on questions and on text R@1",
        _focus_gains_most,
        judged_on_means=(),
    ),
    Claim(
        "M11",
        "Elsewhere the gain of {focus} is equivalent to the best",
        _focus_matches_the_best,
        judged_on_means=(),
    ),
    Claim(
        "M12",
        "{focus} is more competitive at {high} than at {low}, on every metric",
        _focus_grows_more_competitive,
    ),
    Claim(
        "M13",
        "At {high} {focus} wins more than half of its pairs, on most metrics",
        _focus_wins_most_pairs,
    ),
    Claim(
        "M14",
        "At {high} {focus} beats the other strategies",
        _focus_beats_rivals,
        judged_on_means=(),
    ),
    Claim(
        "M15",
        "The strategies lie closer together at {high} than at {low}",
        _strategies_draw_together,
    ),
    Claim("M16", "A higher rate helps retrieval R@1, in all but 1 of 20 cells", _retrieval_gains),
    Claim(
        "M17", "R@5 and R@10 move the way R@1 does, in all but 1 of 20 cells", _deeper_recalls_agree
    ),
    Claim(
        "M18",
        "The image is why the best rate exceeds that of text-only models",
        _image_explains_the_gain,
    ),
)
