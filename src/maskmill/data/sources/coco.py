"""COCO, and the data sets that share its images or its file of splits.

COCO and Flickr30k have the splits of Karpathy and Fei-Fei (2015). Visual Genome (Krishna et al.,
2017) gives each region's phrase with the whole image. The test answers of VQA v2 (Goyal et al.,
2017) are secret, so some of its val images are held out.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from maskmill.core.errors import InputError
from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.readers.rows import PlacedRow
from maskmill.data.sources import base
from maskmill.data.sources.base import PARQUET_COPY, Example, File, Reading, Source, example_of

# Each zip's size in bytes and its SHA-256, as TensorFlow Datasets records them.
_COCO_ZIPS = {
    "train2014": (13510573713, "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775"),
    "val2014": (6645013297, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
    "test2015": (13270587935, "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca"),
}
_FLICKR_TARS = ("flickr30k-images.tar", "flickr30k-images.tar.gz")


def _splits_file(dataset: str) -> File:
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


def _coco_images(folder: str) -> File:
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


def _open_coco(reading: Reading) -> base.ReadImage:
    """Return a function that reads COCO's images by their 2014 names, also from a 2017 release."""
    image_roles = [role for role in reading.paths if role.endswith(("train", "val", "images"))]
    paths = [reading.paths[role] for role in image_roles]
    neighbours = [train2017_beside(path) for path in paths]
    paths += [path for path in neighbours if path]
    paths_2017 = [path for path in paths if path.stem.endswith("2017")]
    read_2014 = base.open_images(path for path in paths if path not in paths_2017)
    if not paths_2017:
        return read_2014
    read_2017 = base.open_images(paths_2017)

    def read_either(name: str) -> bytes:
        try:
            return read_2014(name)
        except FileNotFoundError:
            # COCO_val2014_000000000042.jpg is called 000000000042.jpg in the 2017 release.
            return read_2017(name.rpartition("_")[2])

    return read_either


def _karpathy_rows(path: Path, dataset: str) -> Iterator[PlacedRow]:
    """Yield a row per caption of `dataset`. `path` is its JSON file, or an archive with it."""
    return layouts.karpathy(document_in(path, f"dataset_{dataset}.json"))


def _read_karpathy(dataset: str, reading: Reading) -> Iterator[Example]:
    for place, row in _karpathy_rows(reading.paths["splits"], dataset):
        name = row["image"].rpartition("/")[2]
        aliases = row["aliases"] if dataset == "coco" else (f"flickr:{name.partition('.')[0]}",)
        yield example_of(place, row, str(row["split"]), pictures=(name,), aliases=aliases)


COCO = Source(
    "captions",
    partial(_read_karpathy, "coco"),
    _open_coco,
    splits=("train", "restval", "val", "test"),
    train_splits=("train", "restval"),
    files={
        "splits": _splits_file("coco"),
        "train": _coco_images("train2014"),
        "val": _coco_images("val2014"),
    },
    jobs=8,
    fold_size=1000,
)
FLICKR30K = Source(
    "captions",
    partial(_read_karpathy, "flickr30k"),
    base.images_in("photos"),
    splits=("train", "val", "test"),
    files={
        "splits": _splits_file("flickr30k"),
        "photos": File(
            ("flickr30k-images.zip", "flickr30k-images", "flickr30k_images", *_FLICKR_TARS),
            other_paths=("images/flickr30k-images", "images/*.jpg", *PARQUET_COPY),
        ),
    },
    obtain="Ask for the photographs with the form at https://forms.illinois.edu/sec/229675, which "
    "gives a .tar.gz. The .zip is that of nlphuji/flickr30k on Hugging Face",
    jobs=2,
)

_GENOME_IMAGES = "https://cs.stanford.edu/people/rak248/VG_100K_2"
_GENOME_TEXTS = "https://homes.cs.washington.edu/~ranjay/visualgenome/data/dataset"
_MIN_WORDS = 4


def _read_genome(reading: Reading) -> Iterator[Example]:
    """Yield the regions' phrases, except those of COCO's val and test images."""
    paths = reading.paths
    # About half of these images are COCO's. COCO's evaluation images are always left out, even if
    # the study does not use COCO.
    coco_held_out = {
        alias
        for _, row in _karpathy_rows(paths["coco_splits"], "coco")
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

    rows = (
        _largest_regions(read_rows, image_areas, reading)
        if reading.largest_regions
        else read_rows()
    )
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


def _genome_texts(name: str) -> File:
    return File(
        (f"{name}.zip", name), f"{_GENOME_TEXTS}/{name}.zip", other_paths=(f"annotations/{name}",)
    )


def _genome_images(archive: str, folder: str) -> File:
    other_paths = (f"images/{folder}", "images/*.jpg")
    return File((archive, folder), f"{_GENOME_IMAGES}/{archive}", other_paths=other_paths)


VISUAL_GENOME = Source(
    "captions",
    _read_genome,
    base.images_in("images", "images2"),
    splits=("train",),
    files={
        "images": _genome_images("images.zip", "VG_100K"),
        "images2": _genome_images("images2.zip", "VG_100K_2"),
        "image_data": _genome_texts("image_data.json"),
        "regions": _genome_texts("region_descriptions.json"),
        "coco_splits": _splits_file("coco"),
    },
    jobs=16,
)

_FOLDERS = {"train": "train2014", "val": "val2014", "test": "test2015"}
_QUESTIONS = "v2_OpenEnded_mscoco_{}_questions.json"
_ANSWERS = "v2_mscoco_{}_annotations.json"


def _read_vqa(reading: Reading) -> Iterator[Example]:
    for split, folder in _FOLDERS.items():
        if f"{split} questions" not in reading.paths:  # The study leaves this split out.
            continue
        questions = document_in(reading.paths[f"{split} questions"], _QUESTIONS.format(folder))
        annotations = None
        held_out: set[int] = set()
        if split != "test":
            annotations = document_in(reading.paths[f"{split} answers"], _ANSWERS.format(folder))
        if split == "val":
            image_ids = {question["image_id"] for _, question in questions.records("questions")}
            held_out = base.lowest_hashes(image_ids, reading.sizes["holdout"])
        for place, row in layouts.vqa(questions, annotations):
            if annotations and "answer" not in row:
                raise InputError(
                    f"{annotations.name}: the file has no answers to question {row['id']}. Use the "
                    "questions and annotations of one release."
                )
            image_id = row["image_id"]
            yield example_of(
                place,
                row,
                "holdout" if image_id in held_out else split,
                pictures=(f"COCO_{folder}_{image_id:012d}.jpg",),
                aliases=(f"coco:{image_id}",),
            )


def _vqa_zip(content: str, split: str, member_template: str) -> File:
    """Describe the zip of a split's "Questions" or "Annotations", or the JSON file inside it."""
    name = f"v2_{content}_{split.title()}_mscoco.zip"
    url = f"https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/{name}"
    member = member_template.format(_FOLDERS[split])
    return File((name, member), url, other_paths=(f"annotations/{member}",))


VQA2 = Source(
    "questions",
    _read_vqa,
    _open_coco,
    splits=("train", "val", "holdout", "test"),
    train_splits=("train", "val"),
    files={f"{split} images": _coco_images(folder) for split, folder in _FOLDERS.items()}
    | {f"{split} questions": _vqa_zip("Questions", split, _QUESTIONS) for split in _FOLDERS}
    | {f"{split} answers": _vqa_zip("Annotations", split, _ANSWERS) for split in ("train", "val")},
    sizes={"holdout": 1000},
    jobs=8,
    optional={"test": ("test images", "test questions")},
)
