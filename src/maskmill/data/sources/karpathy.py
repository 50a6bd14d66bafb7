"""COCO and Flickr30k captions, in the splits of Karpathy and Fei-Fei (2015)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.readers.rows import Row
from maskmill.data.sources.base import (
    PARQUET_COPY,
    Example,
    File,
    ReadImage,
    Reading,
    Source,
    example_of,
    images_in,
    open_images,
)

# Bytes and SHA-256, as TensorFlow Datasets records them.
_COCO_ZIPS = {
    "train2014": (13510573713, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
    "val2014": (6645013297, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
    "test2015": (13270587935, "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca"),
}
_FLICKR_TARS = ("flickr30k-images.tar", "flickr30k-images.tar.gz")


def splits_file(dataset: str) -> File:
    return File(
        ("caption_datasets.zip", f"dataset_{dataset}.json"),
        "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
        "sha256:4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
        36745453,
        home="coco",
        layouts=(f"karpathy/dataset_{dataset}.json", f"annotations/dataset_{dataset}.json"),
    )


def coco_images(folder: str) -> File:
    size, digest = _COCO_ZIPS[folder]
    url = f"http://images.cocodataset.org/zips/{folder}.zip"
    elsewhere = [f"images/{folder}"]
    if folder != "test2015":
        later = folder.replace("2014", "2017")
        elsewhere += [f"{later}.zip", later, f"images/{later}", *PARQUET_COPY]
    return File((f"{folder}.zip", folder), url, f"sha256:{digest}", size, "coco", tuple(elsewhere))


def train2017_beside(path: Path) -> Path | None:
    """COCO 2017 has the images of 2014, but keeps most of val2014's in train2017."""
    names = ("train2017.zip", "train2017") if path.name.startswith("val2017") else ()
    return next(filter(Path.exists, map(path.with_name, names)), None)


def coco_images_in(reading: Reading) -> ReadImage:
    """From every role whose file is one of COCO's sets of images."""
    paths = [p for role, p in reading.paths.items() if role.endswith(("train", "val", "images"))]
    paths += filter(None, list(map(train2017_beside, paths)))
    of_2017 = [path for path in paths if path.stem.endswith("2017")]
    read = open_images(path for path in paths if path not in of_2017)
    if not of_2017:
        return read
    by_number = open_images(of_2017)

    def read_either(name: str) -> bytes:
        try:
            return read(name)
        except FileNotFoundError:
            return by_number(name.rpartition("_")[2])

    return read_either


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
    coco_images_in,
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
        "photos": File(
            ("flickr30k-images.zip", "flickr30k-images", "flickr30k_images", *_FLICKR_TARS),
            layouts=("images/flickr30k-images", "images/*.jpg", *PARQUET_COPY),
        ),
    },
    obtain="Ask for the photographs with the form at https://forms.illinois.edu/sec/229675, which "
    "gives a .tar.gz. The .zip is that of nlphuji/flickr30k on Hugging Face",
    jobs=2,
)
