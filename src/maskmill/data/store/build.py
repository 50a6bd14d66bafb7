"""Preparing one data set: images checked, text tokenized and tagged."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from maskmill.data.fetch.crawl import CRAWL_FILE, require_coverage
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.fetch.integrity import is_published
from maskmill.data.readers.archives import outer_file
from maskmill.data.sources.base import Reading
from maskmill.data.sources.own import table_of
from maskmill.data.store.accounts import Tolerance
from maskmill.data.store.arrow import MappedTable
from maskmill.data.store.finishing import finish
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.ledger import LEDGER_FILE
from maskmill.data.store.listing import list_sources
from maskmill.data.store.parts import PartWriter, PrepareJob
from maskmill.data.store.reading import REJECTED_FILE, STORE_FILE, part_path
from maskmill.data.text.tags import load_tagger
from maskmill.errors import InputError, collected_warnings
from maskmill.files import locked, read_json, remove_partials, write_json
from maskmill.planning.cache_recipes import StoreRecipe
from maskmill.planning.caches import building, is_built
from maskmill.planning.datasets import SOURCE_PATHS_FILE, file_sizes, measure, reading_of
from maskmill.planning.paths import Paths
from maskmill.planning.progress import PROGRESS_FILE, Reporter
from maskmill.planning.specs import SPEC_FILE, read_spec

_INDEX_FILE = "index.sqlite"
_INDEX_VERSION = 2


def _signature(paths: dict[str, Path]) -> str:
    """Describe the source files by size and date, to tell when an index is out of date.

    The signature changes when a file is replaced or a folder gains one, but not when they move.
    """
    stats = {role: outer_file(path).stat() for role, path in paths.items()}
    state = {role: (stat.st_size, int(stat.st_mtime)) for role, stat in stats.items()}
    return json.dumps([_INDEX_VERSION, state])


def _require_unchanged_table(recipe: StoreRecipe, reading: Reading) -> None:
    """Refuse a user's table whose content is no longer what the recipe hashed.

    The table may have been edited while this job waited, or while it ran.
    """
    if recipe.content:
        path = reading.paths["table"]
        if measure(path, None, every_file=bool(recipe.reader))["digest"] != recipe.content:
            raise InputError(
                f"{path}: the table has changed since the workflow started, so it no longer "
                f"matches {recipe.name}. Nothing was made from it. Run the workflow again."
            )


def _open_index(job: PrepareJob, recipe: StoreRecipe) -> Index:
    """Return the store's index. If it is missing or out of date, write it first, under a lock."""
    path = job.folder / "jobs" / _INDEX_FILE
    signature = _signature(job.reading.paths)
    path.parent.mkdir(exist_ok=True)
    with locked(path.with_suffix(".lock")):
        if not path.exists() or Index(path).signature != signature:
            remove_partials(path.parent)
            _require_unchanged_table(recipe, job.reading)
            unchecked = path.with_suffix(".new")
            write_index(unchecked, job.source, job.reading, signature)
            _require_unchanged_table(recipe, job.reading)
            unchecked.replace(path)
        return Index(path)


def _check_coverage(job: PrepareJob, index: Index, min_coverage: float) -> dict[str, Any] | None:
    """Refuse a crawl that got less than `min_coverage` of the images on its list of URLs.

    Return the counts of gathered and listed images, or None if the source is not such a list.
    """
    if not job.source.links:
        return None
    shards = job.reading.paths["shards"]
    listed = job.source.links.listed
    if (shards / CRAWL_FILE).exists():
        listed = read_json(shards / CRAWL_FILE, "crawl")["listed"]
    require_coverage(shards, index.image_count, listed, min_coverage)
    return {"images": index.image_count, "listed": listed}


