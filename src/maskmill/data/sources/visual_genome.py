"""Visual Genome's region phrases (Krishna et al., 2017), each with its whole image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.data.sources.base import Archive, Example, File, Reading, Source, picture
from maskmill.data.sources.karpathy import COCO, COCO_SPLITS, karpathy_images
from maskmill.files import parse_json, read_text


def _records(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".zip":
        return Archive(path).json(path.stem)
    return parse_json(read_text(path), str(path))


def _read(reading: Reading) -> Iterator[Example]:
    paths = reading.paths
    # About half of these images are COCO's, and some of those are its evaluation images.
    evaluated = {
        image["cocoid"]
        for image in karpathy_images(paths["coco_splits"], "coco")
        if image["split"] not in COCO.train_splits
    }
    leaked = {i["image_id"] for i in _records(paths["image_data"]) if i["coco_id"] in evaluated}
    reading.skipped["images in COCO's val or test split"] = len(leaked)
    archives = Archive(paths["images"]), Archive(paths["images2"])
    for image in _records(paths["regions"]):
        for region in image["regions"]:
            if region["image_id"] not in leaked:
                photo = picture(f"{region['image_id']}.jpg", *archives)
                yield Example(str(region["region_id"]), "train", region["phrase"], (photo,))


VISUAL_GENOME = Source(
    "captions",
    _read,
    splits=("train",),
    files={
        "images": File(("images.zip", "VG_100K")),
        "images2": File(("images2.zip", "VG_100K_2")),
        "image_data": File(("image_data.json.zip", "image_data.json")),
        "regions": File(("region_descriptions.json.zip", "region_descriptions.json")),
        "coco_splits": COCO_SPLITS,
    },
    obtain="https://homes.cs.washington.edu/~ranjay/visualgenome/",
)
