"""VQA v2 (Goyal et al., 2017). The test answers are secret, so some val images are held out."""

import hashlib
from collections.abc import Iterator

from maskmill.core.errors import InputError
from maskmill.data.readers import layouts
from maskmill.data.readers.archives import document_in
from maskmill.data.sources.base import Example, File, Reading, Source, example_of
from maskmill.data.sources.karpathy import coco_images, coco_images_in

_FOLDERS = {"train": "train2014", "val": "val2014", "test": "test2015"}
_QUESTIONS = "v2_OpenEnded_mscoco_{}_questions.json"
_ANSWERS = "v2_mscoco_{}_annotations.json"


def _choose_holdout(image_ids: set[int], size: int) -> set[int]:
    """Choose `size` images by hash, so that neither the machine nor the files' order matters."""
    return set(sorted(image_ids, key=lambda n: hashlib.sha256(str(n).encode()).digest())[:size])


def _read(reading: Reading) -> Iterator[Example]:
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
            held_out = _choose_holdout(image_ids, reading.sizes["holdout"])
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


def _zip_file(content: str, split: str, member_template: str) -> File:
    """Describe the zip of a split's "Questions" or "Annotations", or the JSON file inside it."""
    name = f"v2_{content}_{split.title()}_mscoco.zip"
    url = f"https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa/{name}"
    member = member_template.format(_FOLDERS[split])
    return File((name, member), url, other_paths=(f"annotations/{member}",))


VQA2 = Source(
    "questions",
    _read,
    coco_images_in,
    splits=("train", "val", "holdout", "test"),
    train_splits=("train", "val"),
    files={f"{split} images": coco_images(folder) for split, folder in _FOLDERS.items()}
    | {f"{split} questions": _zip_file("Questions", split, _QUESTIONS) for split in _FOLDERS}
    | {f"{split} answers": _zip_file("Annotations", split, _ANSWERS) for split in ("train", "val")},
    sizes={"holdout": 1000},
    jobs=8,
    optional={"test": ("test images", "test questions")},
)
