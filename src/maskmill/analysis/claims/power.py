"""Which of a study's claims it can settle, going by a pilot, before any of its runs is paid for."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maskmill.analysis.claims.looks import can_be_negligible, share_of
from maskmill.analysis.claims.own import own_question
from maskmill.analysis.claims.verdicts import Row
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.measures import main_split
from maskmill.analysis.statistics.estimates import ALPHA, ENOUGH_SEEDS, Estimate
from maskmill.planning.manifests import gather_finished
from maskmill.planning.plan import Plan
from maskmill.planning.rounds import config_of

_ENOUGH_POWER = 0.8
_MOST_SEEDS = 200


def _chance(found: Estimate, asked: Mapping[str, Any], alpha: float, has_looks: bool) -> float:
    """Return the chance of any verdict, if `found` has the true value and its test's true error."""
    expect, by, margin = asked.get("expect"), asked.get("by", 0), asked["margin"]

    def outside(low: float, high: float) -> float:
        return found.chance_above(high, alpha / 2) + found.chance_below(low, alpha / 2)

    def inside(level: float) -> float:
        both = found.chance_above(by - margin, level) + found.chance_below(by + margin, level)
        return max(0, both - 1)

    if expect == "equivalent":
        return inside(alpha) + outside(by - margin, by + margin)
    bound = by - margin if expect == "no_worse" else by
    negligible = inside(alpha / 2) if has_looks and can_be_negligible(asked) else 0
    return max(outside(bound, bound), negligible)


def _power(
    found: Estimate, asked: Mapping[str, Any], looks: list[int], alpha: float, has_looks: bool
) -> Row:
    """Return a claim's chances at each of `looks`, given a pilot and its share of the errors."""
    chances = {
        seeds: _chance(found.with_seeds(seeds), asked, alpha * share_of(seeds, looks), has_looks)
        for seeds in looks
    }
    level = alpha * share_of(looks[-1], looks)
    enough = (
        seeds
        for seeds in range(ENOUGH_SEEDS, _MOST_SEEDS + 1)
        if _chance(found.with_seeds(seeds), asked, level, has_looks) >= _ENOUGH_POWER
    )
    return {
        "pilot": found.value,
        "level": level,
        "power": chances,
        "can_settle": max(chances.values()) >= _ENOUGH_POWER,
        "seeds_needed": next(enough, None),
        "smallest_effect": found.with_seeds(looks[-1]).smallest_effect(level, _ENOUGH_POWER),
    }


def _sentence(row: Row) -> str:
    if row["can_settle"] is None:
        return f"{row['id']}: unknown. {row['why_not']}"
    chances = ", ".join(f"{power:.0%} at {seeds} seeds" for seeds, power in row["power"].items())
    sentence = (
        f"{row['id']}: {'can' if row['can_settle'] else 'is unlikely to'} be settled. If the "
        f"pilot's {row['pilot']:+.2f} points are true, its chance is {chances}. At its level of "
        f"{row['level']:.2g}, the study can show a difference of {row['smallest_effect']:.2f}."
    )
    if row["can_settle"]:
        return sentence
    return f"{sentence} It needs {row['seeds_needed'] or f'over {_MOST_SEEDS}'} seeds."


def claim_power(plan: Plan, pilot: Path | None) -> list[Row]:
    """Return a row for each claim. Without a `pilot`, the study's record is one."""
    with tempfile.TemporaryDirectory() as scratch:
        measured = Measurements.read(pilot or gather_finished(plan, Path(scratch)))
    analysis = plan.study.analysis
    measured.study = {"analysis": {"variance": analysis.variance}}
    blanks = Measurements.of_plan(plan)
    configs = set(map(config_of, plan.rounds.grid.cells))
    claims = {name: claim for name, claim in analysis.asked_of(configs).claims.items() if claim}
    sizes = Counter(claim.family for claim in claims.values())
    rows = []
    for name, claim in claims.items():
        asked = plan.rounds.test_of(claim)
        planned = own_question(blanks, name, asked, claim.family)
        row: Row = {"id": name, "family": claim.family, "can_settle": None}
        if not planned.result:
            row["why_not"] = planned.why_not
        elif planned.result.sample.models < ENOUGH_SEEDS:
            row["why_not"] = "It has under three pretraining seeds."
        else:
            # The pilot may have been scored on dev.
            tasks = measured.runs["task"].isin({each[2] for each in planned.result.compared})
            splits = measured.runs["split"][tasks]
            split = {*splits} & {each[3] for each in planned.result.compared}
            chosen = list(split) or (main_split(splits) if len(splits) else None)
            piloted = own_question(measured, name, asked | {"split": chosen}, "")
            found = piloted.result.sample if piloted.result else None
            if not found:
                row["why_not"] = f"The pilot lacks its runs. {piloted.why_not}"
            elif found.models < ENOUGH_SEEDS or not found.se > 0:
                row["why_not"] = "The pilot needs three pretraining seeds to measure the noise."
            else:
                looks = plan.rounds.looks or [planned.result.sample.models]
                row |= _power(
                    found, asked, looks, ALPHA / sizes[claim.family], bool(analysis.looks)
                )
        rows.append(row | {"sentence": _sentence(row)})
    return rows
