"""Finding which of a study's files are out of date, by their content and not their dates."""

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

_SLICE_KINDS = ("configs", "tasks", "seeds")


def receipts(plan: Plan) -> dict[Path, bool]:
    """Return each training job's output, and whether all of its runs are finished."""
    outputs = {*plan.jobs, *map(plan.paths.receipt, plan.runs)}
    return {receipt: all(map(plan.done, plan.runs_of(receipt))) for receipt in outputs}


def stale_markers(plan: Plan) -> set[Path]:
    """Return the files which claim that an incomplete run, cache folder or model is complete."""
    stale = {receipt for receipt, done in receipts(plan).items() if not done and receipt.exists()}
    for marker in plan.incomplete:
        stale |= {marker, marker.parent / "jobs/indexed", *marker.parent.glob("jobs/*-of-*")}
    models = {path for recipe in plan.unprepared() for path in plan.model_files(recipe)}
    return stale | set(filter(is_cut, models))


def _sealed_outputs(out: Path) -> Iterator[Path]:
    """Yield each output in the study's folder `out` that has a seal."""
    for folder in (out, *(out / name for name in ("notebooks", *_SLICE_KINDS))):
        for path in folder.glob(f".*{seals.SUFFIX}"):
            yield folder / path.name[1:].removesuffix(seals.SUFFIX)


def _files_written(output: Path, out: Path) -> dict[Path, str | None]:
    """Return the checksums of the files in `out` that the step for `output` wrote."""
    seal = seals.read_seal(output)
    if not seal:
        return {}
    checksums = {}
    for name, checksum in seal.wrote.items():
        relative = os.path.relpath(output.parent / name, out)
        if not relative.startswith(".."):
            checksums[out / relative] = checksum
    return checksums


def sealed_files(out: Path) -> dict[Path, set[str | None]]:
    """Return each file that a seal lists, with its checksums. Two notebooks may write one file."""
    files: dict[Path, set[str | None]] = {}
    for output in _sealed_outputs(out):
        for path, known in _files_written(output, out).items():
            files.setdefault(path, set()).add(known)
    return files


@dataclass(frozen=True)
class Outdated:
    """The parts of a study's analysis that no longer match the study."""

    outputs: set[Path]  # outputs of rules, each of which must be made again before it is used
    remade: set[Path]  # files to delete, which are still as the workflow wrote them
    foreign: set[Path]  # files to set aside, since a person may have written or edited them

    @property
    def files(self) -> set[Path]:
        return self.remade | self.foreign


class _FreshnessCheck:
    """Compares the analysis's files with their seals, hashing each file only once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.out = plan.out
        self.sealed = sealed_files(plan.out)
        self.manifests = list(manifests(plan))
        self._checksum = cache(seals.content_of)
        self._run_digest = cache(seals.run_digest)
        self._changed_manifests = {
            manifest.path
            for manifest in self.manifests
            if not manifest.path.is_file()
            or manifest.path.read_bytes() != json_text("manifest", manifest.content).encode()
        }

    def is_intact(self, path: Path) -> bool:
        """Return whether the file is as some step of the workflow wrote it."""
        return self._checksum(path) in self.sealed.get(path, ())

    def _seal_holds(self, output: Path, inputs: str, source: Path = Path()) -> bool:
        """Return whether `output` was made from these `inputs`, and has not been edited since."""
        seal = seals.read_seal(output)
        if not seal or seal.inputs != inputs or not seal.uses_todays(source.parent):
            return False
        return all(map(self.is_intact, _files_written(output, self.out)))

    def _check_tables(self) -> Iterator[tuple[Path, bool]]:
        """Yield each table of scores, and whether it is up to date."""
        for manifest in self.manifests:
            if not manifest.table:
                continue
            if not manifest.table.exists() or manifest.path in self._changed_manifests:
                yield manifest.table, False
                continue
            folders = seals.run_folders(
                manifest.content["runs"], self.plan.paths.runs, self.plan.record.runs
            )
            inputs = seals.table_inputs(manifest.content, folders.values(), self._run_digest)
            yield manifest.table, self._seal_holds(manifest.table, inputs)

    def _check_notebook(self, notebook: Notebook, has_inputs: bool) -> tuple[Path, bool]:
        """Return the notebook's executed copy, and whether that is up to date."""
        executed = self.out / "notebooks" / f"{notebook.name}.ipynb"
        if not has_inputs or not executed.exists():
            return executed, False
        inputs = seals.notebook_inputs(notebook, self.out)
        return executed, self._seal_holds(executed, inputs, notebook.source)

    def freshness(self, notebooks_dir: Path) -> dict[Path, bool]:
        """Return every output of the analysis, and whether it is up to date."""
        fresh = dict(self._check_tables())
        has_scores = fresh[self.plan.table()]
        notebooks = dict(
            self._check_notebook(notebook, has_scores)
            for notebook in self.plan.notebooks(notebooks_dir)
        )
        report = self.out / "report.html"
        fresh[report] = (
            has_scores
            and all(notebooks.values())
            and self._seal_holds(report, seals.report_inputs(self.out, list(notebooks)))
        )
        has_data = self.out / "data.json" not in self._changed_manifests
        data_output, is_fresh = self._check_notebook(data_notebook(notebooks_dir), has_data)
        return {data_output: is_fresh} | fresh | notebooks

    def unsealed(self, has_scores: bool) -> Iterator[Path]:
        """Yield the workflow's files that may have no seal, as an earlier release wrote none."""
        for kind in _SLICE_KINDS:
            yield from self.out.glob(f"{kind}/*.csv")
            yield from self.out.glob(f"{kind}/.*.json")
        for manifest in self.out.glob("notebooks/.*.json"):
            yield manifest
            yield manifest.with_name(f"{manifest.stem[1:]}.ipynb")
        if not has_scores:
            yield from (self.out / name for name in seals.COMPANIONS)
            yield from self.out.glob("figures/*")
            yield from self.out.glob("tables/*")


def outdated(plan: Plan, notebooks_dir: Path) -> Outdated:
    """Find the outputs of the analysis that must be made again, and the files that must go."""
    check = _FreshnessCheck(plan)
    fresh = check.freshness(notebooks_dir)
    kept = {manifest.path for manifest in check.manifests}
    for output, is_fresh in fresh.items():
        if is_fresh:
            kept |= {seals.seal_path(output), *_files_written(output, plan.out)}
    candidates = {*fresh, *check.sealed, *map(seals.seal_path, _sealed_outputs(plan.out))}
    candidates.update(check.unsealed(has_scores=fresh[plan.table()]))
    files = {path for path in candidates - kept if path.is_file()}
    remade = {path for path in files if path.name.startswith(".") or check.is_intact(path)}
    outputs = {output for output, is_fresh in fresh.items() if not is_fresh}
    return Outdated(outputs, remade, files - remade)
