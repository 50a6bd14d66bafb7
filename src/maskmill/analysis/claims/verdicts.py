"""Judge a study's questions, family by family, and put each result in one sentence."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from maskmill.analysis.statistics.comparison import Comparison
from maskmill.analysis.statistics.confounds import LEFT_OPEN
from maskmill.analysis.statistics.estimates import ALPHA, Estimate, holm
from maskmill.planning.decisions import Scored

SUPPORTED: Final = "supported"
CONTRADICTED: Final = "contradicted"
INCONCLUSIVE: Final = "inconclusive"
NEGLIGIBLE: Final = "negligible"  # shown at a look to be smaller than the claim's margin
NOT_TESTABLE: Final = "not testable"
ESTIMATE = "estimate"  # in place of a verdict, for a question that claims nothing
Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """An estimate in points, with its 95% interval and the test of what is claimed of it.

    A small `p_true` is evidence that the claim is true, and a small `p_false` that it is false.
    """

    estimate: float
    low: float
    high: float
    p_true: float
    p_false: float
    sample: Estimate  # says which noise is covered
    notes: Sequence[str] = ()
    confounds: Sequence[str] = ()
    key: Hashable = None  # equal for two results that make the same test of the same runs
    compared: Sequence[Scored] = ()

    @classmethod
    def of(
        cls, comparison: Comparison, expect: str = "higher", margin: float = 0, by: float = 0
    ) -> "Result":
        """Test that a - b is "higher" than `by`, "lower", "no_worse" or "equivalent".

        One-sided p-values are doubled, so that the two verdicts together have the error rate ALPHA.
        """
        found = comparison.estimate
        bound = by - margin if expect == "no_worse" else by
        p_true, p_false = 2 * found.p_above(bound), 2 * found.p_below(bound)
        # a - b against a bound is the same test as b - a against minus that bound.
        sign = 1 if comparison.weights[0][1] > 0 else -1
        test: Hashable = sign * bound
        if expect == "lower":
            p_true, p_false = p_false, p_true
        elif expect == "equivalent":  # Two one-sided tests.
            p_true = max(found.p_above(by - margin), found.p_below(by + margin))
            p_false = 2 * min(found.p_above(by + margin), found.p_below(by - margin))
            test = (sign * by, margin)
        key = (tuple((run, sign * weight) for run, weight in comparison.weights), test)
        cells = dict.fromkeys(run[:4] for run, _ in comparison.weights)
        compared = [
            (arm, None if rate < 0 else rate, task, split) for arm, rate, task, split in cells
        ]
        remarks = (comparison.notes, comparison.confounds)
        return cls(found.value, *found.interval(), p_true, p_false, found, *remarks, key, compared)

    @property
    def p(self) -> float:
        if LEFT_OPEN in self.confounds:  # The user may have stopped it for doing badly.
            return 1.0
        return math.nan if math.isnan(self.p_true) else min(1.0, self.p_true, self.p_false)

    def numbers(self) -> dict[str, float | None]:
        """Return the estimate and the ends of its interval, with None for any that is unknown."""
        named = {"estimate": self.estimate, "low": self.low, "high": self.high}
        return {name: None if math.isnan(value) else float(value) for name, value in named.items()}

    def facts(self) -> Row:
        """Return the numbers, and what a reader must know about them."""
        notes = list(dict.fromkeys([self.sample.coverage, *self.notes]))
        limits = {"scope": self.sample.scope, "confounds": list(self.confounds), "notes": notes}
        return self.numbers() | limits | {"noise": self.sample.noise}


@dataclass(frozen=True)
class Question:
    """Something that is asked of a study's runs. Without a `result` it is not testable.

    family: the questions whose p-values are corrected together. With "", it is only estimated.
    holds, fails: the clauses that report it as supported, and as contradicted. For a question
        that is only estimated, `holds` names the difference.
    why_not, negligible: the words that report it as not testable, and as negligible.
    is_planned: it counts in its family's correction even while it cannot be tested.
    details: more keys for its row.
    """

    id: str
    family: str
    holds: str
    fails: str
    result: Result | None
    why_not: str = ""
    negligible: str = ""
    what: str = "the difference"
    is_planned: bool = True
    tasks: dict[tuple[str, str], Result] = field(default_factory=dict)  # by task and split
    details: Row = field(default_factory=dict)


def _corrected(questions: Sequence[Question]) -> list[tuple[str, float]]:
    """Return each question's family, and its p after Holm's correction within that family.

    A test that several questions make is made once, in the family of the first. So one difference
    never gets two verdicts.
    """
    first_with: dict[Hashable, int] = {}
    owners = []
    for number, question in enumerate(questions):
        key = question.result.key if question.result and question.family else None
        owners.append(number if key is None else first_with.setdefault(key, number))
    families: dict[str, dict[int, float]] = {}
    for number in dict.fromkeys(owners):
        question = questions[number]
        p = question.result.p if question.result else math.nan
        if question.family and (question.is_planned or not math.isnan(p)):
            families.setdefault(question.family, {})[number] = p
    corrected: dict[int, float] = {}
    for family in families.values():
        corrected |= dict(zip(family, holm(list(family.values())).tolist(), strict=True))
    return [(questions[owner].family, corrected.get(owner, math.nan)) for owner in owners]


def _verdict(question: Question, p: float) -> str:
    if not question.result:
        return NOT_TESTABLE
    if not question.family:
        return ESTIMATE
    if not p < ALPHA:
        return INCONCLUSIVE
    return SUPPORTED if question.result.p_true < question.result.p_false else CONTRADICTED


def _sentence(question: Question, row: Row) -> str:
    verdict = row["verdict"]
    if verdict == NOT_TESTABLE:
        return question.why_not
    clauses = {
        CONTRADICTED: question.fails,
        NEGLIGIBLE: question.negligible,
        INCONCLUSIVE: f"these runs cannot tell whether {question.holds}",
    }
    sentence = ", ".join(filter(None, (row["scope"], clauses.get(verdict, question.holds))))
    # A user's name for an arm keeps its case, so only our own first words get a capital.
    if sentence.startswith(("for ", "these ", "masking ", "the ", "uniform ")):
        sentence = sentence[0].upper() + sentence[1:]
    interval = "no interval"
    if row["low"] is not None:
        interval = f"{100 * row['level']:.3g}% interval {row['low']:+.2f} to {row['high']:+.2f}"
    if verdict == INCONCLUSIVE and question.result and question.result.p < ALPHA:
        corrected = "its looks and its family" if "looks" in row else "its family"
        interval += f"; p = {row['p']:.2g} once it is corrected for {corrected}"
    sentence += f": {question.what} is {row['estimate']:+.2f} points ({interval})"
    limits = [*row["confounds"], *(["this test was chosen after the fact"] * row["exploratory"])]
    return f"{sentence}, but {', and '.join(limits)}." if limits else f"{sentence}."


def answer(question: Question, facts: Row, is_exploratory: bool) -> Row:
    """Return a question's answer as a dict of JSON values, given its verdict and other `facts`."""
    row: Row = {"id": question.id, "family": question.family, "level": 1 - ALPHA}
    row |= dict.fromkeys(("verdict", "estimate", "low", "high", "p"))
    row |= {"scope": "", "noise": "", "confounds": [], "notes": [], "exploratory": is_exploratory}
    row["tasks"] = [
        {"task": task, "split": split, **of_task.numbers()}
        for (task, split), of_task in question.tasks.items()
    ]
    row |= facts | question.details
    return {"sentence": _sentence(question, row)} | row


def judge(questions: Sequence[Question], exploratory: Collection[str] = ()) -> list[Row]:
    """Return each question's answer.

    exploratory: the ids of the questions that were chosen after the results were seen.
    """
    rows = []
    for question, (family, p) in zip(questions, _corrected(questions), strict=True):
        facts = {
            "family": family,
            "verdict": _verdict(question, p),
            "p": None if math.isnan(p) else p,
        }
        facts |= question.result.facts() if question.result else {}
        rows.append(answer(question, facts, question.id in exploratory))
    return rows
