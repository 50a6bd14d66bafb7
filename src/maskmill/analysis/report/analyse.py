"""Run the whole analysis outside the workflow: on any scores.csv, or on the finished runs."""

import json
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from maskmill import analysis
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.report.notebook import run_notebook
from maskmill.analysis.report.page import write_report
from maskmill.analysis.scores import read_measurements, settings_of, study_of
from maskmill.core.errors import InputError, suggest
from maskmill.core.files import write_text
from maskmill.core.workspace import shipped
from maskmill.planning.inventory import sealed_files
from maskmill.planning.manifests import gather_finished
from maskmill.planning.plan import Plan
from maskmill.runs.scores import PARTIAL_FOLDER
from maskmill.runs.seals import COMPANIONS, content_of
from maskmill.study.notebooks import Notebook, notebooks_of

# Marks a folder that `maskmill analyze` made, and may therefore overwrite.
_MARKER_FILE = ".analyzed"


def _notebooks_dir() -> Path:
    return shipped("notebooks/findings.ipynb").parent.absolute()


def build_report(notebooks: Sequence[Notebook], out: Path) -> Path:
    """Run the notebooks in parallel, write the report, and return its path."""
    with ProcessPoolExecutor(min(8, os.cpu_count() or 1), get_context("spawn")) as pool:
        list(pool.map(run_notebook, notebooks, [out] * len(notebooks)))
    write_report(out, [out / "notebooks" / f"{notebook.name}.ipynb" for notebook in notebooks])
    return out / "report.html"


def analyse_finished(plan: Plan) -> Path:
    """Analyse the runs that have finished so far, and return the report's path.

    The result has a folder of its own, so that it is never mistaken for the whole study's.
    """
    if not any(plan.done(cell.recipe) for cell in plan.cells):
        plan.record.stand_alone()
    out = gather_finished(plan, plan.out / PARTIAL_FOLDER).parent
    return build_report(plan.notebooks(_notebooks_dir()), out)


def _copy_inputs(path: Path, out: Path) -> None:
    """Copy the scores and the files beside them to `out`, unless it holds other results."""
    if (out / "scores.csv").exists() and (out / "scores.csv").samefile(path):
        return
    if (out / "scores.csv").exists() and not (out / _MARKER_FILE).exists():
        raise InputError(f"--out {out}: it has another scores.csv. Name a new folder.")
    write_text(out / _MARKER_FILE, "")
    shutil.copyfile(path, out / "scores.csv")
    # Remove what was made from the previous scores, unless the user has edited it.
    for file, written in sealed_files(out).items():
        if content_of(file) in written:
            file.unlink(missing_ok=True)
    for name in ("study.json", *COMPANIONS):
        (out / name).unlink(missing_ok=True)
        if path.name == "scores.csv" and path.with_name(name).exists() and out != path.parent:
            shutil.copyfile(path.with_name(name), out / name)


def analyse_scores(path: Path, out: Path, given: dict[str, Any]) -> dict[str, Any]:
    """Write the figures, tables and report of a scores.csv to `out`. Return the results as JSON.

    given: the settings low, high, focus, margin and paired. None means the study's own.
    """
    scores = read_measurements(path)
    if scores.empty:
        raise InputError(f"{path}: there is no row under the header. Add the scores.")
    if given["margin"] is not None and not 0 < given["margin"] < 100:
        raise InputError(f"--margin {given['margin']:g}: give a number of points, such as 0.5.")
    # A study.json describes only the scores.csv beside it.
    settings = settings_of(study_of(path) if path.name == "scores.csv" else {}, **given)
    if settings["low"] >= settings["high"]:
        raise InputError(
            f"--low must be under --high, but they are {settings['low']:g} and "
            f"{settings['high']:g}. Give both, as in --low 0.15 --high 0.6."
        )
    names = list(scores["strategy"].unique())
    if given["focus"] is not None and given["focus"] not in names:
        raise InputError(
            f"--focus {given['focus']}: not in {path}. {suggest(given['focus'], names)}"
        )
    _copy_inputs(path, out)
    copied = out / "scores.csv"
    given = given | settings
    configs = set(zip(scores["strategy"], scores["rate"], scores["task"], strict=True))
    has_facts = (out / "facts.json").exists()
    is_tuned = bool(study_of(copied).get("rounds", {}).get("tuning"))
    notebooks = notebooks_of({}, given, _notebooks_dir(), configs, has_facts, is_tuned)
    report = build_report(notebooks, out)
    scores = StudyOutcomes(copied).scores_with_images()
    tables = {
        "gains": analysis.rate_gain(scores, given["low"], given["high"], given["paired"]),
        "competitiveness": analysis.competitiveness(scores, given["focus"]),
    }
    rows = {name: json.loads(table.to_json(orient="records")) for name, table in tables.items()}
    analysis.use_labels(copied)
    answers = analysis.Answers(copied, **given)
    return rows | {
        "claims": answers.claims,
        "findings": answers.findings,
        "arms": answers.arms,
        "own": [*answers.claims, *answers.contrasts],
        "sentences": answers.sentences(answers.rows),
        "low": given["low"],
        "high": given["high"],
        "report": str(report),
    }
