"""Read webdataset shards: tar files in which the members that share a key make one sample.

A member's key is its path up to the first dot of the file name, and its suffix is the rest.
So a/0.en.txt has the key a/0 and the suffix en.txt.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.parsing import decode, lines, parse_json
from maskmill.data.readers.archives import TAR_SUFFIXES, Archive, is_image, walk
from maskmill.data.readers.columns import Wanted, how_to_name, with_named_columns
from maskmill.data.readers.rows import (
    USE_A_READER,
    PlacedRow,
    Table,
    describe_suffixes,
)
from maskmill.data.readers.splits import splits_of

BY_LINES = "webdataset_lines"  # the format in which each line of a .txt file is a caption
LINE_BREAKS = "line_breaks"  # the word in `accept` for captions that run over several lines
NO_CAPTION = "images without a .txt caption"
NO_IMAGE = "captions without an image"
_FLICKR_URL = re.compile(rb"(?:static\.?flickr\.com)(?:\\?/\d+)*\\?/(\d+)_[0-9a-f]+")
_USUAL_SUFFIXES = {"image": ("img", "image"), "text": ("txt", "text", "cap", "caption", "captions")}
_JSON_CAPTION_KEYS = ("caption", *_USUAL_SUFFIXES["text"], "conversations")


def shards_in(path: Path) -> list[Path]:
    """Return the tar files below a folder, or [path] if `path` is not a folder."""
    if not path.is_dir():
        return [path]
    return [path / name for name in walk(path) if name.lower().endswith(TAR_SUFFIXES)]


def _key(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _suffix(name: str) -> str:
    return name[len(_key(name)) + 1 :].lower()


def _stem(name: str) -> str:
    """Return a name up to its last dot: photo.v1 for photo.v1.jpg, whose key is photo."""
    return name.rpartition(".")[0]


def _rename_repeats(names: list[str]) -> list[str]:
    """Make member names unique: the Nth sample with one key goes in a folder #N, from #2 on.

    Shards that were joined end to end repeat their keys.
    """
    repeated_keys = {_key(name) for name, count in Counter(names).items() if count > 1}
    samples_seen = Counter[str]()  # by key
    names_in_sample: set[str] = set()
    renamed = []
    for previous, name in itertools.pairwise(["", *names]):
        key = _key(name)
        if key in repeated_keys and (key != _key(previous) or name in names_in_sample):
            samples_seen[key] += 1
            names_in_sample.clear()
        names_in_sample.add(name)
        renamed.append(f"#{samples_seen[key]}/{name}" if samples_seen[key] > 1 else name)
    return renamed


def _open_shard(path: Path) -> Archive:
    return Archive(path, _rename_repeats)


def _has_role(role: str, name: str, wanted: Wanted) -> bool:
    """Return whether a member's suffix is that of an image or a text, as `role` asks."""
    if role in wanted.named:
        return _suffix(name) == wanted.named[role].lower().lstrip(".")
    last_suffix = _suffix(name).rpartition(".")[2]
    return last_suffix in _USUAL_SUFFIXES[role] or (role == "image" and is_image(name))


def has_samples(archive: Archive, wanted: Wanted) -> bool:
    """Return whether any image shares its key with a text or a JSON file."""
    image_keys = {_key(name) for name in archive if _has_role("image", name, wanted)}
    caption_files = (
        name
        for name in archive
        if _has_role("text", name, wanted) or name.lower().endswith(".json")
    )
    return any(_key(name) in image_keys for name in caption_files)


