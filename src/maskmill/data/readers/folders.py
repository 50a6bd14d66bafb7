"""Folders of images: with a .txt file for each, or with Hugging Face's metadata files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from maskmill.data.readers.archives import Archive, is_image, read_first
from maskmill.data.readers.rows import Row, Table, as_text, split_in, splits_of
from maskmill.data.readers.shards import NO_CAPTION, NO_IMAGE
from maskmill.errors import InputError
from maskmill.parsing import decode, lines

_METADATA = re.compile(r"(.*/)?metadata\.(jsonl|csv|parquet)", re.IGNORECASE)


def _top_folders_are_splits(archive: Archive) -> bool:
    tops = {name.partition("/")[0] for name in archive if "/" in name and is_image(name)}
    return len(tops) > 1 and all(split_in(f"{top}/") == top for top in tops)


def _sidecar(archive: Archive, image: str) -> str | None:
    stems = (image.rpartition(".")[0], image)
    texts = (stem + suffix for stem in stems for suffix in (".txt", ".TXT"))
    return next((text for text in texts if text in archive), None)


def has_sidecars(archive: Archive) -> bool:
    return any(_sidecar(archive, name) for name in filter(is_image, archive))


def with_sidecars(archive: Archive, encoding: str | None) -> Table:
    """Each line of photo.txt is a caption of photo.jpg. Top folders may name the splits."""
    named = _top_folders_are_splits(archive)

    def rows() -> Iterator[Row]:
        unused = dict.fromkeys(name for name in archive if name.lower().endswith(".txt"))
        for name in filter(is_image, archive):
            row = {"image": name, "split": name.partition("/")[0] if named else ""}
            if not (found := _sidecar(archive, name)):
                yield f"{archive.path}/{name}", row | {"problem": NO_CAPTION}
                continue
            unused.pop(found, None)
            place = f"{archive.path}/{found}"
            captions = lines(decode(archive.read(found), place, encoding))
            yield place, row | {"text": [line for _, line in captions]}
        for name in (n for n in unused if not re.search("readme|licen[cs]e", n, re.IGNORECASE)):
            split = name.partition("/")[0] if named else ""
            yield f"{archive.path}/{name}", {"problem": NO_IMAGE, "split": split}

    roles = frozenset({"image", "text", *["split"] * named})
    return Table("folder", rows(), roles, own_images=archive.read)


def metadata_files(archive: Archive) -> list[str]:
    return [name for name in archive if _METADATA.fullmatch(name)]


def image_folder(archive: Archive, names: list[str], open_member: Callable[[str], Table]) -> Table:
    """A metadata file names images from its own folder, and a folder's name gives the split."""
    tables, splits = {name: open_member(name) for name in names}, splits_of(names)
    if not splits and len({bool(split_in(name)) for name in names}) > 1:
        raise InputError(
            f"{archive.path}: only some of {', '.join(names[:6])} are in a split's folder. "
            "Put each in train, validation or test."
        )
    first = tables[names[0]]
    for name in (name for name, table in tables.items() if table.roles != first.roles):
        raise InputError(
            f"{archive.path}: {names[0]} and {name} differ in their columns. Match them."
        )
    by_image = len(names) == 1 and _top_folders_are_splits(archive)

    def rows() -> Iterator[Row]:
        for name, table in tables.items():
            folder = name[: name.rfind("/") + 1]
            for place, row in table.rows:
                for role in ("image", "image2"):
                    if given := as_text(row.get(role), role, place):
                        row[role] = archive.find(folder + given) or folder + given
                if "split" not in first.roles and (splits or by_image):
                    row["split"] = splits.get(name) or str(row.get("image")).partition("/")[0]
                yield place, row

    roles = first.roles | {*["split"] * bool(splits or by_image)}
    return replace(first, rows=rows(), roles=roles, own_images=lambda n: read_first(n, archive))
