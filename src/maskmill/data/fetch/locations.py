"""Find each file of a source on disk, or decide where to put it and from which URL.

`mirrors` is the user's mapping from a key to a path or URL. A key is one file (SOURCE/NAME), a
whole source (SOURCE), or the start of official URLs. See docs/fetching.md.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, suggest
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import File, Source
from maskmill.data.sources.coco import train2017_beside

UNCHECKED = "#unchecked"  # At the end of a mirror's URL or path, it waives the published checksum.
_URL = re.compile(r"(https?|ftp)://")
_HUB_DATASET = re.compile(
    r"(?:hf://|https://huggingface\.co/)datasets/([\w.-]+/[\w.-]+(?:@[\w.-]+)?)/?"
)


@dataclass(frozen=True)
class Located:
    """A source's file, with the path where it is or will be, and the URL to download it from."""

    key: str  # SOURCE/NAME, which is also the file's default path in the data folder
    file: File
    path: Path
    url: str | None  # It may end in UNCHECKED.
    named: bool = False  # The user gave the path in `mirrors`.
    unchecked: bool = False  # An entry of `mirrors` for this file waives its checksum.

    @property
    def present(self) -> bool:
        """Return whether the path is a file, or a folder that is not empty."""
        return _is_present(self.path)


def _is_present(path: Path) -> bool:
    # Snakemake makes an output's folder before the job, and leaves it empty after a failure.
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def key_of(source: str, file: File) -> str:
    """Return the file's key in `mirrors`, such as coco/val2014.zip."""
    return f"{file.home or source}/{file.names[0]}"


def _files_of(source: Source) -> list[File]:
    """Return a source's files, including its list of URLs if it has one."""
    files = list(source.files.values())
    if source.links:
        files.append(source.links.file)
    return files


def known_files() -> Iterator[tuple[str, File]]:
    """Yield (key, file) for every file of every source."""
    for name, source in SOURCES.items():
        for file in _files_of(source):
            yield key_of(name, file), file


def hub_dataset(place: str) -> str | None:
    """Return OWNER/NAME or OWNER/NAME@REVISION, if `place` is a Hugging Face data set."""
    match = _HUB_DATASET.fullmatch(place)
    return match[1] if match else None


def check_mirrors(mirrors: Any) -> dict[str, str]:
    """Return the user's `mirrors` as a dict. Raise InputError for an unknown key or a bad value."""
    mirrors = mirrors or {}
    if not isinstance(mirrors, Mapping):
        raise InputError(f"mirrors: expected `key: place` entries, and found {mirrors!r}.")
    files = dict(known_files())
    source_names = dict.fromkeys(key.partition("/")[0] for key in files)
    valid_keys = [*source_names, *files]
    for key, place in mirrors.items():
        if not isinstance(place, str) or not place:
            raise InputError(f"mirrors: {key} is {place!r}. Give a URL or a path.")
        is_url_prefix = any((file.url or "").startswith(str(key)) for file in files.values())
        if key not in valid_keys and not is_url_prefix:
            raise InputError(
                f"mirrors: {key!r} is not a source, a source's file, or the start of a file's URL. "
                + suggest(key, valid_keys)
            )
        is_shards = str(key).endswith("-shards")
        if is_shards and hub_dataset(place):
            continue
        is_remote = "://" in place.removeprefix("file://")
        if is_shards and is_remote:
            raise InputError(
                f"mirrors: {key} is {place!r}, and shards cannot be fetched from there. Give their "
                "folder, or a Hugging Face data set as hf://datasets/OWNER/NAME."
            )
        if is_remote and not _URL.match(place):
            raise InputError(
                f"mirrors: {key} is {place!r}. Give a path, or an http, https or ftp URL."
            )
    return dict(mirrors)


def _join(base: str, rest: str) -> str:
    """Append `rest` to a mirror's URL or path. If `base` ends in UNCHECKED, so does the result."""
    joined = f"{base.removesuffix(UNCHECKED).rstrip('/')}/{rest.lstrip('/')}".rstrip("/")
    return joined + UNCHECKED if base.endswith(UNCHECKED) else joined


def _local_path(place: str) -> Path:
    return Path(place.removeprefix("file://").removesuffix(UNCHECKED)).expanduser()


def _origin(
    key: str, file: File, source_mirrors: list[str], mirrors: Mapping[str, str]
) -> str | None:
    """Return the URL or path from the file's most specific mirror, or else its official URL."""
    if key in mirrors:
        return mirrors[key]
    for mirror in source_mirrors:
        if _URL.match(mirror):
            return _join(mirror, file.names[0])
    official_url = file.url or ""
    prefixes = [prefix for prefix in mirrors if official_url.startswith(prefix)]
    if prefixes:
        longest = max(prefixes, key=len)
        return _join(mirrors[longest], official_url.removeprefix(longest))
    return file.url


def locate(data: Path, source: str, file: File, mirrors: Mapping[str, str]) -> Located:
    """Return where a source's file is, or where in the folder `data` a download will put it.

    The most specific mirror wins: that of the file, then that of its source, then that of the
    start of its URL.
    """
    key = key_of(source, file)
    owners = dict.fromkeys((source, file.home or source))
    source_mirrors = [mirrors[owner] for owner in owners if owner in mirrors]
    origin = _origin(key, file, source_mirrors, mirrors)
    unchecked = any(place.endswith(UNCHECKED) for place in (origin or "", *source_mirrors))
    if origin and hub_dataset(origin):
        # No other folder is searched: shards found there would not be this data set's.
        return Located(key, file, data / key, origin)
    if origin and not _URL.match(origin):
        return Located(key, file, _local_path(origin), None, named=True, unchecked=unchecked)
    folders = [_local_path(mirror) for mirror in source_mirrors if not _URL.match(mirror)]
    folders += [data / owner for owner in owners]
    candidates = chain(
        *(_candidate_paths(folder, file) for folder in folders),
        (data / name for name in file.names),
    )
    path = next(filter(_is_present, candidates), data / key)
    return Located(key, file, path, origin, unchecked=unchecked)


def _candidate_paths(folder: Path, file: File) -> Iterator[Path]:
    """Yield where the file may be in a folder of its source."""
    yield from (folder / name for name in file.names)
    for other in file.other_paths:
        is_glob = "*" in other or "[" in other
        if is_glob:  # A glob stands for the folder that holds its matches.
            first_match = next(folder.glob(other), None)
            if first_match:
                yield first_match.parent
        # COCO's val2017 can stand in for val2014 only together with train2017.
        elif "val2017" not in other or train2017_beside(folder / other):
            yield folder / other


def unused_folder(source: str, mirrors: Mapping[str, str]) -> str | None:
    """Return an error message if the folder that `mirrors` gives `source` has none of its files."""
    if source not in mirrors or _URL.match(mirrors[source]):
        return None
    folder = _local_path(mirrors[source])
    files = _files_of(SOURCES[source])
    files += [file for _, file in known_files() if file.home == source]
    if any(_is_present(path) for file in files for path in _candidate_paths(folder, file)):
        return None
    if not folder.is_dir():
        return f"mirrors: {source} is {folder}, which is not a folder. Check the path."
    names = ", ".join(dict.fromkeys(file.names[0] for file in files))
    return (
        f"mirrors: {source} is {folder}, which holds none of {names}, in any layout that "
        f"docs/fetching.md lists. Name each file, as `{key_of(source, files[0])}: PATH`, or "
        "remove the entry."
    )
