"""Copying a study's finished runs, without their weights, to its record."""

import csv
import io
import shutil
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.files import CURVES_FILE, atomic, read_text, write_text
from maskmill.core.result import read_result, write_result
from maskmill.planning.plan import Plan
from maskmill.planning.record import runs_by_parent
from maskmill.runs.facts import mean_curves
from maskmill.scoring.outcomes import outcome_files
from maskmill.study.recipes.paths import ENTERED_FILE, RESULT_FILE
from maskmill.study.recipes.specs import SPEC_FILE


def _copy_run(run: Path, destination: Path) -> None:
    """Copy a run's spec, outcomes and result. A pretraining run's curves are averaged first."""
    for name in (SPEC_FILE, ENTERED_FILE):
        if (run / name).exists():
            write_text(destination / name, read_text(run / name, "utf-8"))
    for path in outcome_files(run).values():
        with atomic(destination / path.name) as partial:
            shutil.copyfile(path, partial)
    result = read_result(run)
    curves = {} if "scores" in result else mean_curves(run)
    if curves:
        curves["step"] = [step - 1 for step in curves["step"]]  # curves.csv counts steps from 0.
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(curves.keys())
        writer.writerows(zip(*curves.values(), strict=True))
        write_text(destination / CURVES_FILE, text.getvalue())
    result.pop("examples", None)  # They hold copies of the data's images.
    write_result(destination, result)


def record_runs(plan: Plan) -> list[str]:
    """Copy each pretraining run whose finetunes are all finished to the record, with those.

    Return the names of the copied runs. A recorded run is never replaced by other weights.
    """
    if not plan.record.runs:
        raise InputError(
            f"The study {plan.name} has no record. Name a folder in it, as `record: scores`."
        )
    if plan.record.clash:
        raise InputError(
            f"The runs in {plan.study.record} read another file than {plan.record.clash}. "
            "If the study ran with `mirrors`, repeat them as --mirror KEY=PLACE. Otherwise give "
            "it a `record` of its own."
        )
    copied: list[str] = []
    clashes = []
    runs = plan.paths.runs
    for parent, children in runs_by_parent(plan.cells).items():
        names = dict.fromkeys((*sorted(children), parent))
        if not all((runs / name / RESULT_FILE).exists() for name in names):
            continue
        differing = [name for name in names if _differ(runs / name, plan.record.runs / name)]
        if not differing:
            for name in names:
                _copy_run(runs / name, plan.record.runs / name)
            copied += names
        elif parent not in plan.record.names:  # Otherwise the study uses the recorded runs.
            clashes += differing
    if plan.recorded_rounds and not clashes:
        plan.rounds.decisions.write(plan.recorded_rounds)
    if clashes:
        raise InputError(
            f"{plan.record.runs / clashes[-1]}: this run is recorded with other weights than it "
            f"has here, and another study may depend on it. {len(clashes)} such run(s) were left "
            f"as they are, and {len(copied)} were recorded. Give this study a `record` of its own, "
            "or delete those runs and their finetunes from the record to replace them."
        )
    return copied


def _differ(run: Path, recorded: Path) -> bool:
    """Return whether the record has this run, with other weights or from other weights."""
    if not (recorded / RESULT_FILE).exists():
        return False
    ours, theirs = read_result(run), read_result(recorded)
    has_same_parent = ours["inputs"].get("parent_sha256") == theirs["inputs"].get("parent_sha256")
    return not has_same_parent or ours.get("weights_sha256") != theirs.get("weights_sha256")
