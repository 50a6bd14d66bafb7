"""A judged estimate, and the one sentence that states it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from maskmill.analysis.claims.verdicts import (
    CONTRADICTED,
    NOT_TESTABLE,
    SUPPORTED,
    Test,
    judge_together,
)
from maskmill.analysis.statistics.comparison import Comparison
from maskmill.analysis.statistics.estimates import BOTH_NOISES, ONE_RUN
from maskmill.analysis.statistics.pooling import ONLY_THESE_MODELS, Pooled


@dataclass(frozen=True)
class Result:
    """An estimate in points, with its 95% interval and the test of what is claimed of it."""

    estimate: float
    low: float
    high: float
    test: Test
    sample: Pooled  # says which noise is covered
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, found: Comparison, test: Test | None) -> "Result":
        assert test is not None
        return cls(found.difference, found.low, found.high, test, found.estimate, found.notes)

    @property
    def numbers(self) -> str:
        interval = f"95% interval {self.low:+.2f} to {self.high:+.2f}"
        return (
            f"{self.estimate:+.2f} points ({'no interval' if math.isnan(self.low) else interval})"
        )


@dataclass(frozen=True)
class Statement:
    """Something that may be true of a study's runs. Without a `result` it is not testable.

    holds, fails: what is said if it is supported or contradicted, each as a clause.
    what: names the estimate, as in "the difference".
    """

    id: str
    holds: str
    fails: str
    result: Result | None
    why_not: str = ""
    what: str = "the difference"
    tasks: dict[tuple[str, str], Result] = field(default_factory=dict)  # by task and split


def _sentence(statement: Statement, verdict: str, scope: str, is_exploratory: bool) -> str:
    if verdict == NOT_TESTABLE or not (result := statement.result):
        return statement.why_not
    said = {SUPPORTED: statement.holds, CONTRADICTED: statement.fails}.get(verdict)
    said = said or f"these runs cannot tell whether {statement.holds}"
    sentence = f"{scope}, {said}" if scope else said
    # A user's name for an arm keeps its case, so only our own first words get a capital.
    if sentence.startswith(("for ", "these ", "masking ", "the ", "uniform ")):
        sentence = sentence[0].upper() + sentence[1:]
    warning = ", but this test was chosen after the fact" if is_exploratory else ""
    return f"{sentence}: {statement.what} is {result.numbers}{warning}."


def _figures(result: Result | None) -> dict[str, float | None]:
    values = (result.estimate, result.low, result.high) if result else (math.nan,) * 3
    named = zip(("estimate", "low", "high"), values, strict=True)
    return {name: None if math.isnan(value) else float(value) for name, value in named}


def judged(statements: Sequence[Statement], exploratory: Collection[str]) -> list[dict[str, Any]]:
    """Test the statements as one family, and return each as JSON values."""
    verdicts = judge_together([each.result.test if each.result else None for each in statements])
    rows = []
    for statement, (verdict, p) in zip(statements, verdicts, strict=True):
        sample = statement.result.sample if statement.result else None
        is_narrow = sample is not None and sample.noise not in (BOTH_NOISES, ONE_RUN)
        scope = ONLY_THESE_MODELS if is_narrow else ""
        is_exploratory = statement.id in exploratory
        notes = [sample.coverage, *statement.result.notes] if sample and statement.result else []
        by_task = [
            {"task": task, "split": split, **_figures(result)}
            for (task, split), result in statement.tasks.items()
        ]
        rows.append(
            {
                "id": statement.id,
                "verdict": verdict,
                **_figures(statement.result),
                "p": None if math.isnan(p) else p,
                "sentence": _sentence(statement, verdict, scope, is_exploratory),
                "scope": scope,
                "exploratory": is_exploratory,
                "noise": sample.noise if sample else "",
                "notes": list(dict.fromkeys(notes)),
                "tasks": by_task,
            }
        )
    return rows
