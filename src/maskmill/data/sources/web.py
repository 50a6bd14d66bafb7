"""SBU and Conceptual Captions are published as lists of URLs. This reads their crawled images."""

from collections.abc import Iterator
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.data.readers import shards
from maskmill.data.readers.archives import Archive, read_first
from maskmill.data.readers.columns import Wanted
from maskmill.data.readers.documents import Document
from maskmill.data.readers.parquet import ColumnFile, open_parquet
from maskmill.data.readers.rows import PlacedRow, Table
from maskmill.data.sources import base
from maskmill.data.sources.base import PARQUET_COPY, Example, File, Links, Reading, Source

_VILT_LISTS = ("train_annot.json", "annot.json")
_UNPACKED = "[0-9][0-9][0-9][0-9][0-9]"  # a shard's folder, in img2dataset's format `files`


def _is_for_training(path: Path) -> bool:
    """Return False for the validation set in copies of CC3M, and for SBU's list, a tar too."""
    return "validation" not in path.name and "sbu-captions" not in path.name


def _vilt_table(listing: Path) -> Table:
    """Open ViLT's list of [path, caption] pairs, whose paths are from the machine that made it."""
    images = Archive(listing.parent)

    def rows() -> Iterator[PlacedRow]:
        for number, pair in enumerate(Document.at(listing).json("items", "item")):
            if not isinstance(pair, list) or len(pair) != 2:
                raise InputError(f"{listing}, item {number}: expected [path, caption]. Fix it.")
            name = "/".join(["images_train", *str(pair[0]).split("/")[-2:]])
            yield f"{listing}, item {number}", {"image": name, "text": pair[1]}

    return Table("vilt", rows(), own_images=lambda name: read_first(name, images))


def _parquet_table(paths: list[Path]) -> Table:
    columns = ColumnFile(paths[0]).file_columns()
    if not columns:
        raise InputError(
            f"{paths[0]}: this file holds no images. If it is the list of URLs, name it in "
            "`mirrors` as that file, and not as the source's folder."
        )
    return open_parquet(paths, Wanted(("image", "text"), named={"image": columns[0]}))


def _open_crawl(reading: Reading) -> Table:
    """Open the crawled images: in ViLT's layout, as shards (tars or folders), or as Parquet."""
    folder = reading.paths["shards"]
    for name in _VILT_LISTS:
        if (folder / name).is_file():
            return _vilt_table(folder / name)
    shard_paths = sorted(path for path in folder.glob(_UNPACKED) if any(path.glob("*.jpg")))
    if not shard_paths:
        shard_paths = list(filter(_is_for_training, shards.shards_in(folder)))
    if shard_paths:
        # Each of these images has one caption, and all are for training.
        wanted = Wanted(("image", "text"), encoding="utf-8", accept=(shards.LINE_BREAKS,))
        return shards.open_webdataset(folder, shard_paths, None, wanted)
    parquet_paths = sorted(filter(_is_for_training, folder.rglob("*.parquet")))
    if parquet_paths:
        return _parquet_table(parquet_paths)
    raise InputError(
        f"{folder}: holds no .tar file. Put the webdataset shards there, or another layout that "
        "docs/fetching.md lists."
    )


def _read(reading: Reading) -> Iterator[Example]:
    for place, row in _open_crawl(reading).rows:
        if "problem" in row:
            reading.reject(row["problem"], place)
        else:
            yield base.example_of(place, row, "train", id=row["image"])


def _images(reading: Reading) -> base.ReadImage:
    own_images = _open_crawl(reading).own_images
    assert own_images
    return own_images


def _source(name: str, jobs: int, links: Links) -> Source:
    other_paths = ("*.tar", f"{_UNPACKED}_stats.json", "*annot.json", *PARQUET_COPY)
    files = {"shards": File((f"{name}-shards", f"{name}-wds"), other_paths=other_paths)}
    return Source("captions", _read, _images, ("train",), files=files, links=links, jobs=jobs)


def _url_list(url: str, *other_names: str) -> File:
    return File((url.rpartition("/")[2], *other_names), url)


_SBU_LIST = _url_list(
    "https://www.cs.rice.edu/~vo9/sbucaptions/sbu-captions-all.tar.gz", "sbu-captions-all.json"
)
_CC3M_LIST = _url_list(
    "https://storage.googleapis.com/gcc-data/Train/GCC-training.tsv", "Train_GCC-training.tsv"
)
_CC12M_LIST = _url_list("https://storage.googleapis.com/conceptual_12m/cc12m.tsv")

SBU = _source("sbu", 8, Links(_SBU_LIST, 1_000_000, threads=4))  # All its images are Flickr's.
CC3M = _source("cc3m", 16, Links(_CC3M_LIST, 3_318_333, threads=32, copy="pixparse/cc3m-wds"))
CC12M = _source("cc12m", 64, Links(_CC12M_LIST, 12_400_000, threads=32, copy="pixparse/cc12m-wds"))
