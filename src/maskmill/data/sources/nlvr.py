"""Statements to judge: NLVR (Suhr et al., 2017) has one picture, NLVR2 (2019) a pair."""

from collections.abc import Iterator

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import Archive
from maskmill.data.readers.documents import Document
from maskmill.data.sources.base import (
    PARQUET_COPY,
    Example,
    File,
    Reading,
    Source,
    example_of,
    images_in,
)

_PARTS = ("train", "dev", "test1")
_TEXTS = "https://raw.githubusercontent.com/lil-lab/nlvr/master/nlvr2/data"


def _read_pairs(reading: Reading) -> Iterator[Example]:
    for split in _PARTS:
        for place, row in layouts.nlvr2(Document.at(reading.paths[split])):
            yield example_of(place, row, split)


def _read_single(reading: Reading) -> Iterator[Example]:
    files = Archive(reading.paths["release"])
    for split in (split for split in NLVR.splits if files.find(f"{split}.json")):
        for place, line in files.document(f"{split}.json").json_lines():
            identifier = str(line["identifier"])
            # A row has up to six pictures, with its three boxes in every order. We take one.
            names = [f"{split}-{identifier}-{order}.png" for order in range(6)]
            row = {
                "id": identifier,
                "text": line["sentence"],
                "label": line["label"],
                "image": next(filter(files.find, names), names[0]),
                "group": f"{split}-{identifier.split('-')[0]}",
            }
            yield example_of(place, row, split)


NLVR2 = Source(
    "statements",
    _read_pairs,
    images_in(*(f"{part} images" for part in _PARTS)),
    _PARTS,
    files={
        part: File((f"{part}.json",), f"{_TEXTS}/{part}.json", layouts=(f"nlvr2/data/{part}.json",))
        for part in _PARTS
    }
    | {
        f"{p} images": File((f"{p}_img.zip", f"{p}_img", f"images/{p}", p), layouts=PARQUET_COPY)
        for p in _PARTS
    },
    obtain="Ask for the images with the form at https://goo.gl/forms/yS29stWnFWzrDBFH3",
    pictures=2,
    jobs=8,
)
NLVR = Source(
    "statements",
    _read_single,
    images_in("release"),
    splits=("train", "dev", "hidden", "test"),
    files={"release": File(("nlvr.zip", "nlvr1/nlvr.zip"))},
    obtain="Clone https://github.com/lil-lab/nlvr and zip its nlvr folder",
)
