"""Checking a study's source files against what was recorded or published, as after a copy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.data.fetch.crawl import CRAWL_FILE
from maskmill.data.fetch.integrity import differs, is_published, record_path, verify
from maskmill.data.readers.archives import outer_file
from maskmill.data.sources.base import File
from maskmill.files import read_json
from maskmill.planning.datasets import missing_files
from maskmill.planning.plan import Plan
from maskmill.planning.sources import check_sources

Finding = tuple[Path, str, str]  # the file; ok, unchecked, missing or damaged; and a remark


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
