"""Judge a statement about one estimate, and put the result in one sentence."""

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
    def of(cls, comparison: Comparison, test: Test | None) -> "Result":
        assert test is not None
        return cls(
            comparison.difference,
            comparison.low,
            comparison.high,
            test,
            comparison.estimate,
            comparison.notes,
        )

    @property
    def numbers(self) -> str:
        """The estimate in words, as in "+2.00 points (95% interval +1.60 to +2.30)"."""
        interval = "no interval"
        if not math.isnan(self.low):
            interval = f"95% interval {self.low:+.2f} to {self.high:+.2f}"
        return f"{self.estimate:+.2f} points ({interval})"


@dataclass(frozen=True)
class Statement:
    """Something that may be true of a study's runs. Without a `result` it is not testable.

    holds, fails: the clauses that report it as supported, and as contradicted.
    why_not: the sentence that reports it as not testable.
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
    result = statement.result
    if verdict == NOT_TESTABLE or not result:
        return statement.why_not
    if verdict == SUPPORTED:
        clause = statement.holds
    elif verdict == CONTRADICTED:
        clause = statement.fails
    else:
        clause = f"these runs cannot tell whether {statement.holds}"
    sentence = f"{scope}, {clause}" if scope else clause
    # A user's name for an arm keeps its case, so only our own first words get a capital.
    if sentence.startswith(("for ", "these ", "masking ", "the ", "uniform ")):
        sentence = sentence[0].upper() + sentence[1:]
    warning = ", but this test was chosen after the fact" if is_exploratory else ""
    return f"{sentence}: {statement.what} is {result.numbers}{warning}."


def _json_numbers(result: Result | None) -> dict[str, float | None]:
    """Return the estimate and the ends of its interval, with None for any that is unknown."""
    values = (result.estimate, result.low, result.high) if result else (math.nan,) * 3
    named = zip(("estimate", "low", "high"), values, strict=True)
    return {name: None if math.isnan(value) else float(value) for name, value in named}


def judge_statements(
    statements: Sequence[Statement], exploratory: Collection[str], count_all: bool = False
) -> list[dict[str, Any]]:
    """Test the statements as one family, and return each as a dict of JSON values.

    exploratory: the ids of the statements that were chosen after the results were seen.
    count_all: correct also for the statements that cannot be tested yet.
    """
    tests = [each.result.test if each.result else None for each in statements]
    verdicts = judge_together(tests, count_all)
    rows = []
    for statement, (verdict, p) in zip(statements, verdicts, strict=True):
        sample = statement.result.sample if statement.result else None
        has_one_pretraining_seed = sample is not None and sample.noise not in (BOTH_NOISES, ONE_RUN)
        scope = ONLY_THESE_MODELS if has_one_pretraining_seed else ""
        is_exploratory = statement.id in exploratory
        notes = [sample.coverage, *statement.result.notes] if sample and statement.result else []
        by_task = [
            {"task": task, "split": split, **_json_numbers(result)}
            for (task, split), result in statement.tasks.items()
        ]
        rows.append(
            {
                "id": statement.id,
                "verdict": verdict,
                **_json_numbers(statement.result),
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
