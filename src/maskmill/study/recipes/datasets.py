"""A study's data sets: their recipes, and where their files are. A recipe holds no path."""

import hashlib
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, silenced_warnings
from maskmill.core.files import checksum, is_invalid_json, read_json, write_json
from maskmill.core.plugins import Plugin
from maskmill.core.settings import DatasetSettings, TextSettings
from maskmill.data.fetch.crawl import CRAWL_FILE, LIST_FILE, Crawl
from maskmill.data.fetch.locations import Located, check_mirrors, hub_dataset, locate, unused_folder
from maskmill.data.readers import parquet
from maskmill.data.readers.archives import TAR_SUFFIXES, is_image, outer_file, walk
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Reading
from maskmill.data.store.accounts import Tolerance
from maskmill.data.store.misread import is_misread
from maskmill.data.store.reading import Store
from maskmill.data.text.answers import differ_from_vqa
from maskmill.study.recipes.caches import StoreRecipe, is_built
from maskmill.study.recipes.paths import Paths
from maskmill.study.schema import DatasetSection, LoadedStudy, settings_of

# This file lists source paths. It lies in the folder of a store, or of a run with the user's own
# strategy, and is rewritten at every start, so that a job needs no argument but its folder.
SOURCE_PATHS_FILE = "whereabouts.json"
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".token", *parquet.SUFFIXES)
_BYTES_PER_JOB = {"text": 10 << 20, "images": 2 << 30}
_MAX_JOBS = 32


def reading_of(
    store: StoreRecipe,
    paths: dict[str, Path],
    reader_file: str | None = None,
    accept: tuple[str, ...] = (),
) -> Reading:
    """Return the arguments that the reader of this store's source takes."""
    dataset = store.dataset
    code = store.reader
    reader = None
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
        accept=accept,
        largest_regions=dataset.largest_regions,
    )


@dataclass(frozen=True)
class DataSet:
    """One data set of a study: the recipe of its store, and how its files are obtained."""

    name: str
    store: StoreRecipe
    files: dict[str, Located]  # by role; only a published source has these
    links: Located | None  # the list of image URLs, for a source that is crawled
    paths: dict[str, Path]  # by role
    jobs: int  # how many jobs share the preparation, or the crawl
    min_coverage: float
    tolerance: Tolerance
    reader_file: str | None
    accept: tuple[str, ...]  # the doubts about own data that the user has settled
    threads: int | None = None  # download threads in each job of a crawl
    copy: str | None = None  # the Hugging Face data set that is fetched in place of a crawl

    @property
    def reading(self) -> Reading:
        """The arguments that the reader of this data set's source takes."""
        return reading_of(self.store, self.paths, self.reader_file, self.accept)

    @property
    def crawl(self) -> Crawl | None:
        """The unfinished crawl (or download of a hosted copy), if there is one."""
        shards = self.files.get("shards")
        # A folder that the user has pointed to is never written to.
        return Crawl(shards.path) if shards and not (shards.present or shards.named) else None

    def wanted(self) -> list[Located]:
        """Return the source files that are needed next.

        Before a crawl, that is at most the list of URLs. Once the shards exist, it is not needed.
        """
        crawl = self.crawl
        if not crawl:
            return list(self.files.values())
        if self.copy or (crawl.work / LIST_FILE).exists() or not self.links:
            return []
        return [self.links]

    def downloads(self) -> list[Located]:
        """Return the needed files that are absent and have a URL."""
        return [file for file in self.wanted() if file.url and not file.present]

    def to_fetch(self) -> list[Path]:
        """Return the outputs of the rules that must download or crawl for this data set."""
        if crawl := self.crawl:
            return [crawl.shards / CRAWL_FILE]
        return [file.path for file in self.downloads()]

    def crawl_receipts(self) -> list[Path]:
        """Return the file that each job of the crawl writes when it is done."""
        work = Crawl(self.paths["shards"]).work
        jobs = 0 if self.copy else self.jobs
        return [work / f"{job}-of-{jobs}" for job in range(1, jobs + 1)]

    def crawl_flags(self, program: str) -> list[str]:
        """Return the command-line arguments of the crawl step."""
        how = f"--copy={self.copy}" if self.copy else f"--threads={self.threads}"
        return [str(self.paths["shards"]), program, f"--min-coverage={self.min_coverage}", how]

    def write_source_paths(self, folder: Path) -> None:
        """Write what the preparing job needs besides its recipe: the paths and the tolerances."""
        content = {
            "paths": {role: str(path.absolute()) for role, path in self.paths.items()},
            "min_coverage": self.min_coverage,
            "tolerance": asdict(self.tolerance),
            "reader": self.reader_file,
            "accept": self.accept,
            "unchecked": [role for role, file in self.files.items() if file.unchecked],
        }
        write_json(folder / SOURCE_PATHS_FILE, "manifest", content)


