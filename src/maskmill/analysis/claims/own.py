"""Judge the user's own questions: each new arm against its reference, contrasts, and claims."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from maskmill.analysis import paper
from maskmill.analysis.arms import is_vilem_arm
from maskmill.analysis.claims.statements import Result, Statement, judge_statements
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
    """Return the arm with which `name` is compared, or None if the study lacks it.

    A variant is compared with its plain arm, and ViLEM with its baseline. ViLEM's other arms are
    compared with ViLEM, and everything else with uniform.
    """
    arm, variant = split_arm(name)
    if arm == "vilem":
        default = BASELINE
    elif arm == BASELINE:
        default = ""
    elif is_vilem_arm(arm):
        default = "vilem"
    else:
        default = "uniform"
    candidates = [arm, f"{default}+{variant}", default] if variant else [default]
    return next((other for other in candidates if other in present and other != name), None)


def _own_arms(present: list[str], focus: str) -> list[str]:
    """Return the arms that are each compared with a reference, with the focus first.

    If the study has all five of the paper's strategies, the findings cover the built-in arms.
    """
    covered = {*MASKING_ARMS, NO_MLM} if set(paper.STRATEGIES) <= set(present) else set()
    own = [name for name in present if name == focus or name not in covered]
    return sorted(own, key=lambda name: name != focus)


def _default_rate(rates: set[float]) -> float:
    return paper.LOW if paper.LOW in rates else min(rates)


def arm_contrasts(measured: Measurements, focus: str = "uniform") -> Iterator[ArmContrast]:
    """Yield a contrast for each of the user's arms, on each task that its reference also has."""
    runs = measured.runs[measured.runs["rate"] >= 0]
    present = runs["strategy"].unique().tolist()
    for arm in _own_arms(present, focus):
        reference = _reference(arm, present)
        if not reference:
            continue
        for task, split in measured.tasks([arm]).items():
            rows = runs[(runs["task"] == task) & (runs["split"] == split)]
            arm_rates = set(rows["rate"][rows["strategy"] == arm])
            reference_rates = set(rows["rate"][rows["strategy"] == reference])
            if not reference_rates:
                continue
            a: dict[str, object] = {"task": task, "split": split, "strategy": arm}
            b: dict[str, object] = {"task": task, "split": split, "strategy": reference}
            one_masks_nothing = {0} in (arm_rates, reference_rates)
            if arm_rates and one_masks_nothing and arm_rates.isdisjoint(reference_rates):
                # The sides share no rate, so each needs its rate named.
                a["rate"] = _default_rate(arm_rates)
                b["rate"] = _default_rate(reference_rates)
            yield ArmContrast(arm, reference, task, split, a, b)


def _arm_name(side: Choice) -> str:
    """Name one side of an `ArmContrast`, as in "uniform at 15%"."""
    label = strategy_label(str(side["strategy"]))
    if label == "Uniform":
        label = "uniform"
    return f"{label} at {side['rate']:.0%}" if side.get("rate") else label


def judge_arms(measured: Measurements, contrasts: list[ArmContrast]) -> list[dict[str, Any]]:
    """Test whether each arm is better than its reference. The tests are one family."""
    statements = []
    for contrast in contrasts:
        a = _arm_name(contrast.a)
        b = _arm_name(contrast.b)
        task = task_label(contrast.task)
        holds = f"{a} is better than {b} on {task}"
        fails = f"{a} is worse than {b} on {task}"
        try:
            comparison = measured.compare(contrast.a, contrast.b)
        except InputError as error:
            why_not = f"{a} cannot be compared with {b} on {task}: {error}"
            statements.append(Statement(contrast.id, holds, fails, None, why_not))
        else:
            result = Result.of(comparison, positive("", comparison.estimate))
            statements.append(Statement(contrast.id, holds, fails, result))
    rows = judge_statements(statements, exploratory=())
    return [
        row | {"arm": contrast.arm, "reference": contrast.reference, "task": contrast.task}
        for row, contrast in zip(rows, contrasts, strict=True)
    ]


def _test_expectation(expect: str, estimate: Estimate, margin: float) -> Test | None:
    """Test that a is "higher" than b, "lower", "no_worse" or "equivalent", given a minus b."""
    if expect == "equivalent":
        return near("", estimate, margin)
    if expect == "lower":
        return positive("", replace(estimate, value=-estimate.value))
    if expect == "no_worse":
        return positive("", replace(estimate, value=estimate.value + margin))
    return positive("", estimate)


def _side_name(side: Mapping[str, list]) -> str:
    """Name one side of a study's own contrast, as in "Span and PMI, 60%"."""
    formats = {"strategy": strategy_label, "task": task_label, "rate": lambda rate: f"{rate:.0%}"}
    phrases = []
    for column, values in side.items():
        format_value = formats.get(column, str)
        phrases.append(" and ".join(format_value(value) for value in values))
    return ", ".join(phrases)


def _own_statement(
    measured: Measurements, name: str, settings: Mapping[str, Any], margin: float
) -> Statement:
    """Build the statement of one entry of a study's `contrasts` or `claims`."""
    if text := settings.get("text", "").strip().rstrip("."):
        holds = f"the claim “{text}” holds"
        fails = f"the claim “{text}” fails"
    elif settings.get("minus"):
        lead = f"the lead of {_side_name(settings['a'])} over {_side_name(settings['b'])}"
        holds = f"{lead} is larger than with {_side_name(settings['minus'])}"
        fails = f"{lead} is smaller than with {_side_name(settings['minus'])}"
    else:
        a = _side_name(settings["a"])
        b = _side_name(settings["b"])
        holds = f"{a} is above {b}"
        fails = f"{a} is below {b}"
    shared = {key: settings.get(key) for key in ("task", "split", "metric")}
    try:
        comparison = measured.compare(settings["a"], settings["b"], shared, settings.get("minus"))
    except InputError as error:
        return Statement(name, holds, fails, None, str(error))
    expect = settings.get("expect", "higher")
    test = _test_expectation(expect, comparison.estimate, settings.get("margin", margin))
    return Statement(name, holds, fails, Result.of(comparison, test))


def judge_own(measured: Measurements, kind: str, margin: float = 0.5) -> list[dict[str, Any]]:
    """Judge a study's "contrasts" or its "claims".

    The claims are one family of tests, which includes those whose runs are unfinished. A contrast
    stands alone, so its p is not corrected.
    """
    analysis = measured.study.get("analysis", {})
    statements = [
        _own_statement(measured, name, settings, margin)
        for name, settings in analysis.get(kind, {}).items()
        if settings
    ]
    families = [statements] if kind == "claims" else [[statement] for statement in statements]
    rows = []
    for family in families:
        rows += judge_statements(family, analysis.get("exploratory", []), count_all=True)
    return rows
