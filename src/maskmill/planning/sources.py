"""Checking that a study's source files are still those that its stores and runs were made from.

A store's ledger lists the sizes, dates and hashes of the files that it was built from.
`verify_study` also checks the files against what was downloaded or published, as after a copy.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, silenced_warnings
from maskmill.core.files import read_json
from maskmill.core.result import read_result
from maskmill.data.fetch.crawl import CRAWL_FILE
from maskmill.data.fetch.integrity import differs, is_published, record_path, verify
from maskmill.data.readers.archives import outer_file
from maskmill.data.sources.base import CHOOSING, File
from maskmill.data.store.ledger import (
    LEDGER_FILE,
    NAMED_IMAGES,
    Differences,
    Ledger,
    named_images,
    roots_of,
)
from maskmill.data.store.reading import STORE_FILE, Store
from maskmill.planning.plan import Plan
from maskmill.planning.pricing.sizes import size_of
from maskmill.study.recipes.datasets import DataSet, file_sizes, missing_files

# For each data set, the quick check reads at most this much of the files whose dates have changed.
QUICK_BYTES = 2 << 30
MISSING_FILES = "missing_files"  # the word in `accept` that lets a study train without its files
Finding = tuple[Path, str, str]  # the file; ok, unchecked, missing or damaged; and a remark


@dataclass
class SourceCheck:
    """What `check_sources` found."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checked: dict[Path, str] = field(default_factory=dict)  # by file or folder: its problem, or ""
    to_keep: dict[Path, Ledger] = field(default_factory=dict)  # ledgers with updated dates, by path

    def require(self) -> "SourceCheck":
        """Raise an InputError if there are problems, and otherwise return this check."""
        if self.problems:
            raise InputError("\n".join(self.problems))
        return self

    def keep(self) -> None:
        """Save the updated ledgers, so that the next check need not read those files again."""
        for path, ledger in self.to_keep.items():
            ledger.write(path)


def _ledger_of_older_store(data: DataSet, folder: Path, roots: dict[str, Path]) -> Ledger | None:
    """Make a ledger for a store that has none, from the hashes of the images in it."""
    images = roots.get(NAMED_IMAGES)
    table = data.paths.get("table")
    if not (data.store.source.own and images and table and images.is_dir()):
        return None
    may_embed_images = table.suffix == ".parquet" and "images" not in data.paths
    is_one_folder = table.is_dir() and images == table
    if may_embed_images or is_one_folder:
        return None
    store = Store(folder)
    rows = named_images(images, store.image_parts(), since=0)
    return Ledger(store.facts["fingerprint"], {}, [(NAMED_IMAGES, batch) for batch in rows])


def _find_ledger(
    plan: Plan, data: DataSet, fingerprint: str, roots: dict[str, Path]
) -> Ledger | None:
    folder = plan.paths.folder(data.store)
    for path in (plan.paths.ledger(data.store.name, fingerprint), folder / LEDGER_FILE):
        with suppress(InputError):  # It is absent or cut off.
            ledger = Ledger.read(path)
            if ledger.fingerprint == fingerprint:
                return ledger
    return (
        _ledger_of_older_store(data, folder, roots)
        if fingerprint == _built_fingerprint(plan, data)
        else None
    )


def _built_fingerprint(plan: Plan, data: DataSet) -> str | None:
    """Return the fingerprint of the store in the cache."""
    path = plan.paths.folder(data.store) / STORE_FILE
    return read_json(path, "store")["fingerprint"] if plan.done(data.store) else None


def _resized_files(plan: Plan, data: DataSet) -> Iterator[Path]:
    """Yield a published source's files whose size has changed since the store was built.

    Sizes are all that an older store, without a ledger, knows of such files.
    """
    if plan.done(data.store) and not data.store.source.own:
        built_from = read_json(plan.paths.folder(data.store) / STORE_FILE, "store")["files"]
        for role, (name, size) in file_sizes(data.paths).items():
            if built_from.get(role, [None])[0] == name and built_from[role][1] != size:
                yield data.paths[role]


def _describe_paths(paths: list[Path], singular: str, plural: str) -> str:
    paths = list(dict.fromkeys(paths))
    if len(paths) == 1:
        return f"{paths[0]} {singular}"
    return f"{paths[0]} and {len(paths) - 1:,} more {plural}"