def build_store(
    folder: Path, paths: Paths, share: tuple[int, int] | None = None, index_only: bool = False
) -> None:
    """Build the store that `folder`'s spec describes, or one job's share of it.

    share: (k, n) makes this job k of n, counted from 1, which writes every nth part and no more.
        Without it, write all the parts that are missing, and finish the store.
    index_only: write only the index, from which the parts are made.
    """
    recipe = read_spec(folder, StoreRecipe)
    is_whole_job = not (share or index_only)
    with building(recipe, folder) if is_whole_job else nullcontext():
        if not is_built(recipe, folder):
            _build(folder, recipe, paths, share, index_only)


def _build(
    folder: Path, recipe: StoreRecipe, paths: Paths, share: tuple[int, int] | None, index_only: bool
) -> None:
    manifest = read_json(folder / SOURCE_PATHS_FILE, "manifest")
    files = {role: Path(path) for role, path in manifest["paths"].items()}
    absent = [str(path) for path in files.values() if not outer_file(path).exists()]
    if absent:
        raise InputError(
            f"{', '.join(absent)}: no such file or folder. Run the workflow, which says what to do."
        )
    job = PrepareJob(
        folder,
        recipe.source,
        reading_of(recipe, files, reader_file=manifest.get("reader")),
        load_tokenizer(recipe.text.tokenizer, paths.models),
        partial(load_tagger, recipe.text.tagger) if recipe.tagged else None,
        recipe.text.max_tokens,
    )
    index = _open_index(job, recipe)
    coverage = _check_coverage(job, index, manifest["min_coverage"])
    if index_only:
        return
    writer = PartWriter(job, index)
    report = Reporter(folder, "preparing (parts)")
    job_number, job_count = share or (1, 1)
    for what, number in writer.parts[job_number - 1 :: job_count]:
        if writer.write(what, number):
            report(len(list(folder.glob("parts/*.arrow"))), len(writer.parts))
    if not share:
        _finish(job, index, recipe, coverage, Tolerance(**manifest.get("tolerance", {})))


def _write_ledger(job: PrepareJob, recipe: StoreRecipe, index: Index, fingerprint: str) -> None:
    """Record the files that the store was built from, so that later changes are noticed."""
    image_part_count = sum(what == "images" for what, _ in PartWriter(job, index).parts)
    paths = [part_path(job.folder, "images", number) for number in range(image_part_count)]
    started_ns = min(path.stat().st_mtime_ns for path in (job.folder / SPEC_FILE, *paths))
    with collected_warnings() as warnings:
        holds_images = job.source.own and bool(table_of(recipe.label, job.reading).own_images)
        warnings.clear()  # They were already shown when the index was written.
    parts = (MappedTable(path, "store") for path in paths)
    ledger = list_sources(job.source, job.reading, holds_images, parts, started_ns)
    ledger.fingerprint = fingerprint
    ledger.write(job.folder / LEDGER_FILE)


def _finish(
    job: PrepareJob, index: Index, recipe: StoreRecipe, coverage: Any, tolerance: Tolerance
) -> None:
    """Write the splits, the ledger and `store.json`, then delete the working files."""
    paths = job.reading.paths
    # Files that have a published file's name but not its content.
    unofficial = [
        paths[role].name
        for role, file in recipe.source.files.items()
        if file.checksum
        and paths[role].name == file.names[0]
        and not is_published(file, paths[role])
    ]
    origin = {"files": file_sizes(paths), "unofficial_files": unofficial, "coverage": coverage}
    facts = origin | finish(job, index, tolerance)
    _write_ledger(job, recipe, index, facts["fingerprint"])
    _require_unchanged_table(recipe, job.reading)
    write_json(job.folder / STORE_FILE, "store", facts)
    for working_file in (job.folder / "jobs" / _INDEX_FILE, job.folder / PROGRESS_FILE):
        working_file.unlink(missing_ok=True)
    print(f"{recipe.label}: {facts['images']} images; texts by split: {facts['texts']}")
    for reason, count in facts["skipped"].items():
        print(f"Left out: {count} {reason}. See {job.folder / REJECTED_FILE}.")
