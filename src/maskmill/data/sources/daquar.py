"""DAQUAR's questions about indoor photographs (Malinowski and Fritz, 2014)."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from maskmill.data.sources.base import Archive, Example, File, Reading, Source, picture
from maskmill.errors import InputError
from maskmill.files import lines, read_text


def _read(reading: Reading) -> Iterator[Example]:
    paths = reading.paths
    photos = Archive(paths["photos"])
    file_of = {PurePosixPath(name).stem: name for name in photos}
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
            reading.skipped["questions about images in no split"] += 1
            continue
        # The number would tell a text-only model which picture it is.
        text = re.sub(r"image\d+", "image", question)
        answer = ", ".join(sorted(part.strip() for part in rows[place + 1][1].split(",")))
        photo = picture(file_of.get(named[0], named[0]), photos)
        yield Example(str(place // 2), split_of[named[0]], text, (photo,), (answer,), answer)


DAQUAR = Source(
    "questions",
    _read,
    splits=("train", "dev", "test"),
    files={
        "photos": File(("nyu_depth_images.tar", "images.zip")),
        "pairs": File(("qa.894.raw.txt", "all_qa_pairs.txt")),
        "train": File(("train.txt", "train_images_list.txt")),
        "test": File(("test.txt", "test_images_list.txt")),
    },
    obtain="http://datasets.d2.mpi-inf.mpg.de/mateusz14visual-turing/",
    sizes={"dev": 80},
)
