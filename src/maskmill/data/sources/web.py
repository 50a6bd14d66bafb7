"""SBU and Conceptual Captions: lists of URLs, read once their images have been gathered."""

from collections.abc import Iterator
from pathlib import Path

from maskmill.data.readers import shards
from maskmill.data.readers.archives import Archive, read_first
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import Row, Table
from maskmill.data.readers.tabular import Wanted
from maskmill.data.sources.base import (
    PARQUET_COPY,
    Example,
    File,
    Links,
    ReadImage,
    Reading,
    Source,
    example_of,
)
from maskmill.errors import InputError

_VILT_LISTS = ("train_annot.json", "annot.json")
_UNPACKED = "[0-9][0-9][0-9][0-9][0-9]"  # a shard in img2dataset's format `files`


def _is_for_training(path: Path) -> bool:
    """Ready-made copies of CC3M come with its validation set, and SBU's list is a tar too."""
    return "validation" not in path.name and "sbu-captions" not in path.name


def _vilt_table(listing: Path) -> Table:
    """ViLT's list has (path, caption) pairs, with the paths of the machine that made it."""
    images = Archive(listing.parent)

    def rows() -> Iterator[Row]:
        for number, pair in enumerate(Document.at(listing).json("items", "item")):
            if not isinstance(pair, list) or len(pair) != 2:
                raise InputError(f"{listing}, item {number}: expected [path, caption]. Mend it.")
            name = "/".join(["images_train", *str(pair[0]).split("/")[-2:]])
            yield f"{listing}, item {number}", {"image": name, "text": pair[1]}

    return Table("vilt", rows(), own_images=lambda name: read_first(name, images))


def _parquet_table(paths: list[Path]) -> Table:
    from maskmill.data.readers.parquet import ParquetFiles, image_columns, parquet

    if not (columns := image_columns(ParquetFiles(paths).open(0))):
        raise InputError(
            f"{paths[0]}: holds no images. If it is the list of URLs, name it in `mirrors` as "
            "that file, and not as the source's folder."
        )
    return parquet(paths, Wanted(("image", "text"), named={"image": columns[0]}))


def _table(reading: Reading) -> Table:
    folder = reading.paths["shards"]
    if listing := next((p for name in _VILT_LISTS if (p := folder / name).is_file()), None):
        return _vilt_table(listing)
    unpacked = sorted(path for path in folder.glob(_UNPACKED) if any(path.glob("*.jpg")))
    if paths := unpacked or [p for p in shards.shards_in(folder) if _is_for_training(p)]:
        return shards.webdataset(folder, paths, None, Wanted(encoding="utf-8"))
    if paths := sorted(filter(_is_for_training, folder.rglob("*.parquet"))):
        return _parquet_table(paths)
    raise InputError(
        f"{folder}: holds no .tar file. Put the webdataset shards there, or another layout that "
        "docs/fetching.md lists."
    )


def _read(reading: Reading) -> Iterator[Example]:
    for place, row in _table(reading).rows:
        if "problem" in row:
            reading.reject(row["problem"], place)
        else:
            yield example_of(place, row, "train", id=row["image"])


def _images(reading: Reading) -> ReadImage:
    own_images = _table(reading).own_images
    assert own_images
    return own_images


def _source(name: str, jobs: int, links: Links) -> Source:
    elsewhere = ("*.tar", f"{_UNPACKED}_stats.json", "*annot.json", *PARQUET_COPY)
    files = {"shards": File((f"{name}-shards", f"{name}-wds"), layouts=elsewhere)}
    return Source("captions", _read, _images, ("train",), files=files, links=links, jobs=jobs)


def _list(url: str, *other_names: str) -> File:
    return File((url.rpartition("/")[2], *other_names), url)


_SBU_LIST = _list(
    "https://www.cs.rice.edu/~vo9/sbucaptions/sbu-captions-all.tar.gz", "sbu-captions-all.json"
)
_CC3M_LIST = _list(
    "https://storage.googleapis.com/gcc-data/Train/GCC-training.tsv", "Train_GCC-training.tsv"
)
_CC12M_LIST = _list("https://storage.googleapis.com/conceptual_12m/cc12m.tsv")

SBU = _source("sbu", 8, Links(_SBU_LIST, 1_000_000, threads=4))  # All its images are Flickr's.
CC3M = _source("cc3m", 16, Links(_CC3M_LIST, 3_318_333, threads=32, copy="pixparse/cc3m-wds"))
CC12M = _source("cc12m", 64, Links(_CC12M_LIST, 12_400_000, threads=32, copy="pixparse/cc12m-wds"))
