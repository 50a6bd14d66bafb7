"""Visual Genome's region phrases (Krishna et al., 2017), each with its whole image."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.readers.rows import PlacedRow
from maskmill.data.sources.base import Example, File, Reading, Source, example_of, images_in
from maskmill.data.sources.karpathy import COCO, karpathy_rows, splits_file

_IMAGES_URL = "https://cs.stanford.edu/people/rak248/VG_100K_2"
_TEXTS_URL = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
_MIN_WORDS = 4


def _read(reading: Reading) -> Iterator[Example]:
    """Yield the regions' phrases, except those of COCO's val and test images."""
    paths = reading.paths
    # About half of these images are COCO's. COCO's evaluation images are always left out, even if
    # the study does not use COCO.
    coco_held_out = {
        alias
        for _, row in karpathy_rows(paths["coco_splits"], "coco")
        for alias in row["aliases"]
        if row["split"] in COCO.held_out_splits
    }
    aliases = {}
    image_areas = {}
    leaked = set()
    for place, image in document_in(paths["image_data"], "image_data.json").records():
        name = f"{image['image_id']}.jpg"
        ids = {site: image.get(f"{site}_id") for site in ("coco", "flickr")}
        aliases[name] = tuple(f"{site}:{n}" for site, n in ids.items() if n is not None)
        image_areas[name] = image["width"] * image["height"] if reading.largest_regions else 0
        if coco_held_out.intersection(aliases[name]):
            leaked.add(name)
            reading.reject("images in COCO's val or test split", place)

    def read_rows() -> Iterator[PlacedRow]:
        document = document_in(paths["regions"], "region_descriptions.json")
        for place, row in layouts.visual_genome(document):
            if row["image"] not in leaked:
                yield place, row

    if reading.largest_regions:
        rows = _largest_regions(read_rows, image_areas, reading)
    else:
        rows = read_rows()
    for place, row in rows:
        yield example_of(place, row, "train", aliases=aliases.get(row["image"], ()))


def _area_fractions(rows: Iterator[PlacedRow], image_areas: dict[str, int]) -> Iterator[float]:
    """Yield the fraction of its image that each region covers, or -1 for a region to leave out.

    A region is left out if its phrase is short, if a larger region of the image has the same
    phrase, or if the image is not in `image_areas` (pixels, by the image's name).
    """
    for name, group in itertools.groupby((row for _, row in rows), lambda row: row["image"]):
        regions = list(group)
        fractions = [region["area"] / max(1, image_areas.get(name, 0)) for region in regions]
        largest_of_phrase: dict[str, int] = {}  # an index into `regions`
        for n in sorted(range(len(regions)), key=lambda n: -fractions[n]):
            words = str(regions[n]["text"]).lower().split()
            if len(words) >= _MIN_WORDS:
                largest_of_phrase.setdefault(" ".join(words), n)
        kept = set(largest_of_phrase.values()) if name in image_areas else set()
        yield from (fraction if n in kept else -1 for n, fraction in enumerate(fractions))


def _largest_regions(
    read_rows: Callable[[], Iterator[PlacedRow]], image_areas: dict[str, int], reading: Reading
) -> Iterator[PlacedRow]:
    """Yield the `reading.largest_regions` regions that cover the most of their images.

    ALBEF's corpus has the longer phrases of large regions. Here the number to keep sets the
    smallest size. The rows are read twice, so that they need not be held in memory.
    """
    fractions = np.fromiter(_area_fractions(read_rows(), image_areas), np.float64)
    is_kept = np.zeros(len(fractions), bool)
    is_kept[np.argsort(-fractions, kind="stable")[: reading.largest_regions]] = True
    for (place, row), fraction, kept in zip(read_rows(), fractions, is_kept, strict=True):
        if fraction < 0:
            reading.reject(f"repeated phrases, and those under {_MIN_WORDS} words", place)
        elif kept:
            yield place, row
        else:
            reading.reject("phrases of smaller regions", place)


def _text_file(name: str) -> File:
    return File(
        (f"{name}.zip", name), f"{_TEXTS_URL}/{name}.zip", other_paths=(f"annotations/{name}",)
    )


def _images_file(archive: str, folder: str) -> File:
    other_paths = (f"images/{folder}", "images/*.jpg")
    return File((archive, folder), f"{_IMAGES_URL}/{archive}", other_paths=other_paths)


VISUAL_GENOME = Source(
    "captions",
    _read,
    images_in("images", "images2"),
    splits=("train",),
    files={
        "images": _images_file("images.zip", "VG_100K"),
        "images2": _images_file("images2.zip", "VG_100K_2"),
        "image_data": _text_file("image_data.json"),
        "regions": _text_file("region_descriptions.json"),
        "coco_splits": splits_file("coco"),
    },
    jobs=16,
)
