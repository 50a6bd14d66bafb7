"""Which of a study's files on disk are out of date, whatever their dates say."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from maskmill.data.fetch.integrity import is_cut
from maskmill.files import json_text
from maskmill.planning import seals
from maskmill.planning.manifests import manifests
from maskmill.planning.plan import Plan
from maskmill.study.notebooks import Notebook, data_notebook

_SLICES = ("configs", "tasks", "seeds")


def receipts(plan: Plan) -> dict[Path, bool]:
    """Return each training job's output, and whether all of its runs are finished."""
    outputs = {*plan.jobs, *map(plan.paths.receipt, plan.runs)}
    return {receipt: all(map(plan.done, plan.runs_of(receipt))) for receipt in outputs}


def stale_markers(plan: Plan) -> set[Path]:
    """Return the files which say that a run, a cache folder or a model is whole when it is not."""
    stale = {receipt for receipt, done in receipts(plan).items() if not done and receipt.exists()}
    for marker in plan.incomplete:
        stale |= {marker, marker.parent / "jobs/indexed", *marker.parent.glob("jobs/*-of-*")}
    models = {path for recipe in plan.unprepared() for path in plan.model_files(recipe)}
    return stale | set(filter(is_cut, models))


def _sealed_outputs(out: Path) -> Iterator[Path]:
    for folder in (out, *(out / name for name in ("notebooks", *_SLICES))):
        for path in folder.glob(f".*{seals.SUFFIX}"):
            yield folder / path.name[1:].removesuffix(seals.SUFFIX)


def _written(output: Path, out: Path) -> dict[Path, str | None]:
    """Return the checksums of the files in `out` that the step for `output` wrote."""
    wrote = seal.wrote if (seal := seals.read_seal(output)) else {}
    within = {os.path.relpath(output.parent / name, out): known for name, known in wrote.items()}
    return {out / name: known for name, known in within.items() if not name.startswith("..")}


def sealed_files(out: Path) -> dict[Path, set[str | None]]:
    """Return each file that a seal lists, with its checksums. Two notebooks may write one file."""
    files: dict[Path, set[str | None]] = {}
    for output in _sealed_outputs(out):
        for path, known in _written(output, out).items():
            files.setdefault(path, set()).add(known)
    return files


@dataclass(frozen=True)
class Outdated:
    outputs: set[Path]  # of the analysis's rules; each must be made again before it is used
    remade: set[Path]  # files to delete, which are as the workflow wrote them
    foreign: set[Path]  # files to set aside, since a person may have had a hand in them

    @property
    def files(self) -> set[Path]:
        return self.remade | self.foreign


class _Survey:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.out = plan, plan.out
        self.sealed, self.content = sealed_files(plan.out), cache(seals.content_of)
        self.manifests, self._of_run = list(manifests(plan)), cache(seals.run_digest)
        self.rewritten = {
            each.path
            for each in self.manifests
            if not each.path.is_file()
            or each.path.read_bytes() != json_text("manifest", each.content).encode()
        }

    def is_intact(self, path: Path) -> bool:
        return self.content(path) in self.sealed.get(path, ())

    def holds(self, output: Path, inputs: str, source: Path = Path()) -> bool:
        seal = seals.read_seal(output)
        if not seal or seal.inputs != inputs or not seal.uses_todays(source.parent):
            return False
        return all(map(self.is_intact, _written(output, self.out)))

    def tables(self) -> Iterator[tuple[Path, bool]]:
        runs, record = self.plan.paths.runs, self.plan.record.runs
        for each in self.manifests:
            if each.table and (not each.table.exists() or each.path in self.rewritten):
                yield each.table, False
            elif each.table:
                folders = seals.run_folders(each.content["runs"], runs, record).values()
                inputs = seals.table_inputs(each.content, folders, self._of_run)
                yield each.table, self.holds(each.table, inputs)

    def notebook(self, notebook: Notebook, has_inputs: bool) -> tuple[Path, bool]:
        executed = self.out / "notebooks" / f"{notebook.name}.ipynb"
        if not has_inputs or not executed.exists():
            return executed, False
        inputs = seals.notebook_inputs(notebook, self.out)
        return executed, self.holds(executed, inputs, notebook.source)

    def freshness(self, notebooks_dir: Path) -> dict[Path, bool]:
        """Return every output of the analysis, and whether it is of today's study."""
        fresh, report = dict(self.tables()), self.out / "report.html"
        has_scores = fresh[self.plan.table()]
        shown = dict(self.notebook(n, has_scores) for n in self.plan.notebooks(notebooks_dir))
        is_current = has_scores and all(shown.values())
        fresh[report] = is_current and self.holds(report, seals.report_inputs(self.out, [*shown]))
        has_data = self.out / "data.json" not in self.rewritten
        return dict([self.notebook(data_notebook(notebooks_dir), has_data)]) | fresh | shown

    def unsealed(self, has_scores: bool) -> Iterator[Path]:
        """Yield what else is ours or was drawn from the scores, as an earlier release left it."""
        for kind in _SLICES:
            yield from (*self.out.glob(f"{kind}/*.csv"), *self.out.glob(f"{kind}/.*.json"))
        for manifest in self.out.glob("notebooks/.*.json"):
            yield from (manifest, manifest.with_name(f"{manifest.stem[1:]}.ipynb"))
        if not has_scores:
            yield from (self.out / name for name in seals.COMPANIONS)
            yield from (*self.out.glob("figures/*"), *self.out.glob("tables/*"))


def outdated(plan: Plan, notebooks_dir: Path) -> Outdated:
    survey = _Survey(plan)
    fresh = survey.freshness(notebooks_dir)
    kept = {manifest.path for manifest in survey.manifests}
    for output in (output for output, is_fresh in fresh.items() if is_fresh):
        kept |= {seals.seal_path(output), *_written(output, plan.out)}
    ours = {*fresh, *survey.sealed, *map(seals.seal_path, _sealed_outputs(plan.out))}
    files = {p for p in {*ours, *survey.unsealed(fresh[plan.table()])} - kept if p.is_file()}
    remade = {path for path in files if path.name.startswith(".") or survey.is_intact(path)}
    outputs = {output for output, is_fresh in fresh.items() if not is_fresh}
    return Outdated(outputs, remade, files - remade)
