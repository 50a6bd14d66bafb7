"""SBU and Conceptual Captions: lists of URLs, read once they are webdataset shards."""

from collections.abc import Iterator

from maskmill.data.readers import shards
from maskmill.data.readers.rows import Table
from maskmill.data.readers.tabular import Wanted
from maskmill.data.sources.base import Example, File, Links, ReadImage, Reading, Source, example_of
from maskmill.errors import InputError


def _table(reading: Reading) -> Table:
    folder = reading.paths["shards"]
    # Ready-made copies of CC3M come with its validation set.
    if not (paths := [p for p in shards.shards_in(folder) if "validation" not in p.name]):
        raise InputError(f"{folder}: holds no .tar file. Put the webdataset shards there.")
    return shards.webdataset(folder, paths, None, Wanted(encoding="utf-8"))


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


def _source(name: str, listed: int, jobs: int, url: str, *other_names: str) -> Source:
    return Source(
        "captions",
        _read,
        _images,
        splits=("train",),
        files={"shards": File((f"{name}-shards", f"{name}-wds"))},
        links=Links(File((url.rpartition("/")[2], *other_names), url), listed),
        jobs=jobs,
    )


SBU = _source(
    "sbu",
    1_000_000,
    8,
    "https://www.cs.rice.edu/~vo9/sbucaptions/sbu-captions-all.tar.gz",
    "sbu-captions-all.json",
)
CC3M = _source(
    "cc3m",
    3_318_333,
    16,
    "https://storage.googleapis.com/gcc-data/Train/GCC-training.tsv",
    "Train_GCC-training.tsv",
)
CC12M = _source("cc12m", 12_400_000, 64, "https://storage.googleapis.com/conceptual_12m/cc12m.tsv")