def _own_path(given: str, data: Path) -> Path:
    """Look for a user's path in the data folder first, and else take it as it is given."""
    return data / given if outer_file(data / given).exists() else Path(given)


def _own_files(path: Path, every_file: bool) -> list[tuple[str, Path]]:
    """Return the relative name and the path of each file that counts towards the digest."""
    if not path.is_dir():
        return [("", outer_file(path))]
    suffixes = (*_TEXT_SUFFIXES, *TAR_SUFFIXES)
    names = (n for n in walk(path) if every_file or is_image(n) or n.lower().endswith(suffixes))
    return [(name, path / name) for name in names]


def measure(path: Path, known: dict[str, Any] | None, every_file: bool) -> dict[str, Any]:
    """Return the digest of a user's table or folder, and how many jobs should prepare it.

    Text files count by their content. Images and tar files count by their names and sizes.

    known: an earlier result, which is reused unless a file's size or date has changed.
    every_file: whether files of any kind count, as a user's reader may open them.
    """
    files = [(name, file, file.stat()) for name, file in _own_files(path, every_file)]
    archive_member = path.name if outer_file(path) != path else ""
    stats = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, _, stat in files]
    signature = hashlib.sha256(repr([archive_member, *stats]).encode()).hexdigest()
    if known and known["signature"] == signature:
        return known
    digest = hashlib.sha256(archive_member.encode())
    jobs_needed = 0.0
    for name, file, stat in files:
        is_bulky = is_image(name) or name.lower().endswith(TAR_SUFFIXES)
        digest.update(f"{name} {stat.st_size if is_bulky else checksum(file)}\n".encode())
        holds_images = is_bulky or file.name.lower().endswith(
            (".zip", *parquet.SUFFIXES, *TAR_SUFFIXES)
        )
        jobs_needed += stat.st_size / _BYTES_PER_JOB["images" if holds_images else "text"]
    jobs = min(_MAX_JOBS, 1 + int(jobs_needed))
    return {"file": path.name, "signature": signature, "digest": digest.hexdigest(), "jobs": jobs}


