"""The published data sets that share no file with another.

Flickr8k (Hodosh et al., 2013), DAQUAR (Malinowski and Fritz, 2014), NLVR and NLVR2 (Suhr et al.,
2017 and 2019), Winoground (Thrush et al., 2022), and the videos of MSR-VTT (Xu et al., 2016) in the
1k-A split of Yu et al. (2018).
"""

import re
from collections.abc import Iterator

from maskmill.core.errors import InputError
from maskmill.data.readers import layouts
from maskmill.data.readers.archives import Archive
from maskmill.data.readers.columns import Wanted
from maskmill.data.readers.delimited import UNQUOTED_COMMAS, open_delimited
from maskmill.data.readers.documents import Document
from maskmill.data.sources import base
from maskmill.data.sources.base import PARQUET_COPY, Example, File, Reading, Source, example_of

_FLICKR8K_URL = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
_FLICKR8K_SPLITS = ("train", "dev", "test")


def _read_flickr8k(reading: Reading) -> Iterator[Example]:
    archive = Archive(reading.paths["text"])
    split_of = {
        name: split
        for split in _FLICKR8K_SPLITS
        for _, name in archive.document(f"Flickr_8k.{split}Images.txt").lines()
    }
    captioned = set()
    for place, line in archive.document("Flickr8k.token.txt").lines():
        key, _, caption = line.partition("\t")
        name, hash_sign, _ = key.partition("#")
        if not hash_sign:
            raise InputError(
                f"{place}: expected `photo.jpg#0`, a tab and a caption, but found {line[:60]!r}. "
                "Fix or remove that line."
            )
        if name in split_of:
            captioned.add(name)
            aliases = (f"flickr:{name.partition('_')[0]}",)
            yield Example(key, split_of[name], caption, (name,), aliases=aliases, place=place)
        else:
            reading.reject("captions of photos in no split", place)
    uncaptioned = sorted(split_of.keys() - captioned)
    if uncaptioned:
        raise InputError(
            f"{archive.path}: Flickr8k.token.txt has no caption for {len(uncaptioned)} listed "
            f"photos, such as {uncaptioned[0]}. It may be cut off: get it again."
        )


def _flickr8k_zip(name: str, md5: str, size: int, *folders: str) -> File:
    """Describe a zip of `size` bytes, for which any of the unpacked `folders` can stand in."""
    return File((name, *folders), f"{_FLICKR8K_URL}/{name}", f"md5:{md5}", size)


FLICKR8K = Source(
    "captions",
    _read_flickr8k,
    base.images_in("photos"),
    _FLICKR8K_SPLITS,
    files={
        "photos": _flickr8k_zip(
            "Flickr8k_Dataset.zip",
            "f18a1e2920de5bd84dae7cf08ec78978",
            1115419746,
            "Flicker8k_Dataset",
        ),
        "text": _flickr8k_zip(
            "Flickr8k_text.zip", "bf6c1abcb8e4a833b7f922104de18627", 2340801, "Flickr8k_text"
        ),
    },
)


def _read_daquar(reading: Reading) -> Iterator[Example]:
    """Yield the questions. In the file, each takes one line and its answer takes the next."""
    paths = reading.paths
    split_of = {
        name: split for split in ("train", "test") for _, name in Document.at(paths[split]).lines()
    }
    training = [name for name, split in split_of.items() if split == "train"]
    # There is no official dev split.
    split_of |= dict.fromkeys(base.lowest_hashes(training, reading.sizes["dev"]), "dev")
    numbered_lines = list(Document.at(paths["pairs"]).lines())
    for index in range(0, len(numbered_lines), 2):
        place, question = numbered_lines[index]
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
    _read_daquar,
    base.images_in("photos"),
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

_NLVR2_SPLITS = ("train", "dev", "test1")
_NLVR2_URL = "https://raw.githubusercontent.com/lil-lab/nlvr/master/nlvr2/data"


def _read_nlvr2(reading: Reading) -> Iterator[Example]:
    for split in _NLVR2_SPLITS:
        for place, row in layouts.nlvr2(Document.at(reading.paths[split])):
            yield example_of(place, row, split)


