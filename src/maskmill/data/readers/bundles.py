"""Formats that hold their images: webdataset shards, and a folder of images with .txt files."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from maskmill.data.readers.archives import TAR_SUFFIXES, Archive, is_image, walk
from maskmill.data.readers.rows import Row, Table
from maskmill.files import decode, parse_json

_FLICKR_URL = re.compile(rb"(?:static\.?flickr\.com)(?:\\?/\d+)*\\?/(\d+)_[0-9a-f]+")
_SPLIT_WORD = re.compile(r"(?:^|[/_.-])(train|val|valid|validation|dev|test)(?=[/_.-])", re.I)
_NO_CAPTION = "images without a .txt caption"


def shards_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / name for name in walk(path) if name.lower().endswith(TAR_SUFFIXES)]


def _split_named(name: str) -> str:
    found = _SPLIT_WORD.search(name)
    return found[1] if found else ""


def _samples(path: Path, label: str) -> Iterator[Row]:
    shard = Archive(path)
    # img2dataset writes samples as they arrive. A compressed shard can only be read in its order.
    for name in filter(is_image, sorted(shard) if path.suffix == ".tar" else shard):
        stem, row = name.rpartition(".")[0], {"image": f"{label}/{name}"}
        described = shard.read(f"{stem}.json") if f"{stem}.json" in shard else b""
        # SBU's photos are Flickr's, as are those of Flickr30k.
        aliases = tuple(f"flickr:{n.decode()}" for n in _FLICKR_URL.findall(described)[:1])
        place, text = f"{path}/{name}", None
        if f"{stem}.txt" in shard:
            text = decode(shard.read(f"{stem}.txt"), f"{path}/{stem}.txt")
        elif described:
            facts = parse_json(decode(described, place), f"{path}/{stem}.json")
            text = facts.get("caption") if isinstance(facts, dict) else None
        found = {"problem": _NO_CAPTION} if text is None else {"text": text, "aliases": aliases}
        yield place, row | found


def webdataset(root: Path, paths: Sequence[Path]) -> Table:
    by_label = {(p.relative_to(root).as_posix() if p != root else p.name): p for p in paths}
    # Shards such as cc3m-train-0000.tar and cc3m-validation-0000.tar name their splits.
    splits = {label: _split_named(label) for label in by_label}
    named = all(splits.values()) and len(set(splits.values())) > 1
    opened = functools.lru_cache(maxsize=1)(Archive)

    def rows() -> Iterator[Row]:
        for label, path in by_label.items():
            split = {"split": splits[label]} if named else {}
            yield from ((place, row | split) for place, row in _samples(path, label))

    def image(key: str) -> bytes:
        label = next(
            key[: m.start()] for m in re.finditer("/", key) if key[: m.start()] in by_label
        )
        return opened(by_label[label]).read(key[len(label) + 1 :])

    roles = frozenset({"image", "text", *["split"] * named})
    return Table("webdataset", rows(), roles, own_images=image)


def folder(archive: Archive) -> Table:
    """Each line of photo.txt is a caption of photo.jpg. Top folders may name the splits."""
    tops = {name.partition("/")[0] for name in archive if "/" in name and is_image(name)}
    named = len(tops) > 1 and all(_split_named(f"{top}/") == top for top in tops)

    def rows() -> Iterator[Row]:
        for name in filter(is_image, archive):
            row = {"image": name, "split": name.partition("/")[0] if named else ""}
            stems = (name.rpartition(".")[0], name)
            texts = [stem + suffix for stem in stems for suffix in (".txt", ".TXT")]
            if not (found := next((text for text in texts if text in archive), None)):
                yield f"{archive.path}/{name}", row | {"problem": _NO_CAPTION}
                continue
            place = f"{archive.path}/{found}"
            captions = decode(archive.read(found), place).split("\n")
            yield place, row | {"text": [line for line in captions if line.strip()]}

    roles = frozenset({"image", "text", *["split"] * named})
    return Table("folder", rows(), roles, own_images=archive.read)
