"""A verdict on each claim, with its numbers, on a study's runs or on the published tables."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.claims.evidence import Evidence, Published
from maskmill.analysis.claims.masking import CLAIMS, Claim, Question
from maskmill.analysis.claims.verdicts import (
    CONTRADICTED,
    INCONCLUSIVE,
    NOT_TESTABLE,
    SUPPORTED,
    Findings,
)
from maskmill.analysis.statistics.estimates import ONE_RUN
from maskmill.analysis.statistics.replicates import Cells
from maskmill.analysis.statistics.summaries import compared_rates

_SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1000)
_OF_THE_PAPER_S_TASKS = ("M6", "M7", "M8", "M9")
_ABOUT_ERRORS = ("M2", "M3")
_NAMED = 3


def _seeds_needed(claim: Claim, question: Question, findings: Findings) -> str:
    if not all(test.n > 1 for test in findings.tests):
        return "unknown until every cell has 2"
    try:
        for seeds in (s for s in _SEED_COUNTS if s > min(test.n for test in findings.tests)):
            question.evidence.seeds = seeds
            if claim.test(question).verdict() in (SUPPORTED, CONTRADICTED):
                return f"about {seeds}"
    finally:
        question.evidence.seeds = None
    return f"over {_SEED_COUNTS[-1]}"


def numbers_of(findings: Findings, verdict: str) -> str:
    if not (tests := findings.tests):
        return findings.why_not
    (holding, failing), (true, false) = findings.on_means(), findings.shown()
    values = [test.value for test in tests]
    told = [
        f"{holding} of {holding + failing} hold on the means"
        + (f" ({findings.may_fail} may fail)." if findings.may_fail else "."),
        f"Shown true: {true}; shown false: {false}.",
        f"Values: {min(values):.2f} to {max(values):.2f}.",
        findings.numbers,
    ]
    against = [
        part[0] for part in findings.parts if len(part) == 1 and part[0] and not part[0].holds
    ]
    if 0 < len(against) <= _NAMED:
        told.append("Failing: " + "; ".join(f"{t.label} ({t.value:.2f})" for t in against) + ".")
    if verdict == NOT_TESTABLE:
        told.append(f"{findings.missing} of its {len(findings.parts)} parts lack runs.")
    return " ".join(filter(None, told))


def _row(claim: Claim, question: Question, analogue: bool) -> dict[str, Any]:
    evidence, findings = question.evidence, claim.test(question)
    verdict = findings.verdict(by_means=evidence.published and claim.descriptive)
    on_means = {SUPPORTED: "holds", CONTRADICTED: "fails"}.get(findings.verdict(by_means=True), "")
    unasked = claim.id == "M18" and not findings.parts
    rates = {"low": f"{evidence.low:.0%}", "high": f"{evidence.high:.0%}"}
    noises = sorted({test.noise for test in findings.tests})
    if ONE_RUN in noises and claim.id in _ABOUT_ERRORS:
        on_means = ""
    return {
        "id": claim.id,
        "claim": claim.text.format(focus=question.focus, **rates),
        "verdict": verdict,
        "analogue": analogue and claim.id not in _OF_THE_PAPER_S_TASKS and not unasked,
        "on_means": on_means,
        "numbers": numbers_of(findings, verdict),
        "n": min((test.n for test in findings.tests), default=0),
        "noise": ONE_RUN if ONE_RUN in noises else " and ".join(noises),
        "seeds_needed": _seeds_needed(claim, question, findings) if verdict == INCONCLUSIVE else "",
    }


def published_claims(plus_minus: str = "se", margin: float = 0.5) -> pd.DataFrame:
    question = Question(Published(plus_minus), margin=margin)
    return pd.DataFrame([_row(claim, question, analogue=False) for claim in CLAIMS])


def comparable_tasks(scores: pd.DataFrame, study: Mapping[str, Any] | None = None) -> list[str]:
    """The tasks whose scores can stand beside the paper's. Without a study, their names decide."""
    named = [task for task in paper.TASKS if task in set(scores["task"])]
    return [task for task in named if task in (study or {}).get("comparable", named)]


def ask(
    scores: pd.DataFrame,
    low: float = paper.LOW,
    high: float = paper.HIGH,
    focus: str = "uniform",
    margin: float = 0.5,
    paired: bool | None = None,
    study: Mapping[str, Any] | None = None,
) -> Question:
    if not 0 < margin < math.inf:
        raise ValueError(f"margin is {margin}. Give a positive number of points, such as 0.5.")
    evidence = Evidence(Cells(scores, paired), *compared_rates(scores, low, high), focus)
    kinds = (study or {}).get("kinds", {"vqa": "questions"})
    asked = [task for task, kind in kinds.items() if kind == "questions"]
    return Question(evidence, focus, margin, asked, comparable_tasks(scores, study))


def judge_claims(scores: pd.DataFrame, *arguments: Any, **options: Any) -> pd.DataFrame:
    """A row per claim. It takes the arguments of `ask`: low, high, focus, margin, paired, study.

    A claim is an `analogue` unless the tasks, strategies, rates and focus are the paper's.
    """
    question = ask(scores, *arguments, **options)
    evidence = question.evidence
    same = (
        {task for task, _, _ in question.headline} == set(question.own_tasks) == set(paper.TASKS)
        and set(evidence.strategies) == set(paper.STRATEGIES)
        and (evidence.low, evidence.high, question.focus) == (paper.LOW, paper.HIGH, "uniform")
    )
    return pd.DataFrame([_row(claim, question, analogue=not same) for claim in CLAIMS])
