"""The user's own questions: each new arm against its reference, contrasts, and claims."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from maskmill.analysis import paper
from maskmill.analysis.arms import is_vilem_arm
from maskmill.analysis.claims.statements import Result, Statement, judged
from maskmill.analysis.claims.verdicts import Test, near, positive
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import strategy_label, task_label
from maskmill.analysis.statistics.estimates import Estimate
from maskmill.analysis.statistics.matching import Choice
from maskmill.analysis.vilem import BASELINE
from maskmill.errors import InputError
from maskmill.masking.strategies import NO_MLM
from maskmill.study.arms import MASKING_ARMS, split_arm


@dataclass(frozen=True)
class ArmContrast:
    """One arm against its reference, on one task."""

    arm: str
    reference: str
    task: str
    split: str
    a: Choice
    b: Choice

    @property
    def id(self) -> str:
        return f"{self.arm} on {self.task}"


def _reference(name: str, present: list[str]) -> str | None:
    """A variant is held against its plain arm, ViLEM against its baseline, the rest against
    uniform."""
    arm, variant = split_arm(name)
    usual = {"vilem": BASELINE, BASELINE: ""}.get(arm, "vilem" if is_vilem_arm(arm) else "uniform")
    candidates = [arm, f"{usual}+{variant}", usual] if variant else [usual]
    return next((each for each in candidates if each in present and each != name), None)


def _own_arms(present: list[str], focus: str) -> list[str]:
    """Where the paper's five strategies are all run, its findings speak for our other arms."""
    replayed = {*MASKING_ARMS, NO_MLM} if set(paper.STRATEGIES) <= set(present) else set()
    own = [name for name in present if name == focus or name not in replayed]
    return sorted(own, key=lambda name: name != focus)


def arm_contrasts(measured: Measurements, focus: str = "uniform") -> Iterator[ArmContrast]:
    runs = measured.runs[measured.runs["rate"] >= 0]
    present = runs["strategy"].unique().tolist()
    for arm in _own_arms(present, focus):
        if not (reference := _reference(arm, present)):
            continue
        for task, split in measured.tasks([arm]).items():
            rows = runs[(runs["task"] == task) & (runs["split"] == split)]
            ours, theirs = (set(rows["rate"][rows["strategy"] == n]) for n in (arm, reference))
            shared: dict[str, object] = {"task": task, "split": split}
            a, b = (shared | {"strategy": name} for name in (arm, reference))
            if ours and theirs and not ours & theirs and {0} in (ours, theirs):
                # An arm that masks nothing has no rate, so it meets the other's usual one.
                rates = [paper.LOW if paper.LOW in each else min(each) for each in (ours, theirs)]
                a, b = a | {"rate": rates[0]}, b | {"rate": rates[1]}
            if theirs:
                yield ArmContrast(arm, reference, task, split, a, b)


def _named(side: Choice) -> str:
    label = strategy_label(str(side["strategy"]))
    label = "uniform" if label == "Uniform" else label
    return f"{label} at {side['rate']:.0%}" if side.get("rate") else label


def _exploratory(measured: Measurements) -> list[str]:
    return measured.study.get("analysis", {}).get("exploratory", [])


def judge_arms(measured: Measurements, contrasts: list[ArmContrast]) -> list[dict[str, Any]]:
    """Is each arm better than its reference? The answers are one family."""
    statements = []
    for each in contrasts:
        where, a, b = f"on {task_label(each.task)}", _named(each.a), _named(each.b)
        said = (f"{a} is better than {b} {where}", f"{a} is worse than {b} {where}")
        try:
            found = measured.compare(each.a, each.b)
            statements.append(
                Statement(each.id, *said, Result.of(found, positive("", found.estimate)))
            )
        except InputError as error:
            why_not = f"{a} cannot be compared with {b} {where}: {error}"
            statements.append(Statement(each.id, *said, None, why_not))
    rows = zip(judged(statements, ()), contrasts, strict=True)
    return [row | {"arm": c.arm, "reference": c.reference, "task": c.task} for row, c in rows]


def _test(expect: str, estimate: Estimate, margin: float) -> Test | None:
    if expect == "equivalent":
        return near("", estimate, margin)
    values = {"lower": -estimate.value, "no_worse": estimate.value + margin}
    return positive("", replace(estimate, value=values.get(expect, estimate.value)))


def _side_name(side: Mapping[str, list]) -> str:
    shown = {"strategy": strategy_label, "task": task_label, "rate": lambda rate: f"{rate:.0%}"}
    parts = (" and ".join(map(shown.get(key, str), values)) for key, values in side.items())
    return ", ".join(parts)


def _stated(
    measured: Measurements, name: str, asked: Mapping[str, Any], margin: float
) -> Statement:
    a, b = _side_name(asked["a"]), _side_name(asked["b"])
    said = f"{a} is above {b}", f"{a} is below {b}"
    if text := asked.get("text", "").strip().rstrip("."):
        said = f"the claim “{text}” holds", f"the claim “{text}” fails"
    try:
        shared = {key: asked.get(key) for key in ("task", "split", "metric")}
        found = measured.compare(asked["a"], asked["b"], shared)
    except InputError as error:
        return Statement(name, *said, None, str(error))
    test = _test(asked.get("expect", "higher"), found.estimate, asked.get("margin", margin))
    return Statement(name, *said, Result.of(found, test))


def judge_own(measured: Measurements, kind: str, margin: float = 0.5) -> list[dict[str, Any]]:
    """Judge a study's "contrasts" or its "claims".

    The claims are one family. A contrast stands alone, so its p is not corrected.
    """
    asked = measured.study.get("analysis", {}).get(kind, {})
    statements = [_stated(measured, name, each, margin) for name, each in asked.items() if each]
    families = [statements] if kind == "claims" else [[each] for each in statements]
    return [row for family in families for row in judged(family, _exploratory(measured))]
