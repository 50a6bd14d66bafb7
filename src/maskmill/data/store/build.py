"""Preparing one data set: images checked, text tokenized and tagged."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from maskmill.data.fetch.crawl import CRAWL_FILE, require_coverage
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.fetch.integrity import is_published
from maskmill.data.readers.archives import outer_file
from maskmill.data.store.finishing import finish
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.parts import PartWriter, Preparing
from maskmill.data.store.reading import REJECTED_FILE, STORE_FILE
from maskmill.data.text.tags import load_tagger
from maskmill.errors import InputError
from maskmill.files import lease, read_json, remove_partials
from maskmill.planning.datasets import SOURCE_PATHS_FILE, file_sizes, reading_of
from maskmill.planning.paths import Paths
from maskmill.planning.progress import PROGRESS_FILE, Reporter
from maskmill.planning.recipes import StoreRecipe
from maskmill.planning.specs import read_spec

_INDEX_FILE = "index.sqlite"


def _signature(paths: dict[str, Path]) -> str:
    """It changes when a file is replaced or a folder gains one, and not when they move."""
    stats = {role: outer_file(path).stat() for role, path in paths.items()}
    return json.dumps({role: (stat.st_size, int(stat.st_mtime)) for role, stat in stats.items()})


def _index(job: Preparing) -> Index:
    path, signature = job.folder / "jobs" / _INDEX_FILE, _signature(job.reading.paths)
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists() or Index(path).signature != signature:
            remove_partials(path.parent)
            write_index(path, job.source, job.reading, signature)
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
    if (folder / STORE_FILE).exists():
        return
    located = read_json(folder / SOURCE_PATHS_FILE, "manifest")
    files = {role: Path(path) for role, path in located["paths"].items()}
    if absent := [str(path) for path in files.values() if not outer_file(path).exists()]:
        raise InputError(
            f"{', '.join(absent)}: not there. Run the workflow, which says what to do."
        )
    job = Preparing(
        folder,
        recipe.source,
        reading_of(recipe, files),
        load_tokenizer(recipe.text.tokenizer, paths.models),
        partial(load_tagger, recipe.text.tagger) if recipe.tagged else None,
        recipe.text.max_tokens,
    )
    index = _index(job)
    coverage = _coverage(job, index, located["min_coverage"])
    if index_only:
        return
    writer, report = PartWriter(job, index), Reporter(folder, "preparing (parts)")
    first, step = share or (1, 1)
    for what, number in writer.parts[first - 1 :: step]:
        if writer.write(what, number):
            report(len(list(folder.glob("parts/*.arrow"))), len(writer.parts))
    if not share:
        _finish(job, index, recipe, coverage)


def _finish(job: Preparing, index: Index, recipe: StoreRecipe, coverage: Any) -> None:
    paths = job.reading.paths
    unofficial = [
        paths[role].name
        for role, file in recipe.source.files.items()
        if file.checksum
        and paths[role].name == file.names[0]
        and not is_published(file, paths[role])
    ]
    origin = {"files": file_sizes(paths), "unofficial_files": unofficial, "coverage": coverage}
    with lease(job.folder):
        facts = finish(job, index, origin)
    for spent in (job.folder / "jobs" / _INDEX_FILE, job.folder / PROGRESS_FILE):
        spent.unlink(missing_ok=True)
    print(f"{recipe.label}: {facts['images']} images; texts by split: {facts['texts']}")
    for reason, count in facts["skipped"].items():
        print(f"Left out: {count} {reason}. See {job.folder / REJECTED_FILE}.")
