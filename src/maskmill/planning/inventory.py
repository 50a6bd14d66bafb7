"""Finding which of a study's files are out of date, by their content and not their dates."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from maskmill.core.files import json_text
from maskmill.data.fetch.integrity import is_cut
from maskmill.planning.manifests import Manifest, manifests
from maskmill.planning.plan import Plan
from maskmill.runs import seals
from maskmill.study.notebooks import Notebook, data_notebook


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


def sealed_outputs(out: Path) -> Iterator[Path]:
    """Yield each output in the study's folder `out` that has a seal."""
    for folder in (out, *(out / name for name in ("notebooks", *seals.SLICE_KINDS))):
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
    for output in sealed_outputs(out):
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


def _executed_copy(notebook: Notebook, out: Path) -> Path:
    return out / "notebooks" / f"{notebook.name}.ipynb"


def _is_written(manifest: Manifest) -> bool:
    """Return whether the manifest's file holds what it should today."""
    text = json_text("manifest", manifest.content)
    return manifest.path.is_file() and manifest.path.read_bytes() == text.encode()


class _FreshnessCheck:
    """Compares the analysis's files with their seals, hashing each file only once."""

    def __init__(self, plan: Plan, due: Collection[Path] = ()) -> None:
        self._due = due
        self.plan = plan
        self.out = plan.out
        self.sealed = sealed_files(plan.out)
        self.manifests = list(manifests(plan))
        self._checksum = cache(seals.content_of)
        self._run_digest = cache(seals.run_digest)

    def is_intact(self, path: Path) -> bool:
        """Return whether the file is as some step of the workflow wrote it."""
        return self._checksum(path) in self.sealed.get(path, ())

    def _seal_holds(self, output: Path, inputs: str) -> bool:
        """Return whether `output` was made from these `inputs`, and has not been edited since."""
        seal = seals.read_seal(output)
        if not seal or seal.inputs != inputs:
            return False
        return all(map(self.is_intact, _files_written(output, self.out)))

    def is_gathered(self, manifest: Manifest) -> bool:
        """Return whether the manifest's table of scores is up to date."""
        if not (manifest.table and manifest.table.exists() and _is_written(manifest)):
            return False
        folders = seals.run_folders(
            manifest.content["runs"], self.plan.paths.runs, self.plan.record.runs
        )
        inputs = seals.table_inputs(manifest.content, folders.values(), self._run_digest)
        return self._seal_holds(manifest.table, inputs)

    def _check_notebooks(self, notebooks: list[Notebook], has_scores: bool) -> dict[Path, bool]:
        """Return each notebook's executed copy, and whether that is up to date.

        Notebooks run side by side and share their folders, so if one is outdated, all are.
        """
        by_copy = {_executed_copy(notebook, self.out): notebook for notebook in notebooks}
        sealed = {path for path in sealed_outputs(self.out) if path.suffix == ".ipynb"}
        sealed.discard(self.out / f"notebooks/{seals.DATA_NOTEBOOK}.ipynb")
        all_hold = has_scores and all(
            path in by_copy
            and self._seal_holds(path, seals.notebook_inputs(by_copy[path], self.out))
            for path in sealed
        )
        return {path: all_hold and path in sealed and path not in self._due for path in by_copy}

    def freshness(self, notebooks_dir: Path) -> dict[Path, bool]:
        """Return every output of the analysis, and whether it is up to date."""
        fresh = {each.table: self.is_gathered(each) for each in self.manifests if each.table}
        has_scores = fresh[self.plan.table()]
        notebooks = self._check_notebooks(self.plan.notebooks(notebooks_dir), has_scores)
        report = self.out / "report.html"
        fresh[report] = (
            has_scores
            and all(notebooks.values())
            and self._seal_holds(report, seals.report_inputs(self.out, list(notebooks)))
        )
        has_data = all(_is_written(m) for m in self.manifests if m.path.name == "data.json")
        of_data = data_notebook(notebooks_dir)
        executed = _executed_copy(of_data, self.out)
        inputs = seals.notebook_inputs(of_data, self.out)
        return {executed: has_data and self._seal_holds(executed, inputs)} | fresh | notebooks


def is_gathered(plan: Plan, table: Path) -> bool:
    """Return whether `table` holds the scores that the study's runs give today."""
    check = _FreshnessCheck(plan)
    return any(check.is_gathered(each) for each in check.manifests if each.table == table)


def is_shipped(notebook: Notebook) -> bool:
    """Return whether the notebook is one of ours, unedited, and so reads only a study's results."""
    # In a checkout the shipped notebook is the very file that a user edits, so it is no yardstick.
    line = f"{seals.content_of(notebook.source)}  notebooks/{notebook.name}.ipynb"
    return line in Path(__file__).with_name("shipped_notebooks.txt").read_text().splitlines()


def always_due(plan: Plan, notebooks_dir: Path) -> set[Path]:
    """Return the executed copies of the user's notebooks. They may read anything, so they rerun."""
    notebooks = (*plan.notebooks(notebooks_dir), data_notebook(notebooks_dir))
    return {_executed_copy(each, plan.out) for each in notebooks if not is_shipped(each)}


def outdated(plan: Plan, notebooks_dir: Path, due: Collection[Path] = ()) -> Outdated:
    """Find the outputs of the analysis that must be made again, and the files that must go.

    due: executed notebooks that are about to be made again in any case.
    """
    check = _FreshnessCheck(plan, due)
    fresh = check.freshness(notebooks_dir)
    kept = {manifest.path for manifest in check.manifests}
    for output, is_fresh in fresh.items():
        if is_fresh:
            kept |= {seals.seal_path(output), *_files_written(output, plan.out)}
    candidates = {*fresh, *check.sealed, *map(seals.seal_path, sealed_outputs(plan.out))}
    # A file without a seal may show scores too: a failed notebook wrote it, or a person did.
    patterns = [f"{kind}/{name}" for kind in seals.SLICE_KINDS for name in ("*.csv", ".*.json")]
    patterns.append("notebooks/.*.json")
    if not fresh[plan.table()]:
        patterns += ["figures/*", "tables/*", *seals.COMPANIONS]
    candidates.update(path for pattern in patterns for path in plan.out.glob(pattern))
    files = {path for path in candidates - kept if path.is_file()}
    remade = {path for path in files if path.name.startswith(".") or check.is_intact(path)}
    outputs = {output for output, is_fresh in fresh.items() if not is_fresh}
    return Outdated(outputs, remade, files - remade)