def _problem(found: Differences, data: DataSet) -> str:
    """Return the error message for these differences, or "" if there are none."""
    clauses = []
    if found.changed:
        clauses.append(_describe_paths(found.changed, "has changed", "have changed"))
    if found.missing:
        clauses.append(_describe_paths(found.missing, "is missing", "are missing"))
    if found.appeared:
        clauses.append(_describe_paths(found.appeared, "has appeared", "have appeared"))
    if not clauses:
        return ""
    return (
        f"{', and '.join(clauses)} since the data set {data.name} was prepared. Put things back as "
        f"they were, or use them as they are: set `revision: {data.store.dataset.revision + 1}` "
        "on that data set in the study, which makes new runs and keeps the old ones."
    )


def _check_data_set(
    plan: Plan, data: DataSet, seen: set[str], full: bool, check: SourceCheck
) -> None:
    """Compare one data set's files with its ledgers, and add the findings to `check`.

    `seen` has the fingerprints of the data that the finished runs and the store hold.
    """
    source = data.store.source
    roots = roots_of(source, data.reading)
    found = Differences(changed=list(_resized_files(plan, data)))
    for fingerprint in sorted(seen):
        ledger = _find_ledger(plan, data, fingerprint, roots)
        if not ledger:
            continue
        # A published archive may since have been unpacked, which is the same data by another name.
        comparable = {
            role: path
            for role, path in roots.items()
            if source.own or ledger.roots.get(role) == path.name
        }
        redated_before = found.redated
        ledger.compare(comparable, found, math.inf if full else QUICK_BYTES, hash_all=full)
        saved_copy = plan.paths.ledger(data.store.name, fingerprint)
        if found.redated > redated_before or not saved_copy.exists():
            check.to_keep[saved_copy] = ledger
    if source.own:
        found.gone += [path for path in data.paths.values() if not outer_file(path).exists()]
    problem = _problem(found, data)
    if len(seen) > 1 and not problem:
        problem = (
            f"{plan.paths.folder(data.store)} and the finished runs do not all hold the same data "
            f"under the name {data.name}. Remove that folder if it is the odd one out. Or else set "
            f"`revision: {data.store.dataset.revision + 1}` on the data set, which makes new runs."
        )
    if source.own or problem:
        check.checked |= dict.fromkeys(data.paths.values(), problem)
    if problem:
        check.problems.append(problem)
    if found.gone:
        gone = _describe_paths(found.gone, "is", "are")
        is_needed = any(data.store in run.parts() for run in plan.runs if not plan.done(run))
        if source.own and is_needed and MISSING_FILES not in data.accept:
            check.problems.append(
                f"{gone} gone, so nothing shows that the data set {data.name} is still what was "
                "prepared. Restore the files or correct the path. To train on the prepared copy, "
                f"set `accept: [{MISSING_FILES}]` on that data set."
            )
        else:
            check.warnings.append(
                f"{gone} gone, so the results are of the data set {data.name} as it was last seen."
            )
    if found.unread:
        check.problems.append(
            f"{found.unread:,} files of the data set {data.name} have new dates, as after a copy, "
            "and are too large to compare now. Run `maskmill data verify` on this study, which "
            "compares their content once."
        )


def _empty_splits(plan: Plan) -> Iterator[str]:
    """Yield a problem for each split of a benchmark that a task reads, and that has no data."""
    cells = (cell for cell in plan.cells if cell.recipe.store.source.kind in CHOOSING)
    due = {
        (cell.task, cell.recipe.settings.splits + cell.recipe.settings.train_splits): cell.recipe
        for cell in cells
        if not plan.done(cell.recipe)
    }
    for (task, splits), run in due.items():
        data = plan.data.of(run.store)
        built = plan.paths.folder(run.store) if plan.done(run.store) else None
        with silenced_warnings():  # The job that prepares the data gives them.
            filled = [s for s, (_, n) in size_of(data, built).splits.items() if n]
        for split in splits:
            if filled and split not in filled:
                yield (
                    f"The task {task} reads the split {split}, and the data set {data.name} has "
                    f"only {' and '.join(filled)}. Change the task's `splits` or `finetune`, or "
                    "give the data that split, with a column or with `sizes`."
                )