def _read_nlvr(reading: Reading) -> Iterator[Example]:
    files = Archive(reading.paths["release"])
    for split in NLVR.splits:
        if not files.find(f"{split}.json"):
            continue
        for place, record in files.document(f"{split}.json").json_lines():
            identifier = str(record["identifier"])
            # A record has up to six images, one for each order of its three boxes. The first that
            # exists is used.
            names = [f"{split}-{identifier}-{order}.png" for order in range(6)]
            row = {
                "id": identifier,
                "text": record["sentence"],
                "label": record["label"],
                "image": next(filter(files.find, names), names[0]),
                # Examples with the same prefix have the same sentence. Consistency is over those.
                "group": f"{split}-{identifier.split('-')[0]}",
            }
            yield example_of(place, row, split)


NLVR2 = Source(
    "statements",
    _read_nlvr2,
    base.images_in(*(f"{split} images" for split in _NLVR2_SPLITS)),
    _NLVR2_SPLITS,
    files={
        split: File(
            (f"{split}.json",),
            f"{_NLVR2_URL}/{split}.json",
            other_paths=(f"nlvr2/data/{split}.json",),
        )
        for split in _NLVR2_SPLITS
    }
    | {
        f"{split} images": File(
            (f"{split}_img.zip", f"{split}_img", f"images/{split}", split), other_paths=PARQUET_COPY
        )
        for split in _NLVR2_SPLITS
    },
    obtain="Ask for the images with the form at https://goo.gl/forms/yS29stWnFWzrDBFH3",
    pictures=2,
    jobs=8,
)
NLVR = Source(
    "statements",
    _read_nlvr,
    base.images_in("release"),
    splits=("train", "dev", "hidden", "test"),
    files={"release": File(("nlvr.zip", "nlvr1/nlvr.zip"))},
    obtain="Clone https://github.com/lil-lab/nlvr and zip its nlvr folder",
)


def _read_winoground(reading: Reading) -> Iterator[Example]:
    for place, row in layouts.winoground(Document.at(reading.paths["cases"])):
        yield example_of(place, row, "test")


WINOGROUND = Source(
    "contrasts",
    _read_winoground,
    base.images_in("images"),
    splits=("test",),
    train_splits=(),
    files={
        "cases": File(("examples.jsonl", "data/examples.jsonl")),
        "images": File(("images.zip", "data/images.zip", "images")),
    },
    obtain="Accept the terms at https://huggingface.co/datasets/facebook/winoground and download "
    "the two files from its data folder",
    pictures=2,
)


def _read_msrvtt(reading: Reading) -> Iterator[Example]:
    files = Archive(reading.paths["splits"])
    test_videos = set()
    wanted = Wanted(accept=(UNQUOTED_COMMAS,))
    for place, row in open_delimited(files.document("MSRVTT_JSFUSION_test.csv"), wanted).rows:
        video = row["image"]
        test_videos.add(video)
        yield example_of(place, row, "test", id=video, pictures=(f"{video}.mp4",))
    # The 9,000 training clips of this split are simply all the others.
    for place, sentence in files.document("MSRVTT_data.json").records("sentences"):
        video = sentence["video_id"]
        if video not in test_videos:
            row = {"id": sentence["sen_id"], "image": f"{video}.mp4", "text": sentence["caption"]}
            yield example_of(place, row, "train")


MSRVTT = Source(
    "clips",
    _read_msrvtt,
    base.images_in("videos"),
    splits=("train", "test"),
    files={
        "videos": File(
            ("MSRVTT.zip", "MSRVTT"),
            "https://www.robots.ox.ac.uk/~maxbain/frozen-in-time/data/MSRVTT.zip",
        ),
        "splits": File(
            ("msrvtt_data.zip", "msrvtt_data"),
            "https://github.com/ArrowLuo/CLIP4Clip/releases/download/v0.0/msrvtt_data.zip",
        ),
    },
    jobs=2,
)
