"""True or false statements about one image (NLVR; Suhr et al., 2017) or two (NLVR2; 2019)."""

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

_NLVR2_SPLITS = ("train", "dev", "test1")
_TEXTS_URL = "https://raw.githubusercontent.com/lil-lab/nlvr/master/nlvr2/data"


def _read_nlvr2(reading: Reading) -> Iterator[Example]:
    for split in _NLVR2_SPLITS:
        for place, row in layouts.nlvr2(Document.at(reading.paths[split])):
            yield example_of(place, row, split)


def _read_nlvr(reading: Reading) -> Iterator[Example]:
    files = Archive(reading.paths["release"])
    for split in NLVR.splits:
        if not files.find(f"{split}.json"):
            continue
        for place, record in files.document(f"{split}.json").json_lines():
            identifier = str(record["identifier"])
            # A record has up to six images, one for each order of its three boxes. The first that
            # exists is used.
            names = [f"{split}-{identifier}-{order}.png" for order in range(6)]
            row = {
                "id": identifier,
                "text": record["sentence"],
                "label": record["label"],
                "image": next(filter(files.find, names), names[0]),
                # Examples with the same prefix have the same sentence. Consistency is over those.
                "group": f"{split}-{identifier.split('-')[0]}",
            }
            yield example_of(place, row, split)


NLVR2 = Source(
    "statements",
    _read_nlvr2,
    images_in(*(f"{split} images" for split in _NLVR2_SPLITS)),
    _NLVR2_SPLITS,
    files={
        split: File(
            (f"{split}.json",),
            f"{_TEXTS_URL}/{split}.json",
            other_paths=(f"nlvr2/data/{split}.json",),
        )
        for split in _NLVR2_SPLITS
    }
    | {
        f"{split} images": File(
            (f"{split}_img.zip", f"{split}_img", f"images/{split}", split), other_paths=PARQUET_COPY
        )
        for split in _NLVR2_SPLITS
    },
    obtain="Ask for the images with the form at https://goo.gl/forms/yS29stWnFWzrDBFH3",
    pictures=2,
    jobs=8,
)
NLVR = Source(
    "statements",
    _read_nlvr,
    images_in("release"),
    splits=("train", "dev", "hidden", "test"),
    files={"release": File(("nlvr.zip", "nlvr1/nlvr.zip"))},
    obtain="Clone https://github.com/lil-lab/nlvr and zip its nlvr folder",
)
