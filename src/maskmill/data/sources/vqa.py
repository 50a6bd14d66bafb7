"""VQA v2 (Goyal et al., 2017). The test answers are secret, so we hold out some val images."""

import hashlib
from collections.abc import Iterator

from maskmill.data.sources.base import Archive, Example, File, Reading, Source, picture
from maskmill.data.sources.karpathy import coco_images
from maskmill.errors import InputError

_FOLDERS = {"train": "train2014", "val": "val2014", "test": "test2015"}


def _holdout(image_ids: set[int], size: int) -> set[int]:
    """The same images on every machine, whatever the order of the files."""
    return set(sorted(image_ids, key=lambda n: hashlib.sha256(str(n).encode()).digest())[:size])


def _read(reading: Reading) -> Iterator[Example]:
    for part, folder in _FOLDERS.items():
        photos = Archive(reading.paths[f"{part} images"])
        asked = Archive(reading.paths[f"{part} questions"])
        questions = asked.json(f"v2_OpenEnded_mscoco_{folder}_questions.json")["questions"]
        answered = {}
        if part != "test":
            given = Archive(reading.paths[f"{part} answers"])
            for row in given.json(f"v2_mscoco_{folder}_annotations.json")["annotations"]:
                crowd = tuple(answer["answer"] for answer in row["answers"])
                answered[row["question_id"]] = (crowd, row["multiple_choice_answer"])
        size = reading.sizes["holdout"] if part == "val" else 0
        held_out = _holdout({question["image_id"] for question in questions}, size)
        for question in questions:
            number, image = question["question_id"], question["image_id"]
            if part != "test" and number not in answered:
                raise InputError(
                    f"{given.path}: has no answers to question {number}. Use the questions and "
                    "annotations of one release."
                )
            yield Example(
                str(number),
                "holdout" if image in held_out else part,
                question["question"],
                (picture(f"COCO_{folder}_{image:012d}.jpg", photos),),
                *answered.get(number, ((), "")),
            )


VQA2 = Source(
    "questions",
    _read,
    splits=("train", "val", "holdout", "test"),
    train_splits=("train", "val"),
    files={f"{part} images": coco_images(folder) for part, folder in _FOLDERS.items()}
    | {f"{p} questions": File((f"v2_Questions_{p.title()}_mscoco.zip",)) for p in _FOLDERS}
    | {f"{p} answers": File((f"v2_Annotations_{p.title()}_mscoco.zip",)) for p in ("train", "val")},
    obtain="https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/ and http://images.cocodataset.org/zips/",
    sizes={"holdout": 1000},
)
