"""Flickr8k (Hodosh, Young and Hockenmaier, 2013), from its two official zip files."""

from collections.abc import Iterator

from maskmill.data.sources.base import Archive, Example, File, Reading, Source, picture
from maskmill.errors import InputError
from maskmill.files import lines

_MIRROR = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
_SPLITS = ("train", "dev", "test")


def _read(reading: Reading) -> Iterator[Example]:
    text, photos = Archive(reading.paths["text"]), Archive(reading.paths["photos"])
    split_of = {
        name: split
        for split in _SPLITS
        for _, name in lines(text.text(f"Flickr_8k.{split}Images.txt"))
    }
    described = set()
    for number, line in lines(text.text("Flickr8k.token.txt")):
        key, tab, caption = line.partition("\t")
        name, mark, _ = key.partition("#")
        if not (tab and mark):
            raise InputError(
                f"{text.path}: Flickr8k.token.txt, line {number}: expected `photo.jpg#0`, a tab "
                f"and a caption, but found {line[:60]!r}. Mend or remove that line."
            )
        if name in split_of:
            described.add(name)
            yield Example(key, split_of[name], caption, (picture(name, photos),))
        else:
            reading.skipped["captions of photos in no split"] += 1
    if silent := sorted(split_of.keys() - described):
        raise InputError(
            f"{text.path}: Flickr8k.token.txt has no caption for {len(silent)} listed photos, "
            f"such as {silent[0]}. It may be cut off: get it again."
        )


def _zip(name: str, md5: str) -> File:
    return File((name,), f"{_MIRROR}/{name}", md5)


FLICKR8K = Source(
    "captions",
    _read,
    _SPLITS,
    files={
        "photos": _zip("Flickr8k_Dataset.zip", "f18a1e2920de5bd84dae7cf08ec78978"),
        "text": _zip("Flickr8k_text.zip", "bf6c1abcb8e4a833b7f922104de18627"),
    },
)
