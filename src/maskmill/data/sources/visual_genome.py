"""Visual Genome's region phrases (Krishna et al., 2017), each with its whole image."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.readers.rows import Row
from maskmill.data.sources.base import Example, File, Reading, Source, example_of, images_in
from maskmill.data.sources.karpathy import COCO, karpathy_rows, splits_file

_IMAGES = "https://cs.stanford.edu/people/rak248/VG_100K_2"
_TEXTS = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
_LEAST_WORDS = 4


def _read(reading: Reading) -> Iterator[Example]:
    paths = reading.paths
    # About half of these images are COCO's. Its evaluation images go whatever else a study holds.
    evaluated = {
        alias
        for _, row in karpathy_rows(paths["coco_splits"], "coco")
        for alias in row["aliases"]
        if row["split"] in COCO.held_out_splits
    }
    aliases, areas, leaked = {}, {}, set()
    for place, image in document_in(paths["image_data"], "image_data.json").records():
        name = f"{image['image_id']}.jpg"
        ids = {site: image.get(f"{site}_id") for site in ("coco", "flickr")}
        aliases[name] = tuple(f"{site}:{n}" for site, n in ids.items() if n is not None)
        areas[name] = image["width"] * image["height"] if reading.largest_regions else 0
        if evaluated.intersection(aliases[name]):
            leaked.add(name)
            reading.reject("images in COCO's val or test split", place)

    def rows() -> Iterator[Row]:
        document = document_in(paths["regions"], "region_descriptions.json")
        return (
            found for found in layouts.visual_genome(document) if found[1]["image"] not in leaked
        )

    for place, row in _largest(rows, areas, reading) if reading.largest_regions else rows():
        yield example_of(place, row, "train", aliases=aliases.get(row["image"], ()))


def _shares(rows: Iterator[Row], areas: dict[str, int]) -> Iterator[float]:
    """Yield each region's share of its image, or -1 if its phrase is short or a repeat."""
    for name, group in itertools.groupby((row for _, row in rows), lambda row: row["image"]):
        regions, best = list(group), dict[str, int]()
        sizes = [region["area"] / max(1, areas.get(name, 0)) for region in regions]
        for n in sorted(range(len(regions)), key=lambda n: -sizes[n]):
            if len(words := str(regions[n]["text"]).lower().split()) >= _LEAST_WORDS:
                best.setdefault(" ".join(words), n)
        kept = set(best.values()) if name in areas else set()
        yield from (size if n in kept else -1 for n, size in enumerate(sizes))


def _largest(
    rows: Callable[[], Iterator[Row]], areas: dict[str, int], reading: Reading
) -> Iterator[Row]:
    """ALBEF's corpus has the longer phrases of large regions. Here a count sets the least size."""
    shares = np.fromiter(_shares(rows(), areas), np.float64)
    is_kept = np.zeros(len(shares), bool)
    is_kept[np.argsort(-shares, kind="stable")[: reading.largest_regions]] = True
    for (place, row), share, kept in zip(rows(), shares, is_kept, strict=True):
        if share < 0:
            reading.reject(f"repeated phrases, and those under {_LEAST_WORDS} words", place)
        elif kept:
            yield place, row
        else:
            reading.reject("phrases of smaller regions", place)


def _text(name: str) -> File:
    return File((f"{name}.zip", name), f"{_TEXTS}/{name}.zip", layouts=(f"annotations/{name}",))


def _images(archive: str, folder: str) -> File:
    elsewhere = (f"images/{folder}", "images/*.jpg")
    return File((archive, folder), f"{_IMAGES}/{archive}", layouts=elsewhere)


VISUAL_GENOME = Source(
    "captions",
    _read,
    images_in("images", "images2"),
    splits=("train",),
    files={
        "images": _images("images.zip", "VG_100K"),
        "images2": _images("images2.zip", "VG_100K_2"),
        "image_data": _text("image_data.json"),
        "regions": _text("region_descriptions.json"),
        "coco_splits": splits_file("coco"),
    },
    jobs=16,
)
