"""DAQUAR's questions about indoor photographs (Malinowski and Fritz, 2014)."""

import hashlib
import re
from collections.abc import Iterator

from maskmill.core.errors import InputError
from maskmill.core.files import read_text
from maskmill.core.parsing import lines
from maskmill.data.sources.base import Example, File, Reading, Source, images_in


def _read(reading: Reading) -> Iterator[Example]:
    """Yield the questions. In the file, each takes one line and its answer takes the next."""
    paths = reading.paths
    split_of = {
        name: split for split in ("train", "test") for _, name in lines(read_text(paths[split]))
    }
    # There is no official dev split, so the training images with the lowest hashes make one.
    training = [name for name, split in split_of.items() if split == "train"]
    training.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    split_of |= dict.fromkeys(training[: reading.sizes["dev"]], "dev")
    numbered_lines = list(lines(read_text(paths["pairs"])))
    for index in range(0, len(numbered_lines), 2):
        line_number, question = numbered_lines[index]
        place = f"{paths['pairs']}, line {line_number}"
        match = re.search(r"image\d+", question)
        if not match or index + 1 == len(numbered_lines):
            raise InputError(
                f"{place}: expected a question that names its image, as in `image12`, with its "
                "answer on the next line. Fix or remove the pair."
            )
        image = match[0]
        if image not in split_of:
            reading.reject("questions about images in no split", place)
            continue
        # The image's number would tell a text-only model which picture the question is about.
        text = re.sub(r"image\d+", "image", question)
        _, answer_line = numbered_lines[index + 1]
        answer = ", ".join(sorted(part.strip() for part in answer_line.split(",")))
        yield Example(
            str(index // 2), split_of[image], text, (image,), answers=(answer,), consensus=answer
        )


DAQUAR = Source(
    "questions",
    _read,
    images_in("photos"),
    splits=("train", "dev", "test"),
    files={
        "photos": File(("nyu_depth_images.tar", "images.zip")),
        "pairs": File(("qa.894.raw.txt", "all_qa_pairs.txt")),
        "train": File(("train.txt", "train_images_list.txt")),
        "test": File(("test.txt", "test_images_list.txt")),
    },
    obtain="Get them from http://datasets.d2.mpi-inf.mpg.de/mateusz14visual-turing/",
    sizes={"dev": 80},
)
