"""COCO and Flickr30k captions, in the splits of Karpathy and Fei-Fei (2015)."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.readers.rows import PlacedRow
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

# Each zip's size in bytes and its SHA-256, as TensorFlow Datasets records them.
_COCO_ZIPS = {
    "train2014": (13510573713, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
    "val2014": (6645013297, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
    "test2015": (13270587935, "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca"),
}
_FLICKR_TARS = ("flickr30k-images.tar", "flickr30k-images.tar.gz")


def splits_file(dataset: str) -> File:
    """Describe Karpathy's file of captions and splits for "coco" or "flickr30k".

    One zip holds both files, and it is kept in COCO's folder.
    """
    return File(
        ("caption_datasets.zip", f"dataset_{dataset}.json"),
        "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
        "sha256:4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
        size=36745453,
        home="coco",
        other_paths=(f"karpathy/dataset_{dataset}.json", f"annotations/dataset_{dataset}.json"),
    )


def coco_images(folder: str) -> File:
    """Describe one of COCO's zips of images: train2014, val2014 or test2015."""
    size, digest = _COCO_ZIPS[folder]
    url = f"http://images.cocodataset.org/zips/{folder}.zip"
    other_paths = [f"images/{folder}"]
    if folder != "test2015":
        folder_2017 = folder.replace("2014", "2017")
        other_paths += [f"{folder_2017}.zip", folder_2017, f"images/{folder_2017}", *PARQUET_COPY]
    names = (f"{folder}.zip", folder)
    return File(names, url, f"sha256:{digest}", size, home="coco", other_paths=tuple(other_paths))


def train2017_beside(path: Path) -> Path | None:
    """If `path` is val2017, return the train2017 zip or folder beside it. Otherwise return None.

    COCO 2017 has the images of 2014, but keeps most of val2014's in train2017.
    """
    if not path.name.startswith("val2017"):
        return None
    candidates = (path.with_name("train2017.zip"), path.with_name("train2017"))
    return next(filter(Path.exists, candidates), None)


def coco_images_in(reading: Reading) -> ReadImage:
    """Return a function that reads COCO's images by their 2014 names, also from a 2017 release."""
    image_roles = [role for role in reading.paths if role.endswith(("train", "val", "images"))]
    paths = [reading.paths[role] for role in image_roles]
    neighbours = [train2017_beside(path) for path in paths]
    paths += [path for path in neighbours if path]
    paths_2017 = [path for path in paths if path.stem.endswith("2017")]
    read_2014 = open_images(path for path in paths if path not in paths_2017)
    if not paths_2017:
        return read_2014
    read_2017 = open_images(paths_2017)

    def read_either(name: str) -> bytes:
        try:
            return read_2014(name)
        except FileNotFoundError:
            # COCO_val2014_000000000042.jpg is called 000000000042.jpg in the 2017 release.
            return read_2017(name.rpartition("_")[2])

    return read_either


def karpathy_rows(path: Path, dataset: str) -> Iterator[PlacedRow]:
    """Yield a row per caption of `dataset`. `path` is its JSON file, or an archive with it."""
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
            other_paths=("images/flickr30k-images", "images/*.jpg", *PARQUET_COPY),
        ),
    },
    obtain="Ask for the photographs with the form at https://forms.illinois.edu/sec/229675, which "
    "gives a .tar.gz. The .zip is that of nlphuji/flickr30k on Hugging Face",
    jobs=2,
)
