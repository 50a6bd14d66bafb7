"""Are a study's source files still those that its stores and its runs were made from?"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from maskmill.data.readers.archives import outer_file
from maskmill.data.store import listing
from maskmill.data.store.ledger import LEDGER_FILE, Differences, Ledger
from maskmill.data.store.reading import STORE_FILE, Store
from maskmill.errors import InputError
from maskmill.files import read_json
from maskmill.planning.datasets import DataSet, file_sizes, reading_of
from maskmill.planning.plan import Plan
from maskmill.runs.result import read_result

QUICK_BYTES = 2 << 30  # of files with new dates that the quick check reads, for each data set


@dataclass
class SourceCheck:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    checked: dict[Path, str] = field(default_factory=dict)  # by file or folder: its problem, or ""
    to_keep: dict[Path, Ledger] = field(default_factory=dict)  # with today's dates

    def require(self) -> "SourceCheck":
        if self.problems:
            raise InputError("\n".join(self.problems))
        return self

    def keep(self) -> None:
        for path, ledger in self.to_keep.items():
            ledger.write(path)


def _of_older_store(data: DataSet, folder: Path, roots: dict[str, Path]) -> Ledger | None:
    """A store from before ledgers still knows the hashes of the images that its table names."""
    images, table = roots.get(listing.NAMED_IMAGES), data.paths.get("table")
    if not (data.store.source.own and images and table and images.is_dir()):
        return None
    if (table.suffix == ".parquet" and "images" not in data.paths) or (
        table.is_dir() and images == table
    ):
        return None
    store = Store(folder)
    rows = listing.named_images(images, store.image_parts(), since=0)
    return Ledger(store.facts["fingerprint"], {}, [(listing.NAMED_IMAGES, batch) for batch in rows])


def _ledger(plan: Plan, data: DataSet, fingerprint: str, roots: dict[str, Path]) -> Ledger | None:
    folder = plan.paths.folder(data.store)
    for path in (plan.paths.ledger(data.store.name, fingerprint), folder / LEDGER_FILE):
        with suppress(InputError):  # It is absent or cut off.
            if (ledger := Ledger.read(path)).fingerprint == fingerprint:
                return ledger
    return _of_older_store(data, folder, roots) if fingerprint == _built(plan, data) else None


def _built(plan: Plan, data: DataSet) -> str | None:
    """Return the fingerprint of the store in the cache."""
    path = plan.paths.folder(data.store) / STORE_FILE
    return read_json(path, "store")["fingerprint"] if plan.done(data.store) else None


def _resized(plan: Plan, data: DataSet) -> Iterator[Path]:
    """Of a published source, a store from before ledgers knows only its files' sizes."""
    if plan.done(data.store) and not data.store.source.own:
        built_from = read_json(plan.paths.folder(data.store) / STORE_FILE, "store")["files"]
        for role, (name, size) in file_sizes(data.paths).items():
            if built_from.get(role, [None])[0] == name and built_from[role][1] != size:
                yield data.paths[role]


def _named(paths: list[Path], one: str, several: str) -> str:
    paths = list(dict.fromkeys(paths))
    return (
        f"{paths[0]} {one}"
        if len(paths) == 1
        else f"{paths[0]} and {len(paths) - 1:,} more {several}"
    )


def _problem(found: Differences, data: DataSet) -> str:
    told = [
        _named(paths, *words)
        for paths, words in (
            (found.changed, ("has changed", "have changed")),
            (found.missing, ("is missing", "are missing")),
            (found.appeared, ("has appeared", "have appeared")),
        )
        if paths
    ]
    if not told:
        return ""
    return (
        f"{', and '.join(told)} since the data set {data.name} was prepared. Put things back as "
        f"they were, or use them as they are: set `revision: {data.store.dataset.revision + 1}` "
        "on that data set in the study, which makes new runs and keeps the old ones."
    )


def _check(plan: Plan, data: DataSet, seen: set[str], full: bool, check: SourceCheck) -> None:
    """`seen` has the fingerprints of the data that the finished runs and the store hold."""
    source = data.store.source
    roots = listing.roots_of(source, reading_of(data.store, data.paths))
    found = Differences(changed=list(_resized(plan, data)))
    for fingerprint in sorted(seen):
        if not (ledger := _ledger(plan, data, fingerprint, roots)):
            continue
        # A published archive may since have been unpacked, which is the same data by another name.
        same = {r: p for r, p in roots.items() if source.own or ledger.roots.get(r) == p.name}
        before, kept = found.redated, plan.paths.ledger(data.store.name, fingerprint)
        ledger.compare(same, found, math.inf if full else QUICK_BYTES, hash_all=full)
        if found.redated > before or not kept.exists():
            check.to_keep[kept] = ledger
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
    check.problems += [problem] if problem else []
    if found.gone:
        check.warnings.append(
            f"{_named(found.gone, 'is', 'are')} gone, so the results are of the data set "
            f"{data.name} as it was last seen."
        )
    if found.unread:
        check.warnings.append(
            f"{found.unread:,} files of the data set {data.name} have new dates, as after a copy, "
            "and were compared by size alone. `maskmill data verify` compares their content, once."
        )


def check_sources(plan: Plan, full: bool = False) -> SourceCheck:
    """Without `full`, a file is read only if its dates have changed. Nothing is written."""
    seen = defaultdict[str, set[str]](set)
    for run in plan.runs:
        if plan.paths.finished(run) and run.name not in plan.record.names:
            for store, facts in read_result(plan.paths.folder(run))["inputs"]["data"].items():
                seen[store].add(facts["fingerprint"])
    check = SourceCheck()
    for store, data in {data.store.name: data for data in plan.data.sets.values()}.items():
        if fingerprints := seen[store] | set(filter(None, [_built(plan, data)])):
            _check(plan, data, fingerprints, full, check)
    return check
