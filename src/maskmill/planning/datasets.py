"""A study's data sets: their recipes, and where their files are. No path enters a recipe."""

import hashlib
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from maskmill.data.fetch.crawl import CRAWL_FILE, LIST_FILE, Crawl
from maskmill.data.fetch.locations import Located, check_mirrors, hub_dataset, locate, unused_folder
from maskmill.data.readers.archives import TAR_SUFFIXES, is_image, outer_file, walk
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.store.accounts import Tolerance
from maskmill.errors import InputError
from maskmill.files import checksum, is_cut_json, read_json, write_json
from maskmill.planning.recipes import StoreRecipe
from maskmill.plugins import Plugin
from maskmill.settings import DatasetSettings, TextSettings
from maskmill.study.schema import DatasetSection, LoadedStudy, settings_of

# Paths, in the folder of a store or of a run with the user's own strategy. It is written again at
# every start, so that jobs need no other argument.
SOURCE_PATHS_FILE = "whereabouts.json"
_TEXT_SUFFIXES = (".txt", ".parquet", ".csv", ".tsv", ".json", ".jsonl", ".token")
_BYTES_PER_JOB = {"text": 10 << 20, "images": 2 << 30}
_MOST_JOBS = 32


def reading_of(
    store: StoreRecipe, paths: dict[str, Path], reader_file: str | None = None
) -> Reading:
    dataset, code, reader = store.dataset, store.reader, None
    if code and dataset.reader:
        reader = Plugin(dataset.reader, code.code, reader_file or "reader.py", code.helpers)
    columns = dataset.columns or {}
    return Reading(
        paths,
        dataset.sizes,
        dataset.format,
        columns,
        encoding=dataset.encoding,
        reader=reader,
        largest_regions=dataset.largest_regions,
    )


@dataclass(frozen=True)
class DataSet:
    name: str
    store: StoreRecipe
    files: dict[str, Located]  # a published source's
    links: Located | None
    paths: dict[str, Path]
    jobs: int
    min_coverage: float
    tolerance: Tolerance
    reader_file: str | None
    threads: int | None = None  # of each job of a crawl
    copy: str | None = None  # the Hugging Face data set that is fetched in place of a crawl

    @property
    def crawl(self) -> Crawl | None:
        """The crawl, or the fetch of a copy, that is still to be finished, if there is one."""
        shards = self.files.get("shards")
        # A folder that the user has pointed to is never written to.
        return Crawl(shards.path) if shards and not (shards.present or shards.named) else None

    def wanted(self) -> list[Located]:
        """The files that must be there. Shards that are there need no list."""
        if crawl := self.crawl:
            is_needless = self.copy or (crawl.work / LIST_FILE).exists()
            return [] if is_needless or not self.links else [self.links]
        return list(self.files.values())

    def downloads(self) -> list[Located]:
        return [file for file in self.wanted() if file.url and not file.present]

    def to_fetch(self) -> list[Path]:
        if crawl := self.crawl:
            return [crawl.shards / CRAWL_FILE]
        return [file.path for file in self.downloads()]

    def crawl_receipts(self) -> list[Path]:
        work = Crawl(self.paths["shards"]).work
        jobs = 0 if self.copy else self.jobs
        return [work / f"{job}-of-{jobs}" for job in range(1, jobs + 1)]

    def crawl_flags(self, program: str) -> list[str]:
        how = f"--copy={self.copy}" if self.copy else f"--threads={self.threads}"
        return [str(self.paths["shards"]), program, f"--min-coverage={self.min_coverage}", how]

    def write_source_paths(self, folder: Path) -> None:
        paths = {role: str(path.absolute()) for role, path in self.paths.items()}
        facts: dict[str, Any] = {"paths": paths, "min_coverage": self.min_coverage}
        facts |= {"tolerance": asdict(self.tolerance), "reader": self.reader_file}
        write_json(folder / SOURCE_PATHS_FILE, "manifest", facts)


def _own_path(given: str, data: Path) -> Path:
    return data / given if outer_file(data / given).exists() else Path(given)


