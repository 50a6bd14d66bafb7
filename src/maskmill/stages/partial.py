"""The analysis of a study's finished runs, while the others are still to come."""

import shutil
from pathlib import Path

from maskmill.analysis.report import write_report
from maskmill.errors import InputError
from maskmill.files import write_json
from maskmill.stages.notebook import run_notebook
from maskmill.stages.scores import gather
from maskmill.study.manifests import study_manifest
from maskmill.study.notebooks import NOTEBOOKS
from maskmill.study.plan import Plan


def analyse_finished(plan: Plan, notebooks: Path) -> Path:
    """It has a folder of its own, so that it is never taken for the whole study's."""
    manifest, out = study_manifest(plan, finished_only=True), plan.out / "partial"
    if all(run["control"] for run in manifest["runs"]):
        raise InputError(f"{plan.name}: no run has been scored yet. See `maskmill status`.")
    shutil.rmtree(out, ignore_errors=True)
    write_json(out / "study.json", "manifest", manifest)
    gather(out / "study.json", plan.places.runs, out / "scores.csv", whole_study=True)
    for name in NOTEBOOKS:
        run_notebook(notebooks / f"{name}.ipynb", out)
    write_report(out, [out / "notebooks" / f"{name}.ipynb" for name in NOTEBOOKS])
    return out / "report.html"
