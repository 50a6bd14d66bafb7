"""DAQUAR's questions about indoor photographs (Malinowski and Fritz, 2014)."""

import hashlib
import re
from collections.abc import Iterator

from maskmill.data.sources.base import Example, File, Reading, Source, images_in
from maskmill.errors import InputError
from maskmill.files import read_text
from maskmill.parsing import lines


def _read(reading: Reading) -> Iterator[Example]:
    paths = reading.paths
    split_of = {
        name: split for split in ("train", "test") for _, name in lines(read_text(paths[split]))
    }
    # There is no official dev split, so some training images make one.
    training = [name for name, split in split_of.items() if split == "train"]
    training.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    split_of |= dict.fromkeys(training[: reading.sizes["dev"]], "dev")
    rows = list(lines(read_text(paths["pairs"])))
    for place in range(0, len(rows), 2):
        number, question = rows[place]
        named = re.search(r"image\d+", question)
        if not named or place + 1 == len(rows):
            raise InputError(
                f"{paths['pairs']}, line {number}: expected a question that names its image, as "
                "in `image12`, with its answer on the next line. Mend or remove the pair."
            )
        if named[0] not in split_of:
            reading.reject("questions about images in no split", f"{paths['pairs']}, line {number}")
            continue
        # The number would tell a text-only model which picture it is.
        text = re.sub(r"image\d+", "image", question)
        answer = ", ".join(sorted(part.strip() for part in rows[place + 1][1].split(",")))
        yield Example(str(place // 2), split_of[named[0]], text, (named[0],), (answer,), answer)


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
