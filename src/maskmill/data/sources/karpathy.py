"""COCO and Flickr30k captions, in the splits of Karpathy and Fei-Fei (2015)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.readers.rows import Row
from maskmill.data.sources.base import Example, File, Reading, Source, example_of, images_in

# Bytes and SHA-256, as TensorFlow Datasets records them.
_COCO_ZIPS = {
    "train2014": (13510573713, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
    "val2014": (6645013297, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
    "test2015": (13270587935, "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca"),
}


def splits_file(dataset: str) -> File:
    return File(
        ("caption_datasets.zip", f"dataset_{dataset}.json"),
        "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
        "sha256:4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
        36745453,
        home="coco",
    )


def coco_images(folder: str) -> File:
    size, digest = _COCO_ZIPS[folder]
    url = f"http://images.cocodataset.org/zips/{folder}.zip"
    return File((f"{folder}.zip", folder), url, f"sha256:{digest}", size, home="coco")


def karpathy_rows(path: Path, dataset: str) -> Iterator[Row]:
    return layouts.karpathy(document_in(path, f"dataset_{dataset}.json"))


def _read(dataset: str, reading: Reading) -> Iterator[Example]:
    for place, row in karpathy_rows(reading.paths["splits"], dataset):
        name = row["image"].rpartition("/")[2]
        aliases = row["aliases"] if dataset == "coco" else (f"flickr:{name.partition('.')[0]}",)
        yield example_of(place, row, str(row["split"]), pictures=(name,), aliases=aliases)


COCO = Source(
    "captions",
    partial(_read, "coco"),
    images_in("train", "val"),
    splits=("train", "restval", "val", "test"),
    train_splits=("train", "restval"),
    files={
        "splits": splits_file("coco"),
        "train": coco_images("train2014"),
        "val": coco_images("val2014"),
    },
    jobs=8,
    fold_size=1000,
)
FLICKR30K = Source(
    "captions",
    partial(_read, "flickr30k"),
    images_in("photos"),
    splits=("train", "val", "test"),
    files={
        "splits": splits_file("flickr30k"),
        "photos": File(("flickr30k-images.zip", "flickr30k-images", "flickr30k_images")),
    },
    obtain="Ask for the photographs with the form at https://forms.illinois.edu/sec/229675",
    jobs=2,
)
