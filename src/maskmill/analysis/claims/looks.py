"""Judging a claim again as its seeds grow, without raising the chance of a false verdict.

Each look gets a share of the error rate. That is Bonferroni's inequality, so it holds although all
looks share their first seeds and their test images. docs/rounds.md gives the method.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from maskmill.analysis.claims.own import own_question
from maskmill.analysis.claims.verdicts import (
    CONTRADICTED,
    INCONCLUSIVE,
    NEGLIGIBLE,
    NOT_TESTABLE,
    SUPPORTED,
    Result,
    Row,
    answer,
)
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.statistics.estimates import ALPHA, holm
from maskmill.planning.decisions import Family, Look, PlannedClaim

_UNSHOWN = ("seeds", "p_true", "p_false", "p_small")  # the keys of a look that an answer lacks
_WAITS = "It stays open until its stopped run is brought back."


def share_of(seeds: int, looks: Sequence[int]) -> float:
    """Return the share of the error rate that the look at this many seeds may spend."""
    return seeds / sum(looks)


def can_be_negligible(asked: Mapping[str, Any]) -> bool:
    """The other two kinds of claim are already about their margin."""
    return asked.get("expect", "higher") in ("higher", "lower")


def look_at(result: Result, asked: Mapping[str, Any], seeds: int, looks: Sequence[int]) -> Look:
    """Return what a claim's runs show at one look. `settle` gives it its verdict."""
    found = result.sample
    facts = result.facts()
    if math.isnan(result.p):
        return Look(seeds=seeds, verdict=INCONCLUSIVE, **facts)
    level = 1 - ALPHA * share_of(seeds, looks)
    facts |= dict(zip(("low", "high"), found.interval(level), strict=True), level=level)
    if can_be_negligible(asked):
        by, margin = asked.get("by", 0), asked["margin"]
        # It is doubled as the other two are, so each verdict can be read off one interval.
        facts["p_small"] = 2 * max(found.p_above(by - margin), found.p_below(by + margin))
    facts |= {"p_true": min(1, result.p_true), "p_false": min(1, result.p_false)}
    return Look(seeds=seeds, verdict=INCONCLUSIVE, **facts)


def settle(family: Family, judged: Collection[PlannedClaim]) -> None:
    """Give a verdict to the newest look of each of the family's claims that is in `judged`."""

    def corrected_for_looks(look: Look) -> float:
        return min(look.p_true, look.p_false) / share_of(look.seeds, family.looks)

    best = [min(claim.looks, key=corrected_for_looks, default=None) for claim in family.claims]
    p_values = holm([corrected_for_looks(look) if look else 1 for look in best])
    for claim, strongest, p in zip(family.claims, best, p_values.tolist(), strict=True):
        if not strongest or claim not in judged or claim.is_settled:
            continue
        newest = claim.looks[-1]
        # Unlike the other verdicts, this one passes no error rate on to the rest of the family:
        # among many claims of no effect, the last one open would be the luckiest.
        p_small = len(family.claims) * newest.p_small / share_of(newest.seeds, family.looks)
        newest.p = p
        if p < ALPHA:
            newest.verdict = SUPPORTED if strongest.p_true < strongest.p_false else CONTRADICTED
        elif p_small < ALPHA:
            newest.verdict = NEGLIGIBLE
            newest.p = p_small


def _progress(verdict: str, planned: list[int], taken: int, is_out_of_budget: bool) -> str:
    at = f"{planned[taken - 1]} seeds, in look {taken} of {len(planned)}"
    if verdict != INCONCLUSIVE:
        return f"It was settled at {at}."
    if taken == len(planned):
        return f"It is still open after the last look, at {planned[-1]} seeds."
    if is_out_of_budget:
        return f"The budget ended it at {at}. Raise budget.gpu_hours to go on."
    return f"That was at {at}, and the next look is at {planned[taken]}."


def stored_answer(measured: Measurements, name: str, is_exploratory: bool) -> Row:
    """Return a claim's answer from its newest look, which the study's manifest has."""
    analysis, rounds = measured.study["analysis"], measured.study["rounds"]
    asked = {"margin": analysis["margin"]} | analysis["claims"][name]
    stored = rounds["claims"].get(name, {"looks": []})
    if stored["looks"]:  # The same runs are compared again, only to see whether they have changed.
        measured = measured.only(rounds["seeds"][: stored["looks"][-1]["seeds"]], stored["configs"])
    question = own_question(measured, name, asked, asked["family"])
    if not stored["looks"]:
        sentence = _WAITS if stored.get("waits") else "Its first look has not been reached."
        waiting = {"verdict": NOT_TESTABLE, "sentence": sentence}
        return answer(question, waiting | {"looks": []}, is_exploratory)
    looks = stored["looks"]
    facts = {key: value for key, value in looks[-1].items() if key not in _UNSHOWN} | {
        "looks": looks
    }
    if facts["verdict"] == NOT_TESTABLE:
        return answer(question, facts | {"sentence": facts["notes"][0]}, is_exploratory)
    facts["notes"] = [*facts["notes"], f"Its plan was stored on {stored['stored']}."]
    if stored["exploratory"]:
        facts["notes"].append(f"It is exploratory, as {stored['exploratory']}.")
    if question.result and abs(question.result.estimate - facts["estimate"]) > 0.005:
        today = f"they now give {question.result.estimate:+.2f}"
        facts["confounds"] = [*facts["confounds"], f"its runs have changed since the look: {today}"]
    row = answer(question, facts, is_exploratory or bool(stored["exploratory"]))
    progress = _progress(row["verdict"], stored["planned"], len(looks), rounds["out_of_budget"])
    progress += f" {_WAITS}" if stored.get("waits") else ""
    return row | {"sentence": f"{row['sentence']} {progress}"}