class DataSets:
    """All data sets of a study and of its variants.

    memory: the file that keeps the digests of the user's tables, so that finished runs keep
        their names after those tables are deleted.
    frozen: the `tables` of an earlier instance, to be used without looking at the files.
    """

    def __init__(
        self, study: LoadedStudy, paths: Paths, mirrors: Any, memory: Path, frozen: Any = None
    ) -> None:
        self._paths = paths
        self._data = paths.data
        self._mirrors = check_mirrors(mirrors)
        self._digests_file = memory
        self._frozen = frozen is not None
        has_digests = memory.exists() and not is_invalid_json(memory)
        self.tables = frozen or (read_json(memory, "manifest")["tables"] if has_digests else {})
        self._plugins = study.plugins
        self.sets: dict[str, DataSet] = {}
        self.varied: dict[str, dict[str, StoreRecipe]] = {}  # by variant, then by name
        for variant, varied_study in ({"": study} | study.varied).items():
            for name, section in varied_study.datasets.items():
                is_shared = section == study.datasets.get(name) and varied_study.text == study.text
                key = name if is_shared else f"{name}+{variant}"
                if key not in self.sets:
                    self.sets[key] = self._open(key, section, varied_study.text)
                self.varied.setdefault(variant, {})[name] = self.sets[key].store
        self.stores = {name: dataset.store for name, dataset in self.sets.items()}
        self._by_store: dict[str, DataSet] = {}
        for dataset in self.sets.values():
            first = self._by_store.setdefault(dataset.store.name, dataset)
            if _images_folder(first) != _images_folder(dataset):
                raise InputError(
                    f"datasets: {first.name} and {dataset.name} have the same table and other "
                    "images, so their runs would share names. Give one another `revision`."
                )

    def _open(self, name: str, section: DatasetSection, text: TextSettings) -> DataSet:
        source = SOURCES[section.source]
        settings = replace(
            settings_of(section, DatasetSettings), sizes=source.sizes | section.sizes
        )
        unneeded = {role for split in section.leave_out for role in source.optional[split]}
        files = {
            role: locate(self._data, section.source, file, self._mirrors)
            for role, file in source.files.items()
            if role not in unneeded
        }
        url_list = source.links
        links = (
            locate(self._data, section.source, url_list.file, self._mirrors) if url_list else None
        )
        paths = {role: file.path for role, file in files.items()}
        digest = None
        jobs = source.jobs
        reader = self._plugins[section.reader] if section.reader else None
        if source.own:
            given = {"table": section.path, "images": section.images}
            paths = {role: _own_path(path, self._data) for role, path in given.items() if path}
            measured = self._measure_own_data(name, paths, every_file=bool(reader))
            digest = measured["digest"]
            jobs = measured["jobs"]
        data = DataSet(
            name=name,
            store=StoreRecipe(settings, text, digest, reader=reader.hashed if reader else None),
            files=files,
            links=links,
            paths=paths,
            jobs=section.jobs or jobs,
            min_coverage=section.min_coverage,
            tolerance=Tolerance(section.max_rejected, section.max_unknown, section.max_cut),
            reader_file=reader.file if reader else None,
            accept=section.accept,
        )
        if source.own:
            return replace(data, store=self._versioned(data))
        if not (url_list and links):
            return data
        copy = _copy_to_fetch(files["shards"], links, url_list.copy)
        return replace(data, threads=section.threads or url_list.threads, copy=copy)

    def _versioned(self, data: DataSet) -> StoreRecipe:
        """Return the recipe of a user's data, with version 2 wherever a fix changed a result.

        Finding that out reads the data, so the answer is remembered with the table's digest.
        """
        table = self.tables[data.name]
        known = table.get("versions", {})
        if known.get("of") != data.store.name:
            with silenced_warnings():  # The job that prepares the data gives them.
                versions = {"store": self._store_version(data), "task": _task_version(data)}
            known = table["versions"] = versions | {"of": data.store.name}
        return replace(data.store, recipe_version=known["store"], task_version=known["task"])

    def _store_version(self, data: DataSet) -> int:
        """Return 2 if these results have, or had, a store of version 1 that was misread."""
        corrected = replace(data.store, recipe_version=2)
        ledgers = self._paths.ledger(corrected.name, "*")
        if self._paths.folder(corrected).exists() or any(ledgers.parent.glob(ledgers.name)):
            return 2
        folder = self._paths.folder(data.store)
        if not is_built(data.store, folder):
            return 1
        has_files = not missing_files(data)
        return 2 if is_misread(Store(folder), data.store.source, data.reading, has_files) else 1

    def unused_folders(self, data: DataSet) -> list[str]:
        """Return an error message for each folder in `mirrors` that holds none of this data."""
        sources = {data.store.label, *(each.file.home or "" for each in data.downloads())}
        messages = (unused_folder(source, self._mirrors) for source in sorted(sources))
        return [message for message in messages if message]

    def _measure_own_data(
        self, name: str, paths: dict[str, Path], every_file: bool
    ) -> dict[str, Any]:
        """Return the digest of a user's data, or the remembered one if the files are gone.

        A missing path that has never been seen is refused, as it is probably mistyped.
        """
        known = self.tables.get(name, {})
        table = paths["table"]
        if self._frozen:
            return self.tables[name]
        beside = self._digests_file.parent
        seen = dict(known.get("paths", {}))  # relative to `beside`
        for role, path in paths.items():
            if outer_file(path).exists():
                seen[role] = os.path.relpath(path, beside)
                continue
            is_unknown = role == "table" and known.get("file") != path.name
            is_elsewhere = role in seen and not _could_have_been(path, beside / seen[role])
            if is_unknown or is_elsewhere:
                raise InputError(
                    f"datasets.{name}.{'path' if role == 'table' else role}: there is no {path} "
                    f"beside the study file, in {self._data} or in this folder. Check the path."
                )
        measured = measure(table, known, every_file) if outer_file(table).exists() else known
        self.tables[name] = known | measured | {"paths": seen}
        return self.tables[name]

    def remember(self) -> None:
        """Save the digests of the user's tables."""
        if self.tables:
            write_json(self._digests_file, "manifest", {"tables": self.tables})

    def of(self, store: StoreRecipe) -> DataSet:
        """Return the data set from which `store` is built."""
        return self._by_store[store.name]

    def crawling(self, source: str) -> DataSet:
        """Return the first data set with this source, whose settings govern its crawl."""
        return next(data for data in self.sets.values() if data.store.label == source)

    def url_of(self, path: str | Path) -> str:
        """Return the URL from which the file at `path` is downloaded."""
        for data in self.sets.values():
            for file in (*data.files.values(), data.links):
                if file and file.url and file.path == Path(path):
                    return file.url
        raise InputError(f"{path}: this study downloads no such file.")


