"""Judging the claims of either paper, on a study's runs or on the published tables."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import pandas as pd

from maskmill.analysis.claims.verdicts import CONTRADICTED, NOT_TESTABLE, SUPPORTED, Parts
from maskmill.analysis.statistics.estimates import FINETUNING_NOISE, ONE_RUN
from maskmill.analysis.statistics.pooling import ONLY_THESE_MODELS

OURS, PUBLISHED = "ours", "published"
_NAMED = 3
Q = TypeVar("Q")


@dataclass(frozen=True)
class Claim(Generic[Q]):
    """described: whose numbers it only describes, and is judged on without a test."""

    id: str
    text: str  # with {names} that are filled in
    test: Callable[[Q], Parts]
    described: Collection[str] = (PUBLISHED,)


def _numbers(found: Parts, verdict: str) -> str:
    if not (tests := found.tests):
        return found.why_not
    (holding, failing), (true, false) = found.on_means(), found.shown()
    values = [test.value for test in tests]
    told = [
        f"{holding} of {holding + failing} hold on the means"
        + (f" ({found.may_fail} may fail)." if found.may_fail else "."),
        f"Shown true: {true}; shown false: {false}.",
        f"Values: {min(values):.2f} to {max(values):.2f}.",
        found.numbers,
    ]
    against = [part[0] for part in found.parts if len(part) == 1 and part[0] and not part[0].holds]
    if 0 < len(against) <= _NAMED:
        told.append("Failing: " + "; ".join(f"{t.label} ({t.value:.2f})" for t in against) + ".")
    if verdict == NOT_TESTABLE:
        told.append(_lacking(found))
    return " ".join(filter(None, told))


def _lacking(found: Parts) -> str:
    if not found.tests:
        return found.why_not
    return f"{found.missing} of its {len(found.parts)} parts lack runs."


def _row(claim: Claim[Q], question: Q, whose: str, names: dict[str, object]) -> dict[str, Any]:
    found, is_described = claim.test(question), whose in claim.described
    verdict = found.verdict(by_means=is_described)
    noises = sorted({test.noise for test in found.tests})
    on_means = found.verdict(by_means=True)
    one_seed = verdict in (SUPPORTED, CONTRADICTED) and FINETUNING_NOISE in noises
    return {
        "id": claim.id,
        "claim": claim.text.format(**names),
        "verdict": verdict,
        "scope": ONLY_THESE_MODELS if one_seed and whose == OURS else "",
        "on_means": {SUPPORTED: "holds", CONTRADICTED: "fails"}.get(on_means, ""),
        "numbers": _numbers(found, verdict),
        "why_not": _lacking(found) if verdict == NOT_TESTABLE else "",
        "n": min((test.n for test in found.tests), default=0),
        "noise": ONE_RUN if ONE_RUN in noises else " and ".join(noises),
    }


def judge(claims: Sequence[Claim[Q]], question: Q, whose: str, **names: object) -> pd.DataFrame:
    """Return a row for each claim. `whose` is OURS or PUBLISHED."""
    return pd.DataFrame([_row(claim, question, whose, names) for claim in claims])


def stated_verdicts(rows: pd.DataFrame) -> pd.Series:
    """Return each verdict with what limits it, as in "supported (analogue)"."""
    limits = (
        ", ".join(filter(None, (scope, "analogue" if analogue else "")))
        for scope, analogue in zip(rows["scope"], rows["analogue"], strict=True)
    )
    stated = [
        f"{verdict} ({limit})" if limit and verdict != NOT_TESTABLE else verdict
        for verdict, limit in zip(rows["verdict"], limits, strict=True)
    ]
    return pd.Series(stated, rows.index, dtype=str)


def untestable_lines(rows: pd.DataFrame) -> str:
    """Return one line for each claim that the runs cannot test."""
    untested = rows[rows["verdict"] == NOT_TESTABLE]
    return "\n".join(f"{row.id} is not testable. {row.why_not}" for row in untested.itertuples())