def _own_files(path: Path, every_file: bool) -> list[tuple[str, Path]]:
    if not path.is_dir():
        return [("", outer_file(path))]
    suffixes = (*_TEXT_SUFFIXES, *TAR_SUFFIXES)
    names = (n for n in walk(path) if every_file or is_image(n) or n.lower().endswith(suffixes))
    return [(name, path / name) for name in names]


def measure(path: Path, known: dict[str, Any] | None, every_file: bool) -> dict[str, Any]:
    """The digest of a user's table, or of a folder: its text, and its other files' names and
    sizes. It is computed again only if a file's size or date has changed.

    every_file: a user's reader may open files of any kind.
    """
    files = [(name, file, file.stat()) for name, file in _own_files(path, every_file)]
    member = path.name if outer_file(path) != path else ""
    state = [member, *((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, _, s in files)]
    signature = hashlib.sha256(repr(state).encode()).hexdigest()
    if known and known["signature"] == signature:
        return known
    digest, share = hashlib.sha256(member.encode()), 0.0
    for name, file, stat in files:
        bulky = is_image(name) or name.lower().endswith(TAR_SUFFIXES)
        digest.update(f"{name} {stat.st_size if bulky else checksum(file)}\n".encode())
        holds_images = bulky or file.name.lower().endswith((".zip", ".parquet", *TAR_SUFFIXES))
        share += stat.st_size / _BYTES_PER_JOB["images" if holds_images else "text"]
    jobs = min(_MOST_JOBS, 1 + int(share))
    return {"file": path.name, "signature": signature, "digest": digest.hexdigest(), "jobs": jobs}


class DataSets:
    """`memory` keeps the digests of the user's tables, so finished runs outlast those files.

    frozen: the `tables` of an earlier instance, to be taken as they are.
    """

    def __init__(
        self, study: LoadedStudy, data: Path, mirrors: Any, memory: Path, frozen: Any = None
    ) -> None:
        self._data, self._mirrors = data, check_mirrors(mirrors)
        self._memory = memory
        self._frozen = frozen is not None
        is_kept = memory.exists() and not is_cut_json(memory)
        self.tables = frozen or (read_json(memory, "manifest")["tables"] if is_kept else {})
        self._plugins = study.plugins
        self.sets: dict[str, DataSet] = {}
        self.varied: dict[str, dict[str, StoreRecipe]] = {}  # by variant, then by name
        for variant, its in ({"": study} | study.varied).items():
            for name, section in its.datasets.items():
                same = (section, its.text) == (study.datasets.get(name), study.text)
                if (key := name if same else f"{name}+{variant}") not in self.sets:
                    self.sets[key] = self._open(key, section, its.text)
                self.varied.setdefault(variant, {})[name] = self.sets[key].store
        self.stores = {name: dataset.store for name, dataset in self.sets.items()}
        self._by_store: dict[str, DataSet] = {}
        for dataset in self.sets.values():
            twin = self._by_store.setdefault(dataset.store.name, dataset)
            if _images_of(twin) != _images_of(dataset):
                raise InputError(
                    f"datasets: {twin.name} and {dataset.name} have the same table and other "
                    "images, so their runs would share names. Give one another `revision`."
                )

    def _open(self, name: str, section: DatasetSection, text: TextSettings) -> DataSet:
        source, mirrors = SOURCES[section.source], self._mirrors
        settings = replace(
            settings_of(section, DatasetSettings), sizes=source.sizes | section.sizes
        )
        spared = {role for split in section.leave_out for role in source.optional[split]}
        files = {
            role: locate(self._data, section.source, file, mirrors)
            for role, file in source.files.items()
            if role not in spared
        }
        listed = source.links
        links = locate(self._data, section.source, listed.file, mirrors) if listed else None
        paths, content, jobs = {role: file.path for role, file in files.items()}, None, source.jobs
        reader = self._plugins[section.reader] if section.reader else None
        if source.own:
            given = {"table": section.path, "images": section.images}
            paths = {role: _own_path(path, self._data) for role, path in given.items() if path}
            measured = self._measured(name, paths, every_file=bool(reader))
            content, jobs = measured["digest"], measured["jobs"]
        store = StoreRecipe(settings, text, content, reader=reader.hashed if reader else None)
        tolerance = Tolerance(section.max_rejected, section.max_unknown)
        limits = (section.min_coverage, tolerance, reader.file if reader else None)
        data = DataSet(name, store, files, links, paths, section.jobs or jobs, *limits)
        if not (listed and links):
            return data
        copy = _copy_to_fetch(files["shards"], links, listed.copy)
        return replace(data, threads=section.threads or listed.threads, copy=copy)

    def unused_folders(self, data: DataSet) -> list[str]:
        owners = {data.store.label, *(each.file.home or "" for each in data.downloads())}
        return [told for owner in sorted(owners) if (told := unused_folder(owner, self._mirrors))]

    def _measured(self, name: str, paths: dict[str, Path], every_file: bool) -> dict[str, Any]:
        """A path that is not there must be one that was, or else it is mistyped."""
        known, table = self.tables.get(name, {}), paths["table"]
        if self._frozen:
            return self.tables[name]
        seen = dict(known.get("paths", {}))
        for role, path in paths.items():
            if outer_file(path).exists():
                seen[role] = os.path.abspath(path)  # noqa: PTH100
                continue
            is_unknown = role == "table" and known.get("file") != path.name
            if is_unknown or not _may_be(path, seen.get(role)):
                raise InputError(
                    f"datasets.{name}.{'path' if role == 'table' else role}: there is no {path} "
                    f"beside the study file, in {self._data} or in this folder. Check the path."
                )
        measured = measure(table, known, every_file) if outer_file(table).exists() else known
        self.tables[name] = measured | {"paths": seen}
        return self.tables[name]

    def remember(self) -> None:
        if self.tables:
            write_json(self._memory, "manifest", {"tables": self.tables})

    def of(self, store: StoreRecipe) -> DataSet:
        return self._by_store[store.name]

    def crawling(self, source: str) -> DataSet:
        return next(data for data in self.sets.values() if data.store.label == source)

    def url_of(self, path: str | Path) -> str:
        files = (file for data in self.sets.values() for file in (*data.files.values(), data.links))
        url = next((f.url for f in files if f and f.url and f.path == Path(path)), None)
        if url is None:
            raise InputError(f"{path}: this study downloads no such file.")
        return url


def _copy_to_fetch(shards: Located, links: Located, usual: str | None) -> str | None:
    """A user who has the list, or says where it is, wants it crawled."""
    if named := hub_dataset(shards.url or ""):
        return named
    if shards.present or shards.named:
        return None
    is_begun = (Crawl(shards.path).work / LIST_FILE).exists()
    return None if is_begun or links.present or links.url != links.file.url else usual


def _may_be(given: Path, seen: str | None) -> bool:
    """Could `given`, which is not there, be where a file was last `seen`?"""
    parts = tuple(part for part in Path(os.path.normpath(given)).parts if part != "..")
    return seen is None or Path(seen).parts[-len(parts) :] == parts


def _images_of(dataset: DataSet) -> Path | None:
    if not dataset.store.source.own:
        return None
    return dataset.paths.get("images", dataset.paths["table"].parent).resolve()


def missing_files(data: DataSet) -> str | None:
    """The files that no rule can fetch, with where to ask for them and where to put them."""
    if data.store.source.own:
        absent = [str(path) for path in data.paths.values() if not outer_file(path).exists()]
        return f"{data.name} lacks {' and '.join(absent)}. Check its paths." if absent else None
    lacking = [file for file in data.wanted() if not file.present and not file.url]
    if not lacking:
        return None
    listed = "\n".join(
        f"  {file.path}"
        + (
            ", which `mirrors` names"
            if file.named
            else "".join(f" or {n}" for n in file.file.names[1:2])
        )
        for file in lacking
    )
    ask = f"{data.store.source.obtain}. " if not all(file.named for file in lacking) else ""
    return (
        f"{data.name} lacks these files:\n{listed}\n{ask}Put them there, or say where they are "
        "with data=DIR or `mirrors`."
    )


def file_sizes(paths: dict[str, Path]) -> dict[str, list[str | int]]:
    return {role: [p.name, p.stat().st_size] for role, p in paths.items() if p.is_file()}