def check_sources(plan: Plan, full: bool = False) -> SourceCheck:
    """Check every data set from which a store or a finished run was made. Nothing is written.

    Without `full`, a file is read only if its dates have changed.
    """
    seen = defaultdict[str, set[str]](set)
    for run in plan.runs:
        if plan.paths.finished(run) and run.name not in plan.record.names:
            for store, facts in read_result(plan.paths.folder(run))["inputs"]["data"].items():
                seen[store].add(facts["fingerprint"])
    check = SourceCheck(problems=list(dict.fromkeys(_empty_splits(plan))))
    by_store = {data.store.name: data for data in plan.data.sets.values()}
    for store, data in by_store.items():
        fingerprints = seen[store]
        if built := _built_fingerprint(plan, data):
            fingerprints.add(built)
        if fingerprints:
            _check_data_set(plan, data, fingerprints, full, check)
    return check


def _check_shards(folder: Path, quick: bool) -> Iterator[Finding]:
    crawl = read_json(folder / CRAWL_FILE, "crawl")
    shards = crawl["shards"].items()
    faults = {name: differs(folder / name, s["bytes"], s["sha256"], quick) for name, s in shards}
    yield from ((folder / name, "damaged", fault) for name, fault in faults.items() if fault)
    if not any(faults.values()):
        share = crawl["images"] / crawl["listed"]
        remark = f"{crawl['images']:,} of {crawl['listed']:,} listed images ({share:.1%})"
        origin = f", from {crawl['from']}@{crawl['revision']}" if "from" in crawl else ""
        yield folder, "ok", remark + origin


def _matches_published(path: Path, file: File, quick: bool) -> bool:
    return path.stat().st_size == file.size if quick else is_published(file, path)


def _check_file(path: Path, file: File | None, quick: bool) -> Iterator[Finding]:
    if (path / CRAWL_FILE).is_file():
        yield from _check_shards(path, quick)
    elif not path.exists() or (path.is_dir() and not any(path.iterdir())):
        yield path, "missing", ""
    elif record_path(path).exists():
        fault = verify(path, quick)
        yield path, "damaged" if fault else "ok", fault or ""
    elif not (file and file.checksum and path.name == file.names[0]):
        yield path, "unchecked", "it was not fetched by maskmill, and no checksum is published"
    elif _matches_published(path, file, quick):
        yield path, "ok", ""
    else:
        yield path, "unchecked", "it was not fetched by maskmill, and is not the published file"


def verify_study(plan: Plan, quick: bool) -> dict[str, Any]:
    """Check the files of every unprepared data set, and any others that are still there.

    With `quick`, sizes stand in for checksums. The result has "ok", a row for each of the
    "files", and "advice" on what to do.
    """
    wanted: dict[Path, File | None] = {}
    for data in plan.data.sets.values():
        for located in data.files.values():
            if located.present or not plan.done(data.store):
                wanted[located.path] = located.file
    wanted |= {path: None for recipe in plan.unprepared() for path in plan.model_files(recipe)}
    findings = [found for path, file in wanted.items() for found in _check_file(path, file, quick)]
    unprepared = (data for data in plan.data.sets.values() if not plan.done(data.store))
    advice = list(filter(None, map(missing_files, unprepared)))
    states = {state for _, state, _ in findings}
    if "damaged" in states:
        advice.append("Copy the damaged files again, or remove them and run `snakemake fetch`.")
    if "missing" in states and not advice:
        advice.append("Copy the missing files, or run `snakemake fetch`.")
    sources = check_sources(plan, full=not quick)
    findings = [found for found in findings if not sources.checked.get(found[0])]
    for path, problem in sources.checked.items():
        if outer_file(path).exists():
            findings.append((path, "damaged", "it has changed") if problem else (path, "ok", ""))
    advice += sources.problems
    if not quick and not sources.problems:
        sources.keep()
    files = [
        {"path": str(path), "state": state, "remark": remark} for path, state, remark in findings
    ]
    return {"ok": not advice, "files": files, "advice": advice}
