"""The workflow's steps that fetch and prepare data. Each reads its recipe, and calls `data`.

Only the steps that run a network import torch.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from maskmill.core import watchdog
from maskmill.core.errors import InputError, silenced_warnings, suggest
from maskmill.core.files import locked, read_json, remove_partials, write_json
from maskmill.core.settings import ComputeSettings, ImageSettings
from maskmill.data.edits.cache import EDITS_FILE, write_part
from maskmill.data.fetch.crawl import CRAWL_FILE, THREADS, Crawl, require_coverage
from maskmill.data.fetch.download import download
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.fetch.integrity import is_unofficial, unofficial_problem
from maskmill.data.fetch.locations import Located, known_files
from maskmill.data.readers.archives import outer_file
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.sources.own import table_of
from maskmill.data.store.accounts import Tolerance, account
from maskmill.data.store.arrow import MappedTable
from maskmill.data.store.choices import require_answerable
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.finishing import finish
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.leaks import SCREEN_FILE, HeldOut, count_seen, screen
from maskmill.data.store.ledger import LEDGER_FILE, list_sources
from maskmill.data.store.parts import PartWriter, PrepareJob, layout_of
from maskmill.data.store.reading import FEATURES_FILE, STORE_FILE, Store, part_paths
from maskmill.data.text.build_pmi import build_store_table
from maskmill.data.text.language import ENGLISH_TAGS
from maskmill.data.text.tags import load_tagger
from maskmill.runs.meter import PROGRESS_FILE, Reporter
from maskmill.study.recipes import caches
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import AuditRecipe, ScreenRecipe, StoreRecipe, building
from maskmill.study.recipes.datasets import SOURCE_PATHS_FILE, file_sizes, measure, reading_of
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.specs import SPEC_FILE, read_spec

_INDEX_FILE = "index.sqlite"
_INDEX_VERSION = 3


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


def _unofficial_files(job: PrepareJob, unchecked: list[str]) -> list[str]:
    """Return the names of the files that lack their published checksum.

    Refuse one whose role is not among those that the user has marked as `unchecked`.
    """
    paths = job.reading.paths
    files = job.source.files
    roles = [role for role in paths if role in files and is_unofficial(files[role], paths[role])]
    for role in roles:
        if role not in unchecked:
            raise InputError(unofficial_problem(job.folder.name.rpartition("-")[0], paths[role]))
    return [paths[role].name for role in roles]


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
        if not caches.is_built(recipe, folder):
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
    accept = tuple(manifest.get("accept", ()))
    has_english_tags = recipe.source.own and recipe.tagged and recipe.text.tagger.startswith("en_")
    job = PrepareJob(
        folder,
        recipe.source,
        reading_of(recipe, files, manifest.get("reader"), accept),
        load_tokenizer(recipe.text.tokenizer, paths.models),
        partial(load_tagger, recipe.text.tagger) if recipe.tagged else None,
        recipe.text.max_tokens,
        has_english_tags and ENGLISH_TAGS not in accept,
    )
    origin: dict[str, Any] = {"files": file_sizes(files)}
    if not share:  # The jobs that share the parts come after one that has checked this.
        origin["unofficial_files"] = _unofficial_files(job, manifest.get("unchecked", ()))
    index = _open_index(job, recipe)
    origin["coverage"] = _check_coverage(job, index, manifest["min_coverage"])
    if index_only:
        return
    writer = PartWriter(job, index)
    report = Reporter(folder, "preparing (parts)")
    job_number, job_count = share or (1, 1)
    for what, number in writer.parts[job_number - 1 :: job_count]:
        if writer.write(what, number):
            report(len(list(folder.glob("parts/*.arrow"))), len(writer.parts))
    if not share:
        _finish(job, index, recipe, origin, Tolerance(**manifest.get("tolerance", {})))


def _write_ledger(job: PrepareJob, recipe: StoreRecipe, index: Index, fingerprint: str) -> None:
    """Record the files that the store was built from, so that later changes are noticed."""
    paths = part_paths(job.folder, "images", layout_of(index))
    started_ns = min(path.stat().st_mtime_ns for path in (job.folder / SPEC_FILE, *paths))
    with silenced_warnings():  # They were already shown when the index was written.
        holds_images = job.source.own and bool(table_of(recipe.label, job.reading).own_images)
    parts = (MappedTable(path, "store") for path in paths)
    ledger = list_sources(job.source, job.reading, holds_images, parts, started_ns)
    ledger.fingerprint = fingerprint
    ledger.write(job.folder / LEDGER_FILE)


def _finish(
    job: PrepareJob, index: Index, recipe: StoreRecipe, origin: dict[str, Any], tolerance: Tolerance
) -> None:
    """Write the splits, the ledger and `store.json`, then delete the working files."""
    facts = origin | finish(job, index, tolerance)
    _write_ledger(job, recipe, index, facts["fingerprint"])
    _require_unchanged_table(recipe, job.reading)
    write_json(job.folder / STORE_FILE, "store", facts)
    for working_file in (job.folder / "jobs" / _INDEX_FILE, job.folder / PROGRESS_FILE):
        working_file.unlink(missing_ok=True)
    print(f"{recipe.label}:", *account(facts), sep="\n")


def _held_out(store: StoreRecipe, paths: Paths) -> HeldOut:
    return HeldOut(Store(paths.folder(store)), store.source.held_out_splits, store.source.own)


def build_screen(folder: Path, paths: Paths) -> None:
    """Run the leak filter that `folder`'s spec describes, or the audit of a task's data."""
    recipe: Recipe = read_spec(folder, AuditRecipe, ScreenRecipe)
    with building(recipe, folder) as is_needed:
        if not is_needed:
            return
        if isinstance(recipe, AuditRecipe):
            _audit(recipe, paths)
            write_json(folder / SCREEN_FILE, "screen", {"stores": {}})
            return
        assert isinstance(recipe, ScreenRecipe)
        held_out = [
            _held_out(store, paths)
            for store in recipe.stores + recipe.held_out
            if store.source.held_out_splits
        ]
        stores = {}
        for store in recipe.stores:
            opened = Store(paths.folder(store))
            facts = screen(folder, opened, store.source.train_splits, held_out, store.source.own)
            stores[store.name] = facts
            for name, counts in facts["found"].items():
                print(
                    f"{store.name}: kept out {sum(counts.values())} images that {name} holds out."
                )
        _refuse_runs_that_saw_copies(recipe, stores, paths)
        write_json(folder / SCREEN_FILE, "screen", {"stores": stores})


def _refuse_runs_that_saw_copies(
    recipe: ScreenRecipe, stores: dict[str, Any], paths: Paths
) -> None:
    """Stop if this screen finds resized copies, which runs of the same names were trained on."""
    found = (counts for facts in stores.values() for counts in facts["found"].values())
    copies = sum(counts.get("by_look", 0) for counts in found)
    if copies and (paths.folder(replace(recipe, recipe_version=1)) / SCREEN_FILE).exists():
        raise InputError(
            f"{copies:,} pretraining images are resized copies of evaluation images, and the runs "
            "made so far were trained on them. Raise the `revision` of your own data set in the "
            "study. That makes new runs without them, and keeps the old ones."
        )


def _audit(recipe: AuditRecipe, paths: Paths) -> None:
    """Refuse a task whose queries cannot be made, or whose images got past the leak filter."""
    if task := recipe.task:
        store = Store(paths.folder(recipe.store))
        for splits in filter(None, (*zip(task.splits), task.train_splits)):
            require_answerable(Corpus(store, splits, ImageSettings()), task)
    if not recipe.screen:
        return
    held = _held_out(recipe.store, paths)
    folder = paths.folder(recipe.screen)
    seen = sum(
        count_seen(folder, Store(paths.folder(store)), held, store.source.own)
        for store in recipe.screen.stores
    )
    if seen:
        raise InputError(
            f"{paths.folder(recipe.store)}: {seen} of its evaluation images are in the "
            "pretraining data, so its scores would be too high. Add this data set to "
            "pretrain.keep_out in the study. That pretrains again, and keeps the old runs."
        )


@contextmanager
def _on_device(recipe: Recipe, folder: Path, compute: ComputeSettings) -> Iterator[str | None]:
    """Lock `folder` and take a GPU, if there is one. Yield the device, or None if all is built."""
    from maskmill.runs.seats import own_gpus
    from maskmill.training import hardware

    with building(recipe, folder) as is_needed:
        if not is_needed:
            yield None
            return
        with own_gpus(compute), watchdog.watching():
            hardware.join_ranks(compute)
            yield hardware.accelerator(compute)


def build_features(
    folder: Path, paths: Paths, threads: int, accelerator: Any = "auto", hang: float | None = None
) -> None:
    """Write the features that the spec in `folder` describes, unless they exist already."""
    from maskmill.data.images.backbone import Backbone, Encoder, write_features

    recipe = read_spec(folder, caches.CachedImages)
    compute = ComputeSettings(threads=threads, accelerator=accelerator, hang_minutes=hang)
    with _on_device(recipe, folder, compute) as device:
        if not device:
            return
        encode: Encoder
        if isinstance(recipe, caches.FeaturesRecipe):
            encode = Backbone(recipe.backbone, paths.models, device).features
        else:
            from maskmill.models.vilem.build import frozen_encoder

            assert isinstance(recipe, caches.StatesRecipe)
            encode = frozen_encoder(recipe.image, recipe.depths, paths.models, recipe.raw, device)
        store = Store(paths.folder(recipe.store))
        report = Reporter(folder, "encoding (images)")
        write_features(folder / FEATURES_FILE, store, encode, device, report)
        (folder / PROGRESS_FILE).unlink(missing_ok=True)


def build_study_table(folder: Path, paths: Paths) -> None:
    """Build the PMI table that `folder`'s spec describes, and each store's PMI groups."""
    recipe = read_spec(folder, caches.PmiRecipe)
    with building(recipe, folder) as is_needed:
        if is_needed:
            stores = [(Store(paths.folder(s)), s.source.train_splits) for s in recipe.stores]
            splitter = recipe.stores[0].text.tokenizer
            coverage = build_store_table(folder, stores, recipe.settings, splitter)
            print(f"The table's n-grams cover {coverage:.1%} of the words.")


def build_edits(folder: Path, paths: Paths, compute: ComputeSettings) -> None:
    """Cache the candidates of every editable word of a store, as `folder`'s spec asks."""
    from maskmill.data.edits.editor import Editor
    from maskmill.training import hardware

    recipe = read_spec(folder, caches.EditsRecipe)
    store = Store(paths.folder(recipe.store))
    with _on_device(recipe, folder, compute) as device:
        if not device:
            return
        editor = Editor(recipe.editor, store.tokenizer, paths.models, device)
        parts = range(len(store.text_parts))
        report = Reporter(folder, "editing (parts)")
        seconds = 0.0
        for number in parts:
            report(number, len(parts))
            seconds += write_part(folder, store, number, editor.candidates)
        (folder / PROGRESS_FILE).unlink(missing_ok=True)
        facts = {
            "editor": recipe.editor,
            "seconds": seconds,
            "parts": len(parts),
            "device": hardware.device_name(compute),
            "fingerprint": store.facts["fingerprint"],
        }
        write_json(folder / EDITS_FILE, "edits", facts)


