"""Copying a study's finished runs, without their weights, to its record."""

import csv
import io
import shutil
from pathlib import Path

from maskmill.errors import InputError
from maskmill.files import CURVES_FILE, atomic, read_text, write_text
from maskmill.planning.paths import ENTERED_FILE, RESULT_FILE
from maskmill.planning.plan import Plan
from maskmill.planning.record import runs_by_parent
from maskmill.planning.specs import SPEC_FILE
from maskmill.runs.facts import mean_curves
from maskmill.runs.result import read_result, write_result
from maskmill.scoring.outcomes import outcome_files


def _copy(run: Path, kept: Path) -> None:
    for name in (SPEC_FILE, ENTERED_FILE):
        if (run / name).exists():
            write_text(kept / name, read_text(run / name, "utf-8"))
    for path in outcome_files(run).values():
        with atomic(kept / path.name) as partial:
            shutil.copyfile(path, partial)
    result = read_result(run)
    if "scores" not in result and (curves := mean_curves(run)):
        curves["step"] = [step - 1 for step in curves["step"]]
        rows = [curves, *zip(*curves.values(), strict=True)]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        write_text(kept / CURVES_FILE, text.getvalue())
    result.pop("examples", None)  # They hold copies of the data's images.
    write_result(kept, result)


def record_runs(plan: Plan) -> list[str]:
    """Copy each pretraining run that has all its finetunes here, and return the names copied."""
    if not plan.record.runs:
        raise InputError(
            f"The study {plan.name} has no record. Name a folder in it, as `record: scores`."
        )
    if plan.record.clash:
        raise InputError(
            f"The runs in {plan.study.record} read another file than {plan.record.clash}. "
            "Give the study a `record` of its own."
        )
    copied, runs = [], plan.paths.runs
    for parent, children in runs_by_parent(plan.cells).items():
        if all((runs / name / RESULT_FILE).exists() for name in (parent, *children)):
            if parent in plan.record.names and _weights(runs / parent) != _weights(
                plan.record.runs / parent
            ):
                continue  # A record that is whole is never replaced by other runs.
            for name in (*sorted(children), parent):
                _copy(runs / name, plan.record.runs / name)
                copied.append(name)
    return copied


def _weights(run: Path) -> str:
    return read_result(run)["weights_sha256"]
