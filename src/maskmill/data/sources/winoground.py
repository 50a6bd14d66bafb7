"""Winoground (Thrush et al., 2022): two captions with the same words, and an image for each."""

from collections.abc import Iterator

from maskmill.data.readers import layouts
from maskmill.data.readers.documents import Document
from maskmill.data.sources.base import Example, File, Reading, Source, example_of, images_in


def _read(reading: Reading) -> Iterator[Example]:
    for place, row in layouts.winoground(Document.at(reading.paths["cases"])):
        yield example_of(place, row, "test")


WINOGROUND = Source(
    "contrasts",
    _read,
    images_in("images"),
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
