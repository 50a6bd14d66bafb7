"""Visual Genome's region phrases (Krishna et al., 2017), each with its whole image."""

from collections.abc import Iterator

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.sources.base import Example, File, Reading, Source, example_of, images_in
from maskmill.data.sources.karpathy import COCO, karpathy_rows, splits_file

_IMAGES = "https://cs.stanford.edu/people/rak248/VG_100K_2"
_TEXTS = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"


def _read(reading: Reading) -> Iterator[Example]:
    paths = reading.paths
    # About half of these images are COCO's. Its evaluation images go whatever else a study holds.
    evaluated = {
        alias
        for _, row in karpathy_rows(paths["coco_splits"], "coco")
        for alias in row["aliases"]
        if row["split"] in COCO.held_out_splits
    }
    aliases, leaked = {}, set()
    for place, image in document_in(paths["image_data"], "image_data.json").records():
        name = f"{image['image_id']}.jpg"
        ids = {site: image.get(f"{site}_id") for site in ("coco", "flickr")}
        aliases[name] = tuple(f"{site}:{n}" for site, n in ids.items() if n is not None)
        if evaluated.intersection(aliases[name]):
            leaked.add(name)
            reading.reject("images in COCO's val or test split", place)
    for place, row in layouts.visual_genome(
        document_in(paths["regions"], "region_descriptions.json")
    ):
        if row["image"] not in leaked:
            yield example_of(place, row, "train", aliases=aliases.get(row["image"], ()))


def _text(name: str) -> File:
    return File((f"{name}.zip", name), f"{_TEXTS}/{name}.zip")


VISUAL_GENOME = Source(
    "captions",
    _read,
    images_in("images", "images2"),
    splits=("train",),
    files={
        "images": File(("images.zip", "VG_100K"), f"{_IMAGES}/images.zip"),
        "images2": File(("images2.zip", "VG_100K_2"), f"{_IMAGES}/images2.zip"),
        "image_data": _text("image_data.json"),
        "regions": _text("region_descriptions.json"),
        "coco_splits": splits_file("coco"),
    },
    jobs=16,
)
