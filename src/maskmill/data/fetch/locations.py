"""Where each file of a source is, or where it will be put and from which URL."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import File
from maskmill.data.sources.karpathy import train2017_beside
from maskmill.errors import InputError, suggest

UNCHECKED = "#unchecked"
_URL = re.compile(r"(https?|ftp)://")
_HUB_DATASET = re.compile(
    r"(?:hf://|https://huggingface\.co/)datasets/([\w.-]+/[\w.-]+(?:@[\w.-]+)?)/?"
)


@dataclass(frozen=True)
class Located:
    key: str  # SOURCE/NAME, which is also its place in the data folder
    file: File
    path: Path
    url: str | None  # It may end in UNCHECKED.
    named: bool = False  # The user gave its path.

    @property
    def present(self) -> bool:
        return _present(self.path)


def _present(path: Path) -> bool:
    # Snakemake makes an output's folder before the job, and leaves it empty after a failure.
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def key_of(source: str, file: File) -> str:
    return f"{file.home or source}/{file.names[0]}"


def known_files() -> Iterator[tuple[str, File]]:
    for name, source in SOURCES.items():
        listed = [source.links.file] if source.links else []
        yield from ((key_of(name, file), file) for file in (*source.files.values(), *listed))


def hub_dataset(place: str) -> str | None:
    """Return OWNER/NAME or OWNER/NAME@REVISION, if `place` is a Hugging Face data set."""
    return found[1] if (found := _HUB_DATASET.fullmatch(place)) else None


def check_mirrors(mirrors: Any) -> dict[str, str]:
    if not isinstance(mirrors or {}, Mapping):
        raise InputError(f"mirrors: expected `key: place` entries, and found {mirrors!r}.")
    files = dict(known_files())
    valid = [*dict.fromkeys(key.partition("/")[0] for key in files), *files]
    for key, place in (mirrors or {}).items():
        if not isinstance(place, str) or not place:
            raise InputError(f"mirrors: {key} is {place!r}. Give a URL or a path.")
        if key not in valid and not any((f.url or "").startswith(str(key)) for f in files.values()):
            raise InputError(
                f"mirrors: {key!r} is no source, no file of one, and the start of no file's URL. "
                + suggest(key, valid)
            )
        is_shards = str(key).endswith("-shards")
        if is_shards and hub_dataset(place):
            continue
        if is_shards and "://" in place.removeprefix("file://"):
            raise InputError(
                f"mirrors: {key} is {place!r}, and shards cannot be fetched from there. Give their "
                "folder, or a Hugging Face data set as hf://datasets/OWNER/NAME."
            )
        if "://" in place.removeprefix("file://") and not _URL.match(place):
            raise InputError(
                f"mirrors: {key} is {place!r}. Give a path, or an http, https or ftp URL."
            )
    return dict(mirrors or {})


def _under(base: str, rest: str) -> str:
    joined = f"{base.removesuffix(UNCHECKED).rstrip('/')}/{rest.lstrip('/')}".rstrip("/")
    return joined + UNCHECKED * base.endswith(UNCHECKED)


def _local(place: str) -> Path:
    return Path(place.removeprefix("file://").removesuffix(UNCHECKED)).expanduser()


def locate(data: Path, source: str, file: File, mirrors: Mapping[str, str]) -> Located:
    """The most specific mirror wins: the file's own, its source's, then that of its URL's start."""
    key, owners = key_of(source, file), dict.fromkeys((source, file.home or source))
    labs = [mirrors[owner] for owner in owners if owner in mirrors]
    starts = sorted((start for start in mirrors if (file.url or "").startswith(start)), key=len)
    choices = [
        *([mirrors[key]] if key in mirrors else []),
        *(_under(lab, file.names[0]) for lab in labs if _URL.match(lab)),
        *(_under(mirrors[start], (file.url or "")[len(start) :]) for start in starts[-1:]),
        file.url,
    ]
    if (url := choices[0]) and hub_dataset(url):  # What other folders hold is not that copy.
        return Located(key, file, data / key, url)
    if url and not _URL.match(url):
        return Located(key, file, _local(url), None, named=True)
    folders = [*(_local(lab) for lab in labs if not _URL.match(lab)), *(data / o for o in owners)]
    places = chain(*(_places(folder, file) for folder in folders), (data / n for n in file.names))
    return Located(key, file, next(filter(_present, places), data / key), url)


def _places(folder: Path, file: File) -> Iterator[Path]:
    """Yield where the file may be in a folder of its source."""
    yield from (folder / name for name in file.names)
    for layout in file.layouts:
        if "*" in layout or "[" in layout:
            yield from (found.parent for found in islice(folder.glob(layout), 1))
        elif "val2017" not in layout or train2017_beside(folder / layout):
            yield folder / layout


def unused_folder(source: str, mirrors: Mapping[str, str]) -> str | None:
    """Return what to tell the user, if the folder named for `source` holds none of its files."""
    if source not in mirrors or _URL.match(mirrors[source]):
        return None
    folder, known = _local(mirrors[source]), SOURCES[source]
    files = [*known.files.values(), *([known.links.file] if known.links else [])]
    files += [file for _, file in known_files() if file.home == source]
    if any(_present(place) for file in files for place in _places(folder, file)):
        return None
    if not folder.is_dir():
        return f"mirrors: {source} is {folder}, which is not a folder. Check the path."
    names = ", ".join(dict.fromkeys(file.names[0] for file in files))
    return (
        f"mirrors: {source} is {folder}, which holds none of {names}, in any layout that "
        f"docs/fetching.md lists. Name each file, as `{key_of(source, files[0])}: PATH`, or "
        "remove the entry."
    )
