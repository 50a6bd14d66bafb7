"""Webdataset shards: tar files in which the members with one key make a sample."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from maskmill.data.readers.archives import TAR_SUFFIXES, Archive, is_image, walk
from maskmill.data.readers.columns import how_to_name
from maskmill.data.readers.rows import USE_A_READER, Row, Table, splits_of, suffixes_found
from maskmill.data.readers.tabular import Wanted
from maskmill.errors import InputError, warn
from maskmill.parsing import decode, lines, parse_json

BY_LINES = "webdataset_lines"  # the format in which each line is a caption
NO_CAPTION = "images without a .txt caption"
NO_IMAGE = "captions without an image"
_FLICKR_URL = re.compile(rb"(?:static\.?flickr\.com)(?:\\?/\d+)*\\?/(\d+)_[0-9a-f]+")
_USUAL = {"image": ("img", "image"), "text": ("txt", "text", "cap", "caption", "captions")}


def shards_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / name for name in walk(path) if name.lower().endswith(TAR_SUFFIXES)]


def _key(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _suffix(name: str) -> str:
    return name[len(_key(name)) + 1 :].lower()


def _apart(names: list[str]) -> list[str]:
    """Shards that were joined repeat their keys. A later sample's members go in a folder #N."""
    repeated = {_key(name) for name, count in Counter(names).items() if count > 1}
    samples, members, renamed = Counter[str](), set[str](), []
    for before, name in itertools.pairwise(["", *names]):
        if (key := _key(name)) in repeated and (key != _key(before) or name in members):
            samples[key] += 1
            members.clear()
        members.add(name)
        renamed.append(f"#{samples[key]}/{name}" if samples[key] > 1 else name)
    return renamed


def _open(path: Path) -> Archive:
    return Archive(path, _apart)


def _holds(role: str, name: str, wanted: Wanted) -> bool:
    if role in wanted.named:
        return _suffix(name) == wanted.named[role].lower().lstrip(".")
    return _suffix(name).rpartition(".")[2] in _USUAL[role] or (role == "image" and is_image(name))


def has_samples(archive: Archive, wanted: Wanted) -> bool:
    keys = {_key(name) for name in archive if _holds("image", name, wanted)}
    described = (n for n in archive if _holds("text", n, wanted) or n.lower().endswith(".json"))
    return any(_key(name) in keys for name in described)


class _Shard:
    def __init__(self, path: Path, label: str, wanted: Wanted, by_lines: bool) -> None:
        self._archive, self._label = _open(path), label
        self._wanted, self._by_lines = wanted, by_lines

    def rows(self) -> Iterator[Row]:
        shard, samples = self._archive, dict[str, list[str]]()
        # img2dataset writes samples as they arrive. A compressed shard is read in its own order.
        for name in sorted(shard) if shard.path.suffix == ".tar" else shard:
            samples.setdefault(_key(name), []).append(name)
        if not (has_samples(shard, self._wanted) or all(map(is_image, shard))):
            raise InputError(
                f"{shard.path}: no image has a caption with its key. The shard holds "
                f"{suffixes_found(map(_suffix, shard))}. Name the suffixes, as `columns: {{image: "
                f"jpg, text: txt}}` in the study, or with --column. {USE_A_READER}"
            )
        for names in samples.values():
            yield from self._sample(names)

    def _sample(self, names: list[str]) -> Iterator[Row]:
        images, texts = ([n for n in names if _holds(r, n, self._wanted)] for r in _USUAL)
        described = [name for name in names if name.lower().endswith(".json")]
        # Files named photo.v1.jpg and photo.v1.txt belong together, whatever else has their key.
        stems = {name.rpartition(".")[0]: name for name in (*described, *texts)}
        pairs = {image: stems.get(image.rpartition(".")[0]) for image in images}
        captions = texts or described
        is_unpaired = not any(pairs.values()) or len(images) == 1
        if images and captions and is_unpaired and not set(pairs.values()) & set(captions):
            pairs = {self._only("image", images): self._only("text", captions)}
        for image, text in pairs.items():
            yield self._row(image, text, described)
        for text in (text for text in texts if text not in pairs.values()):
            yield f"{self._archive.path}/{text}", {"problem": NO_IMAGE}

    def _only(self, role: str, names: list[str]) -> str:
        if len(names) > 1:
            raise InputError(
                f"{self._archive.path}: the {role} may be {names[0]} or {names[1]}. "
                + how_to_name(role, _suffix(names[0]))
            )
        return names[0]

    def _row(self, image: str, text: str | None, described: list[str]) -> Row:
        shard, row = self._archive, {"image": f"{self._label}/{image}"}
        place, caption = f"{shard.path}/{image}", None
        if text:
            where = f"{shard.path}/{text}"
            caption = self._caption(decode(shard.read(text), where, self._wanted.encoding), where)
        if caption is None:
            return place, row | {"problem": NO_CAPTION}
        # SBU's photos are Flickr's, as are those of Flickr30k.
        own = [name for name in described if name.rpartition(".")[0] == image.rpartition(".")[0]]
        ids = _FLICKR_URL.findall(shard.read(own[0]))[:1] if own else []
        aliases = tuple(f"flickr:{number.decode()}" for number in ids)
        return place, row | {"text": caption, "aliases": aliases}

    def _caption(self, content: str, where: str) -> object:
        if where.lower().endswith(".json"):
            facts = parse_json(content, where)
            keys = ("caption", *_USUAL["text"], "conversations")
            found = (facts[key] for key in keys if key in facts) if isinstance(facts, dict) else ()
            return next(iter(found), None)
        if self._by_lines:
            return [line for _, line in lines(content)]
        if "\n" in content.strip():
            warn(
                f"{self._archive.path}: some .txt files have several lines, and each file is read "
                f"as one caption. If each line is one, set `format: {BY_LINES}`."
            )
        return content


def webdataset(root: Path, paths: Sequence[Path], format_: str | None, wanted: Wanted) -> Table:
    by_label = {(p.relative_to(root).as_posix() if p != root else p.name): p for p in paths}
    splits, opened = splits_of(by_label), functools.lru_cache(maxsize=1)(_open)

    def rows() -> Iterator[Row]:
        for label, path in by_label.items():
            split = {"split": splits[label]} if splits else {}
            shard = _Shard(path, label, wanted, format_ == BY_LINES)
            yield from ((place, row | split) for place, row in shard.rows())

    def image(key: str) -> bytes:
        label = next(
            key[: m.start()] for m in re.finditer("/", key) if key[: m.start()] in by_label
        )
        return opened(by_label[label]).read(key[len(label) + 1 :])

    roles = frozenset({"image", "text", *["split"] * bool(splits)})
    return Table(format_ or "webdataset", rows(), roles, own_images=image)
