"""Flickr8k (Hodosh, Young and Hockenmaier, 2013), from its two official zip files."""

from collections.abc import Iterator

from maskmill.core.errors import InputError
from maskmill.data.readers.archives import Archive
from maskmill.data.sources.base import Example, File, Reading, Source, images_in

_MIRROR = "https://github.com/jbrownlee/Datasets/releases/download/Flickr8k"
_SPLITS = ("train", "dev", "test")


def _read(reading: Reading) -> Iterator[Example]:
    archive = Archive(reading.paths["text"])
    split_of = {
        name: split
        for split in _SPLITS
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


def _zip_file(name: str, md5: str, size: int, *folders: str) -> File:
    """Describe a zip of `size` bytes, for which any of the unpacked `folders` can stand in."""
    return File((name, *folders), f"{_MIRROR}/{name}", f"md5:{md5}", size)


FLICKR8K = Source(
    "captions",
    _read,
    images_in("photos"),
    _SPLITS,
    files={
        "photos": _zip_file(
            "Flickr8k_Dataset.zip",
            "f18a1e2920de5bd84dae7cf08ec78978",
            1115419746,
            "Flicker8k_Dataset",
        ),
        "text": _zip_file(
            "Flickr8k_text.zip", "bf6c1abcb8e4a833b7f922104de18627", 2340801, "Flickr8k_text"
        ),
    },
)
