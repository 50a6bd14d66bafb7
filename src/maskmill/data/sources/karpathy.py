"""COCO and Flickr30k captions, in the splits of Karpathy and Fei-Fei (2015)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from maskmill.data.sources.base import Archive, Example, File, Reading, Source, picture
from maskmill.files import parse_json, read_text

_SPLITS_URL = "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip"
COCO_SPLITS = File(("dataset_coco.json", "caption_datasets.zip"), home="coco")


def coco_images(folder: str) -> File:
    return File((f"{folder}.zip", folder), home="coco")


def karpathy_images(path: Path, dataset: str) -> list[dict[str, Any]]:
    if path.suffix == ".zip":
        return Archive(path).json(f"dataset_{dataset}.json")["images"]
    return parse_json(read_text(path), str(path))["images"]


def _read(dataset: str, reading: Reading) -> Iterator[Example]:
    archives = [Archive(path) for role, path in reading.paths.items() if role != "splits"]
    for image in karpathy_images(reading.paths["splits"], dataset):
        photo = picture(image["filename"], *archives)
        for sentence in image["sentences"]:
            yield Example(str(sentence["sentid"]), image["split"], sentence["raw"], (photo,))


COCO = Source(
    "captions",
    partial(_read, "coco"),
    splits=("train", "restval", "val", "test"),
    train_splits=("train", "restval"),
    files={"splits": COCO_SPLITS, "train": coco_images("train2014"), "val": coco_images("val2014")},
    obtain=f"http://images.cocodataset.org/zips/ and {_SPLITS_URL}",
)
FLICKR30K = Source(
    "captions",
    partial(_read, "flickr30k"),
    splits=("train", "val", "test"),
    files={
        "splits": File(("dataset_flickr30k.json", "caption_datasets.zip")),
        "photos": File(("flickr30k-images.zip", "flickr30k-images")),
    },
    obtain=f"the form at https://forms.illinois.edu/sec/229675 and {_SPLITS_URL}",
)
