"""Test the masking paper's claims on a study's runs, or on the paper's own tables."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.arms import is_vilem
from maskmill.analysis.claims.evidence import Evidence, PublishedEvidence
from maskmill.analysis.claims.judging import OURS, PUBLISHED, Claim, judge
from maskmill.analysis.claims.masking import CLAIMS, Question
from maskmill.analysis.claims.verdicts import CONTRADICTED, INCONCLUSIVE, SUPPORTED
from maskmill.analysis.statistics.estimates import ONE_RUN
from maskmill.analysis.statistics.replicates import SeedScores
from maskmill.analysis.statistics.summaries import compared_rates
from maskmill.errors import InputError

_SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1000)
_CLAIMS_ON_PAPER_TASKS = ("M6", "M7", "M8", "M9")
_CLAIMS_ON_ERRORS = ("M2", "M3")


def _seeds_needed(claim: Claim[Question], question: Question) -> str:
    """Say how many replicates would probably settle an inconclusive claim."""
    current = min(test.n for test in claim.test(question).tests)
    if current < 2:
        return "unknown until every cell has 2"
    try:
        for seeds in _SEED_COUNTS:
            if seeds <= current:
                continue
            question.evidence.projected_seeds = seeds
            if claim.test(question).verdict() in (SUPPORTED, CONTRADICTED):
                return f"about {seeds}"
    finally:
        question.evidence.projected_seeds = None
    return f"over {_SEED_COUNTS[-1]}"


def _judge_all(question: Question, source: str, analogue: bool) -> pd.DataFrame:
    evidence = question.evidence
    rates = {"low": f"{evidence.low:.0%}", "high": f"{evidence.high:.0%}"}
    rows = judge(CLAIMS, question, source, focus=question.focus, **rates)
    rows.loc[rows["id"].isin(_CLAIMS_ON_ERRORS) & (rows["noise"] == ONE_RUN), "on_means"] = ""
    # These claims are never restated for another setting, so they are never analogues.
    not_restated = rows["id"].isin(_CLAIMS_ON_PAPER_TASKS)
    if not any(arm.endswith("+no_image") for arm in evidence.arms):
        not_restated |= rows["id"] == "M18"
    seeds = [
        _seeds_needed(claim, question) if verdict == INCONCLUSIVE else ""
        for claim, verdict in zip(CLAIMS, rows["verdict"], strict=True)
    ]
    return rows.assign(analogue=analogue & ~not_restated, seeds_needed=seeds)


def published_claims(plus_minus: str = "se", margin: float = 0.5) -> pd.DataFrame:
    """Judge the claims on the paper's own tables. `plus_minus` is as in `published_gains`."""
    question = Question(PublishedEvidence(plus_minus), margin=margin)
    return _judge_all(question, PUBLISHED, analogue=False)


def comparable_tasks(scores: pd.DataFrame, study: Mapping[str, Any] | None = None) -> list[str]:
    """Return the tasks whose scores can be compared with the paper's.

    The study's manifest lists them. Without one, a task counts if it has the paper's name.
    """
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
    """Collect the evidence and the settings on which the claims are tested."""
    if not 0 < margin < math.inf:
        raise InputError(f"margin is {margin}. Give a positive number of points, such as 0.5.")
    scores = scores[~is_vilem(scores)]
    low, high = compared_rates(scores, low, high)
    evidence = Evidence(SeedScores(scores, paired), low, high, focus)
    kinds = (study or {}).get("kinds", {"vqa": "questions"})
    vqa_tasks = [task for task, kind in kinds.items() if kind == "questions"]
    return Question(evidence, focus, margin, vqa_tasks, comparable_tasks(scores, study))


def judge_claims(scores: pd.DataFrame, *arguments: Any, **options: Any) -> pd.DataFrame:
    """Judge the masking paper's claims on a table of scores, and return a row for each claim.

    The other arguments are those of `ask`: low, high, focus, margin, paired and study.
    A claim is an `analogue` unless the tasks, strategies, rates and focus are the paper's.
    """
    question = ask(scores, *arguments, **options)
    evidence = question.evidence
    is_paper_setting = (
        {task for task, _, _ in question.headline} == set(question.paper_tasks) == set(paper.TASKS)
        and set(evidence.strategies) == set(paper.STRATEGIES)
        and (evidence.low, evidence.high, question.focus) == (paper.LOW, paper.HIGH, "uniform")
    )
    return _judge_all(question, OURS, analogue=not is_paper_setting)
