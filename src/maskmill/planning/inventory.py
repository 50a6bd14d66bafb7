"""Which of a study's files on disk are out of date, though their dates do not show it."""

import math
from functools import cache
from pathlib import Path
from typing import cast

from maskmill.files import json_text
from maskmill.planning.manifests import manifests
from maskmill.planning.plan import Plan
from maskmill.runs.result import RESULT_FILE
from maskmill.scoring.outcomes import outcome_files


def receipts(plan: Plan) -> dict[Path, bool]:
    """Return each training job's output, and whether all of its runs are finished."""
    outputs = {*plan.jobs, *map(plan.paths.receipt, plan.runs)}
    return {receipt: all(map(plan.done, plan.runs_of(receipt))) for receipt in outputs}


def incomplete_markers(plan: Plan) -> list[Path]:
    """Return the files which say that a cache folder, or a share of it, is built when it is not."""
    shares = (path for marker in plan.incomplete for path in marker.parent.glob("jobs/*-of-*"))
    indexed = (marker.parent / "jobs/indexed" for marker in plan.incomplete)
    return [*plan.incomplete, *shares, *indexed]


def outdated_tables(plan: Plan) -> list[Path]:
    """Return the tables of scores of which a run is gone, was done again, or was rescored.

    Snakemake would see neither: it misses no receipt of a table that exists, and takes a new empty
    file for the old one.
    """

    @cache  # A run is in several tables.
    def finished_at(folder: Path) -> float:
        result = folder / RESULT_FILE
        return result.stat().st_mtime_ns if result.exists() else math.inf

    @cache
    def rescored_at(name: str) -> float:
        runs = plan.record.runs if name in plan.record.names else plan.paths.runs
        files = outcome_files(cast(Path, runs) / name).values()
        return max((path.stat().st_mtime_ns for path in files), default=0)

    outdated = []
    for name in (name for name in (None, *plan.slices) if plan.table(name).exists()):
        folders = (plan.paths.folder(cell.recipe) for cell in plan.trained_here(name))
        cells = plan.slices[name] if name else plan.cells
        changes = [*map(finished_at, folders), *(rescored_at(cell.recipe.name) for cell in cells)]
        if max(changes, default=0) > plan.table(name).stat().st_mtime_ns:
            outdated.append(plan.table(name))
    return outdated


def stale_outputs(plan: Plan) -> set[Path]:
    """Return the outputs that Snakemake must make again if its targets need them."""
    stale = {receipt for receipt, done in receipts(plan).items() if not done and receipt.exists()}
    stale |= {*incomplete_markers(plan), *outdated_tables(plan)}
    for manifest in manifests(plan):
        text = json_text("manifest", manifest.content)
        if not manifest.path.is_file() or manifest.path.read_bytes() != text.encode():
            stale |= {output for output in manifest.outputs if output.exists()}
    return stale
