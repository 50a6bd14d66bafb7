"""Judge the claims of either paper, on a study's runs or on the published tables."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pandas as pd

from maskmill.analysis.claims.verdicts import CONTRADICTED, NOT_TESTABLE, SUPPORTED, Parts
from maskmill.analysis.statistics.estimates import FINETUNING_NOISE, ONE_RUN
from maskmill.analysis.statistics.pooling import ONLY_THESE_MODELS

# The two sources of numbers on which a claim can be judged.
OURS = "ours"
PUBLISHED = "published"
_MAX_NAMED_FAILURES = 3
Q = TypeVar("Q")  # what a paper's claims are tested on


@dataclass(frozen=True)
class Claim(Generic[Q]):
    """One claim of a paper, with the function that tests its parts.

    judged_on_means: the sources (OURS, PUBLISHED) whose numbers the claim only describes. On those
        it is judged by the means, without a statistical test.
    """

    id: str
    text: str  # a format string, which `judge` fills in
    test: Callable[[Q], Parts]
    judged_on_means: Collection[str] = (PUBLISHED,)


def _describe_numbers(parts: Parts, verdict: str) -> str:
    """Return a few sentences with the counts and values behind a verdict."""
    if not parts.tests:
        return parts.why_not
    holding, failing = parts.count_on_means()
    true, false = parts.count_significant()
    values = [test.value for test in parts.tests]
    allowance = f" ({parts.may_fail} may fail)" if parts.may_fail else ""
    sentences = [
        f"{holding} of {holding + failing} hold on the means{allowance}.",
        f"Shown true: {true}; shown false: {false}.",
        f"Values: {min(values):.2f} to {max(values):.2f}.",
        parts.numbers,
    ]
    single_tests = [part[0] for part in parts.parts if len(part) == 1]
    failures = [test for test in single_tests if test and not test.holds]
    if 0 < len(failures) <= _MAX_NAMED_FAILURES:
        listed = "; ".join(f"{test.label} ({test.value:.2f})" for test in failures)
        sentences.append(f"Failing: {listed}.")
    if verdict == NOT_TESTABLE:
        sentences.append(_why_not_testable(parts))
    return " ".join(filter(None, sentences))


def _why_not_testable(parts: Parts) -> str:
    if not parts.tests:
        return parts.why_not
    return f"{parts.missing} of its {len(parts.parts)} parts lack runs."


def _judge_one(
    claim: Claim[Q], question: Q, source: str, names: dict[str, object]
) -> dict[str, Any]:
    parts = claim.test(question)
    verdict = parts.verdict(by_means=source in claim.judged_on_means)
    on_means = parts.verdict(by_means=True)
    noises = sorted({test.noise for test in parts.tests})
    rests_on_one_seed = verdict in (SUPPORTED, CONTRADICTED) and FINETUNING_NOISE in noises
    return {
        "id": claim.id,
        "claim": claim.text.format(**names),
        "verdict": verdict,
        "scope": ONLY_THESE_MODELS if rests_on_one_seed and source == OURS else "",
        "on_means": {SUPPORTED: "holds", CONTRADICTED: "fails"}.get(on_means, ""),
        "numbers": _describe_numbers(parts, verdict),
        "why_not": _why_not_testable(parts) if verdict == NOT_TESTABLE else "",
        "n": min((test.n for test in parts.tests), default=0),
        "noise": ONE_RUN if ONE_RUN in noises else " and ".join(noises),
    }


def judge(claims: Sequence[Claim[Q]], question: Q, source: str, **names: object) -> pd.DataFrame:
    """Return a row for each claim. `source` is OURS or PUBLISHED, and `names` fill in the texts."""
    return pd.DataFrame([_judge_one(claim, question, source, names) for claim in claims])


def stated_verdicts(rows: pd.DataFrame) -> pd.Series:
    """Return each verdict with what limits it, as in "supported (analogue)"."""
    stated = []
    for row in rows.to_dict("records"):
        limits = [row["scope"]] if row["scope"] else []
        if row["analogue"]:
            limits.append("analogue")
        if limits and row["verdict"] != NOT_TESTABLE:
            stated.append(f"{row['verdict']} ({', '.join(limits)})")
        else:
            stated.append(row["verdict"])
    return pd.Series(stated, rows.index, dtype=str)


def untestable_lines(rows: pd.DataFrame) -> str:
    """Return one line for each claim that the runs cannot test."""
    untested = rows[rows["verdict"] == NOT_TESTABLE]
    return "\n".join(f"{row.id} is not testable. {row.why_not}" for row in untested.itertuples())