def fetch_file(path: Path, url: str) -> None:
    """Download `url` to `path`, unless `path` exists.

    The path must end in SOURCE/NAME, which says which file it is and so which checksum applies.
    """
    files = dict(known_files())
    key = "/".join(path.parts[-2:])
    if key not in files:
        raise InputError(f"{path}: no source has such a file. {suggest(key, files)}")
    if not path.exists():
        download(Located(key, files[key], path, url))


def crawl_list(
    shards: Path,
    program: str,
    share: tuple[int, int] | None,
    min_coverage: float,
    threads: int | None = None,
    copy: str | None = None,
) -> None:
    """Fill the folder `shards` with the images of a list of URLs, unless that has been done.

    program: the img2dataset executable.
    share: (job, number of jobs), to crawl only that job's shards. None finishes the crawl.
    copy: a Hugging Face data set whose ready-made shards are downloaded in place of a crawl.
    """
    crawl = Crawl(shards)
    threads = threads or THREADS
    if (shards / CRAWL_FILE).exists():
        return
    if copy:
        report = Reporter(crawl.work, "downloading (shards)")
        source = SOURCES.get(shards.name.removesuffix("-shards"))
        if not (source and source.links):
            raise InputError(f"{shards}: no source has such shards. Name one such as cc3m-shards.")
        summary = crawl.fetch_copy(copy, source.links.listed, min_coverage, report)
    elif share:
        job, jobs = share
        report = Reporter(crawl.work, "crawling (shards)")
        crawl.fetch_shards(job, jobs, program, min_coverage, report, threads)
        return
    else:
        summary = crawl.finish(program, min_coverage, threads)
    print(f"{shards}: {summary['images']:,} of {summary['listed']:,} listed images.")
    for reason, count in summary["dead"].items():
        print(f"  {count:,} x {reason}")