class _Shard:
    """One tar file. Its rows call an image SHARD_NAME/MEMBER, which is unique across shards."""

    def __init__(self, path: Path, shard_name: str, wanted: Wanted, by_lines: bool) -> None:
        self._archive = _open_shard(path)
        self._shard_name = shard_name
        self._wanted = wanted
        self._by_lines = by_lines

    def rows(self) -> Iterator[PlacedRow]:
        """Yield a row for each image, and one with a `problem` for each text without an image."""
        archive = self._archive
        # img2dataset writes samples as they arrive, so sorting gives a fixed order. A compressed
        # shard is read in its own order, in which it needs no seeking.
        members = sorted(archive) if archive.path.suffix == ".tar" else archive
        members_by_key: dict[str, list[str]] = {}
        for name in members:
            members_by_key.setdefault(_key(name), []).append(name)
        if not (has_samples(archive, self._wanted) or all(map(is_image, archive))):
            raise InputError(
                f"{archive.path}: no image has a caption with its key. The shard holds "
                f"{describe_suffixes(map(_suffix, archive))}. Name the suffixes, as `columns: "
                f"{{image: jpg, text: txt}}` in the study, or with --column. {USE_A_READER}"
            )
        for names in members_by_key.values():
            yield from self._rows_of_sample(names)

    def _rows_of_sample(self, names: list[str]) -> Iterator[PlacedRow]:
        """Pair the images and the caption files among the members that share one key."""
        images = [name for name in names if _has_role("image", name, self._wanted)]
        texts = [name for name in names if _has_role("text", name, self._wanted)]
        json_files = [name for name in names if name.lower().endswith(".json")]
        # Files named photo.v1.jpg and photo.v1.txt belong together, whatever else has their key.
        caption_file_of_stem = {_stem(name): name for name in (*json_files, *texts)}
        pairs = {image: caption_file_of_stem.get(_stem(image)) for image in images}
        # If that used no caption file, as with 0.jpg and 0.en.txt, the key alone makes the pair.
        caption_files = texts or json_files
        can_pair_by_key = not any(pairs.values()) or len(images) == 1
        uses_caption_file = bool(set(pairs.values()) & set(caption_files))
        if images and caption_files and can_pair_by_key and not uses_caption_file:
            pairs = {self._only("image", images): self._only("text", caption_files)}
        for image, caption_file in pairs.items():
            yield self._row(image, caption_file, json_files)
        for text in texts:
            if text not in pairs.values():
                yield f"{self._archive.path}/{text}", {"problem": NO_IMAGE}

    def _only(self, role: str, names: list[str]) -> str:
        """Return the one member that has `role`, or raise InputError if there are several."""
        if len(names) > 1:
            raise InputError(
                f"{self._archive.path}: the {role} may be {names[0]} or {names[1]}. "
                + how_to_name(role, _suffix(names[0]))
            )
        return names[0]

    def _row(self, image: str, caption_file: str | None, json_files: list[str]) -> PlacedRow:
        archive = self._archive
        row: dict[str, object] = {"image": f"{self._shard_name}/{image}"}
        place = f"{archive.path}/{image}"
        caption = self._read_caption(caption_file) if caption_file else None
        if caption is None:
            return place, row | {"problem": NO_CAPTION}
        own_json = next((name for name in json_files if _stem(name) == _stem(image)), None)
        metadata = archive.read(own_json) if own_json else b""
        # SBU's photos are Flickr's, as are those of Flickr30k. The id in the URL shows an overlap.
        flickr_ids = _FLICKR_URL.findall(metadata)[:1]
        row["aliases"] = tuple(f"flickr:{number.decode()}" for number in flickr_ids)
        if own_json and "split" in self._wanted.roles:
            row["fields"] = self._read_json(own_json)
        return place, row | {"text": caption}

    def _read_json(self, name: str) -> dict[str, object]:
        place = f"{self._archive.path}/{name}"
        content = parse_json(decode(self._archive.read(name), place, self._wanted.encoding), place)
        return content if isinstance(content, dict) else {}

    def _read_caption(self, name: str) -> object:
        """Return the caption or captions in a member, or None for JSON that has none.

        The column that a user names for the text is a suffix, or else a key of the JSON file.
        """
        if name.lower().endswith(".json"):
            metadata = self._read_json(name)
            key = self._wanted.named.get("text")
            keys = (
                [key] if key and not _has_role("text", name, self._wanted) else _JSON_CAPTION_KEYS
            )
            return next((metadata[key] for key in keys if key in metadata), None)
        place = f"{self._archive.path}/{name}"
        content = decode(self._archive.read(name), place, self._wanted.encoding)
        if self._by_lines:
            return [line for _, line in lines(content)]
        if "\n" in content.strip() and LINE_BREAKS not in self._wanted.accept:
            raise InputError(
                f"{place}: this file has several lines. If each is a caption, set `format: "
                f"{BY_LINES}` on the data set. If they make one caption, set `accept: "
                f"[{LINE_BREAKS}]` (or --accept {LINE_BREAKS})."
            )
        return content


def open_webdataset(
    root: Path, paths: Sequence[Path], format_: str | None, wanted: Wanted
) -> Table:
    """Open shards as one table. `root` is the folder above `paths`, or the only shard itself.

    If the shards' paths name splits, as cc3m-train-0000.tar does, the rows get those splits.
    """
    shard_paths = {}
    for path in paths:
        shard_name = path.name if path == root else path.relative_to(root).as_posix()
        shard_paths[shard_name] = path
    splits = splits_of(shard_paths, root, wanted.accept) if "split" in wanted.roles else {}
    open_cached = functools.lru_cache(maxsize=1)(_open_shard)

    def rows() -> Iterator[PlacedRow]:
        for shard_name, path in shard_paths.items():
            split = {"split": splits[shard_name]} if splits else {}
            shard = _Shard(path, shard_name, wanted, format_ == BY_LINES)
            yield from ((place, row | split) for place, row in shard.rows())

    def read_image(name: str) -> bytes:
        # The name is SHARD_NAME/MEMBER, and both parts may hold slashes.
        prefixes = (name[: slash.start()] for slash in re.finditer("/", name))
        shard_name = next(prefix for prefix in prefixes if prefix in shard_paths)
        return open_cached(shard_paths[shard_name]).read(name[len(shard_name) + 1 :])

    roles = {"image", "text", "split"} if splits else {"image", "text"}
    table = Table(format_ or "webdataset", rows(), frozenset(roles), own_images=read_image)
    keys = {role: key for role, key in wanted.named.items() if role not in ("image", "text")}
    return with_named_columns(table, replace(wanted, named=keys), root)
