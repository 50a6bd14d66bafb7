"""VQA v2 (Goyal et al., 2017). The test answers are secret, so we hold out some val images."""

import hashlib
from collections.abc import Iterator

from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.sources.base import Example, File, Reading, Source, example_of
from maskmill.data.sources.karpathy import coco_images, coco_images_in
from maskmill.errors import InputError

_FOLDERS = {"train": "train2014", "val": "val2014", "test": "test2015"}
_QUESTIONS = "v2_OpenEnded_mscoco_{}_questions.json"
_ANSWERS = "v2_mscoco_{}_annotations.json"


def _holdout(image_ids: set[int], size: int) -> set[int]:
    """The same images on every machine, whatever the order of the files."""
    return set(sorted(image_ids, key=lambda n: hashlib.sha256(str(n).encode()).digest())[:size])


def _read(reading: Reading) -> Iterator[Example]:
    for part, folder in _FOLDERS.items():
        if f"{part} questions" not in reading.paths:  # The study leaves it out.
            continue
        asked = document_in(reading.paths[f"{part} questions"], _QUESTIONS.format(folder))
        given, held_out = None, set()
        if part != "test":
            given = document_in(reading.paths[f"{part} answers"], _ANSWERS.format(folder))
        if part == "val":
            image_ids = {question["image_id"] for _, question in asked.records("questions")}
            held_out = _holdout(image_ids, reading.sizes["holdout"])
        for place, row in layouts.vqa(asked, given):
            if given and "answer" not in row:
                raise InputError(
                    f"{given.name}: has no answers to question {row['id']}. Use the questions and "
                    "annotations of one release."
                )
            image = row["image_id"]
            yield example_of(
                place,
                row,
                "holdout" if image in held_out else part,
                pictures=(f"COCO_{folder}_{image:012d}.jpg",),
                aliases=(f"coco:{image}",),
            )


def _zip(what: str, part: str, member: str) -> File:
    name = f"v2_{what}_{part.title()}_mscoco.zip"
    url = f"https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/{name}"
    member = member.format(_FOLDERS[part])
    return File((name, member), url, layouts=(f"annotations/{member}",))


VQA2 = Source(
    "questions",
    _read,
    coco_images_in,
    splits=("train", "val", "holdout", "test"),
    train_splits=("train", "val"),
    files={f"{part} images": coco_images(folder) for part, folder in _FOLDERS.items()}
    | {f"{part} questions": _zip("Questions", part, _QUESTIONS) for part in _FOLDERS}
    | {f"{part} answers": _zip("Annotations", part, _ANSWERS) for part in ("train", "val")},
    sizes={"holdout": 1000},
    jobs=8,
    optional={"test": ("test images", "test questions")},
)
