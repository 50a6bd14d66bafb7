"""SBU and Conceptual Captions, as the webdataset shards that img2dataset writes."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from maskmill.data.sources.base import (
    IMAGE_SUFFIXES,
    Archive,
    Example,
    File,
    Picture,
    Reading,
    Source,
    picture,
)
from maskmill.errors import InputError


def _read(reading: Reading) -> Iterator[Example]:
    folder = reading.paths["shards"]
    if not (paths := sorted(folder.glob("*.tar"))):
        raise InputError(f"{folder}: holds no .tar file. Put the webdataset shards there.")
    for path in paths:
        shard = Archive(path)
        for name in (name for name in shard if name.lower().endswith(IMAGE_SUFFIXES)):
            caption = str(PurePosixPath(name).with_suffix(".txt"))
            if caption in shard:
                photo = Picture(f"{path.stem}/{name}", picture(name, shard).read)
                yield Example(photo.key, "train", shard.text(caption), (photo,))
            else:
                reading.skipped["images without a .txt caption"] += 1


def _source(name: str, url_list: str) -> Source:
    return Source(
        "captions",
        _read,
        splits=("train",),
        files={"shards": File((f"{name}-shards",))},
        obtain=f"img2dataset (--output_format webdataset --resize_mode keep_ratio) on {url_list}",
    )


SBU = _source("sbu", "https://www.cs.rice.edu/~vo9/sbucaptions/sbu-captions-all.tar.gz")
CC3M = _source("cc3m", "https://ai.google.com/research/ConceptualCaptions/download")