def _task_version(data: DataSet) -> int:
    """Return 2 for questions that version 1 of a finetune graded wrongly."""
    if data.store.source.kind != "questions" or missing_files(data):
        return 1
    examples = data.store.source.read(replace(data.reading, text_only=True))
    return 2 if differ_from_vqa(example.answers for example in examples) else 1


def _copy_to_fetch(shards: Located, links: Located, default_copy: str | None) -> str | None:
    """Return the Hugging Face data set to download in place of crawling, if any."""
    if named := hub_dataset(shards.url or ""):
        return named
    if shards.present or shards.named:
        return None
    # A user who has the list of URLs, or says where it is, wants it crawled.
    crawl_has_begun = (Crawl(shards.path).work / LIST_FILE).exists()
    if crawl_has_begun or links.present or links.url != links.file.url:
        return None
    return default_copy


def _could_have_been(given: Path, seen: Path) -> bool:
    """Return whether the missing path `given` could mean the place where a file was `seen`."""
    parts = tuple(part for part in Path(os.path.normpath(given)).parts if part != "..")
    return Path(os.path.abspath(seen)).parts[-len(parts) :] == parts  # noqa: PTH100


def _images_folder(dataset: DataSet) -> Path | None:
    if not dataset.store.source.own:
        return None
    return dataset.paths.get("images", dataset.paths["table"].parent).resolve()


def _describe_missing(located: Located) -> str:
    if located.named:
        return f"{located.path}, which `mirrors` names"
    if len(located.file.names) > 1:
        return f"{located.path} or {located.file.names[1]}"
    return str(located.path)


def missing_files(data: DataSet) -> str | None:
    """Return a message that lists the missing files which no rule can fetch, if there are any."""
    if data.store.source.own:
        absent = [str(path) for path in data.paths.values() if not outer_file(path).exists()]
        return f"{data.name} lacks {' and '.join(absent)}. Check its paths." if absent else None
    lacking = [file for file in data.wanted() if not file.present and not file.url]
    if not lacking:
        return None
    listed = "\n".join(f"  {_describe_missing(file)}" for file in lacking)
    ask = f"{data.store.source.obtain}. " if not all(file.named for file in lacking) else ""
    return (
        f"{data.name} lacks these files:\n{listed}\n{ask}Put them there, or say where they are "
        "with data=DIR or `mirrors`."
    )


def file_sizes(paths: dict[str, Path]) -> dict[str, list[str | int]]:
    """Return [name, bytes] by role, for each of `paths` that is a file."""
    return {role: [p.name, p.stat().st_size] for role, p in paths.items() if p.is_file()}
