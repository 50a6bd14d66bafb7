"""Putting the masking paper's claims to a study's runs, or to the paper's own tables."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.arms import is_vilem
from maskmill.analysis.claims.evidence import Evidence, Published
from maskmill.analysis.claims.judging import OURS, PUBLISHED, Claim, judge
from maskmill.analysis.claims.masking import CLAIMS, Question
from maskmill.analysis.claims.verdicts import CONTRADICTED, INCONCLUSIVE, SUPPORTED
from maskmill.analysis.statistics.estimates import ONE_RUN
from maskmill.analysis.statistics.replicates import SeedScores
from maskmill.analysis.statistics.summaries import compared_rates
from maskmill.errors import InputError

_SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1000)
_OF_THE_PAPER_S_TASKS = ("M6", "M7", "M8", "M9")
_ABOUT_ERRORS = ("M2", "M3")


def _seeds_needed(claim: Claim[Question], question: Question) -> str:
    fewest = min(test.n for test in claim.test(question).tests)
    if fewest < 2:
        return "unknown until every cell has 2"
    try:
        for seeds in (count for count in _SEED_COUNTS if count > fewest):
            question.evidence.seeds = seeds
            if claim.test(question).verdict() in (SUPPORTED, CONTRADICTED):
                return f"about {seeds}"
    finally:
        question.evidence.seeds = None
    return f"over {_SEED_COUNTS[-1]}"


def _judged(question: Question, whose: str, analogue: bool) -> pd.DataFrame:
    evidence = question.evidence
    rates = {"low": f"{evidence.low:.0%}", "high": f"{evidence.high:.0%}"}
    rows = judge(CLAIMS, question, whose, focus=question.focus, **rates)
    rows.loc[rows["id"].isin(_ABOUT_ERRORS) & (rows["noise"] == ONE_RUN), "on_means"] = ""
    not_restated = rows["id"].isin(_OF_THE_PAPER_S_TASKS)
    if not any(arm.endswith("+no_image") for arm in evidence.arms):
        not_restated |= rows["id"] == "M18"
    seeds = [
        _seeds_needed(claim, question) if verdict == INCONCLUSIVE else ""
        for claim, verdict in zip(CLAIMS, rows["verdict"], strict=True)
    ]
    return rows.assign(analogue=analogue & ~not_restated, seeds_needed=seeds)


def published_claims(plus_minus: str = "se", margin: float = 0.5) -> pd.DataFrame:
    return _judged(Question(Published(plus_minus), margin=margin), PUBLISHED, analogue=False)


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
        raise InputError(f"margin is {margin}. Give a positive number of points, such as 0.5.")
    scores = scores[~is_vilem(scores)]
    evidence = Evidence(SeedScores(scores, paired), *compared_rates(scores, low, high), focus)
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
    return _judged(question, OURS, analogue=not same)
