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
from maskmill.data.store.parts import PartWriter, Preparing
from maskmill.data.store.reading import REJECTED_FILE, STORE_FILE, part_path
from maskmill.data.text.tags import load_tagger
from maskmill.errors import InputError, collected_warnings
from maskmill.files import locked, read_json, remove_partials, write_json
from maskmill.planning.caches import building, is_built
from maskmill.planning.datasets import SOURCE_PATHS_FILE, file_sizes, measure, reading_of
from maskmill.planning.paths import Paths
from maskmill.planning.progress import PROGRESS_FILE, Reporter
from maskmill.planning.recipes import StoreRecipe
from maskmill.planning.specs import SPEC_FILE, read_spec

_INDEX_FILE = "index.sqlite"
_INDEX_VERSION = 2


def _signature(paths: dict[str, Path]) -> str:
    """It changes when a file is replaced or a folder gains one, and not when they move."""
    stats = {role: outer_file(path).stat() for role, path in paths.items()}
    state = {role: (stat.st_size, int(stat.st_mtime)) for role, stat in stats.items()}
    return json.dumps([_INDEX_VERSION, state])


def _require_named_table(recipe: StoreRecipe, reading: Reading) -> None:
    """The table may have been edited while this job waited, or while it ran."""
    if recipe.content:
        path = reading.paths["table"]
        if measure(path, None, every_file=bool(recipe.reader))["digest"] != recipe.content:
            raise InputError(
                f"{path}: it has changed since the workflow started, so it is not the table that "
                f"{recipe.name} is named for. Nothing was made from it. Run the workflow again."
            )


def _index(job: Preparing, recipe: StoreRecipe) -> Index:
    path, signature = job.folder / "jobs" / _INDEX_FILE, _signature(job.reading.paths)
    path.parent.mkdir(exist_ok=True)
    with locked(path.with_suffix(".lock")):
        if not path.exists() or Index(path).signature != signature:
            remove_partials(path.parent)
            _require_named_table(recipe, job.reading)
            write_index(unchecked := path.with_suffix(".new"), job.source, job.reading, signature)
            _require_named_table(recipe, job.reading)
            unchecked.replace(path)
        return Index(path)


def _coverage(job: Preparing, index: Index, least: float) -> dict[str, Any] | None:
    if not job.source.links:
        return None
    shards, listed = job.reading.paths["shards"], job.source.links.listed
    if (shards / CRAWL_FILE).exists():
        listed = read_json(shards / CRAWL_FILE, "crawl")["listed"]
    require_coverage(shards, index.image_count, listed, least)
    return {"images": index.image_count, "listed": listed}


def build_store(
    folder: Path, paths: Paths, share: tuple[int, int] | None = None, index_only: bool = False
) -> None:
    """With a `share`, (k, n), write every nth part. Without, whatever is left and the rest."""
    recipe = read_spec(folder, StoreRecipe)
    is_whole_job = not (share or index_only)
    with building(recipe, folder) if is_whole_job else nullcontext():
        if not is_built(recipe, folder):
            _build(folder, recipe, paths, share, index_only)


def _build(
    folder: Path, recipe: StoreRecipe, paths: Paths, share: tuple[int, int] | None, index_only: bool
) -> None:
    located = read_json(folder / SOURCE_PATHS_FILE, "manifest")
    files = {role: Path(path) for role, path in located["paths"].items()}
    if absent := [str(path) for path in files.values() if not outer_file(path).exists()]:
        raise InputError(
            f"{', '.join(absent)}: not there. Run the workflow, which says what to do."
        )
    job = Preparing(
        folder,
        recipe.source,
        reading_of(recipe, files, reader_file=located.get("reader")),
        load_tokenizer(recipe.text.tokenizer, paths.models),
        partial(load_tagger, recipe.text.tagger) if recipe.tagged else None,
        recipe.text.max_tokens,
    )
    index = _index(job, recipe)
    coverage = _coverage(job, index, located["min_coverage"])
    if index_only:
        return
    writer, report = PartWriter(job, index), Reporter(folder, "preparing (parts)")
    first, step = share or (1, 1)
    for what, number in writer.parts[first - 1 :: step]:
        if writer.write(what, number):
            report(len(list(folder.glob("parts/*.arrow"))), len(writer.parts))
    if not share:
        _finish(job, index, recipe, coverage, Tolerance(**located.get("tolerance", {})))


def _write_ledger(job: Preparing, recipe: StoreRecipe, index: Index, fingerprint: str) -> None:
    count = sum(what == "images" for what, _ in PartWriter(job, index).parts)
    paths = [part_path(job.folder, "images", number) for number in range(count)]
    begun = min(path.stat().st_mtime_ns for path in (job.folder / SPEC_FILE, *paths))
    with collected_warnings() as warnings:
        holds_images = job.source.own and bool(table_of(recipe.label, job.reading).own_images)
        warnings.clear()  # The index has told them.
    parts = (MappedTable(path, "store") for path in paths)
    ledger = list_sources(job.source, job.reading, holds_images, parts, begun)
    ledger.fingerprint = fingerprint
    ledger.write(job.folder / LEDGER_FILE)


def _finish(
    job: Preparing, index: Index, recipe: StoreRecipe, coverage: Any, tolerance: Tolerance
) -> None:
    paths = job.reading.paths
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
    _require_named_table(recipe, job.reading)
    write_json(job.folder / STORE_FILE, "store", facts)
    for spent in (job.folder / "jobs" / _INDEX_FILE, job.folder / PROGRESS_FILE):
        spent.unlink(missing_ok=True)
    print(f"{recipe.label}: {facts['images']} images; texts by split: {facts['texts']}")
    for reason, count in facts["skipped"].items():
        print(f"Left out: {count} {reason}. See {job.folder / REJECTED_FILE}.")
