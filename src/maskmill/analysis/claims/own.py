"""The user's own questions: each new arm against its reference, contrasts, and claims."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from maskmill.analysis import paper
from maskmill.analysis.claims.verdicts import Question, Result
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import label_in_sentence, strategy_label, task_label
from maskmill.analysis.statistics.matching import Choice
from maskmill.core.errors import InputError
from maskmill.masking.strategies import NO_MLM
from maskmill.study.arm_kinds import BASELINE, is_vilem_arm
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
    present = list(dict.fromkeys([*runs["strategy"], *measured.diverged]))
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
    label = label_in_sentence(str(side["strategy"]))
    return f"{label} at {side['rate']:.0%}" if side.get("rate") else label


def arm_question(measured: Measurements, contrast: ArmContrast, is_judged: bool) -> Question:
    """Ask whether an arm is better than its reference, or without `is_judged` only by how much."""
    a = _arm_name(contrast.a)
    b = _arm_name(contrast.b)
    task = task_label(contrast.task)
    question = Question(
        contrast.id,
        family="arms" if is_judged else "",
        holds=f"{a} {'is better than' if is_judged else 'against'} {b} on {task}",
        fails=f"{a} is worse than {b} on {task}",
        result=None,
        is_planned=measured.is_unfinished,
        details={"arm": contrast.arm, "reference": contrast.reference, "task": contrast.task},
    )
    try:
        return replace(question, result=Result.of(measured.compare(contrast.a, contrast.b)))
    except InputError as error:
        return replace(question, why_not=f"{a} cannot be compared with {b} on {task}: {error}")


def _side_name(side: Mapping[str, list]) -> str:
    """Name one side of a study's own contrast, as in "Span and PMI, 60%"."""
    formats = {"strategy": strategy_label, "task": task_label, "rate": lambda rate: f"{rate:.0%}"}
    phrases = []
    for column, values in side.items():
        format_value = formats.get(column, str)
        phrases.append(" and ".join(format_value(value) for value in values))
    return ", ".join(phrases)


def own_question(
    measured: Measurements, name: str, asked: Mapping[str, Any], family: str
) -> Question:
    """Estimate a study's contrast, or test its claim. `asked` has its keys and its margin."""
    sides = f"{_side_name(asked['a'])} against {_side_name(asked['b'])}"
    if asked.get("minus"):
        sides += f", less the same with {_side_name(asked['minus'])}"
    text = asked.get("text", "").strip().rstrip(".") or sides
    holds = f"the claim “{text}” holds" if family else sides
    details = {"optional": asked.get("optional", False)}
    question = Question(name, family, holds, f"the claim “{text}” fails", None, details=details)
    size = f"within {asked['margin']:g} points" + (
        f" of {asked['by']:g}" if asked.get("by") else ""
    )
    question = replace(question, negligible=f"the effect in “{text}” is {size}")
    shared = {key: asked.get(key) for key in ("task", "split", "metric")}
    try:
        comparison = measured.compare(asked["a"], asked["b"], shared, asked.get("minus"))
    except InputError as error:
        return replace(question, why_not=str(error))
    test = (asked.get("expect", "higher"), asked["margin"], asked.get("by", 0))
    return replace(question, result=Result.of(comparison, *test))


def own_questions(measured: Measurements, kind: str, margin: float) -> list[Question]:
    """Return a study's "claims", each in its family, or its "contrasts", which are in none."""
    questions = []
    for name, asked in measured.study.get("analysis", {}).get(kind, {}).items():
        if asked:
            family = asked.get("family", "claims") if kind == "claims" else ""
            questions.append(own_question(measured, name, {"margin": margin} | asked, family))
    return questions
