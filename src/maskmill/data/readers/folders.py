"""Read folders: with a .txt file for each image, several tables, or a folder for each class."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from maskmill.core.errors import InputError
from maskmill.core.parsing import decode, lines
from maskmill.data.readers.archives import Archive, is_image, read_first
from maskmill.data.readers.columns import Wanted, with_named_columns
from maskmill.data.readers.rows import PlacedRow, Table, as_image
from maskmill.data.readers.shards import NO_CAPTION, NO_IMAGE
from maskmill.data.readers.splits import split_called, splits_of

_METADATA = re.compile(r"(.*/)?metadata\.(jsonl|csv|parquet)", re.IGNORECASE)


def _sidecar(archive: Archive, image: str) -> str | None:
    """Return the file with the captions of photo.jpg: photo.txt, photo.jpg.txt or None."""
    stems = (image.rpartition(".")[0], image)
    candidates = (stem + suffix for stem in stems for suffix in (".txt", ".TXT"))
    return next((name for name in candidates if name in archive), None)


def has_sidecars(archive: Archive) -> bool:
    """Return whether any image has a .txt file of the same name."""
    return any(_sidecar(archive, name) for name in filter(is_image, archive))


def open_with_sidecars(archive: Archive, encoding: str | None) -> Table:
    """Read each line of photo.txt as a caption of photo.jpg."""

    def rows() -> Iterator[PlacedRow]:
        unused_texts = dict.fromkeys(name for name in archive if name.lower().endswith(".txt"))
        for name in filter(is_image, archive):
            sidecar = _sidecar(archive, name)
            if not sidecar:
                yield f"{archive.path}/{name}", {"problem": NO_CAPTION}
                continue
            unused_texts.pop(sidecar, None)
            place = f"{archive.path}/{sidecar}"
            captions = lines(decode(archive.read(sidecar), place, encoding))
            yield place, {"image": name, "text": [line for _, line in captions]}
        for name in unused_texts:
            if not re.search("readme|licen[cs]e", name, re.IGNORECASE):
                yield f"{archive.path}/{name}", {"problem": NO_IMAGE}

    return Table("folder", rows(), own_images=archive.read)


def metadata_files(archive: Archive) -> list[str]:
    """Return the members called metadata.jsonl, metadata.csv or metadata.parquet."""
    return [name for name in archive if _METADATA.fullmatch(name)]


def _open_alike(
    archive: Archive, names: list[str], open_member: Callable[[str], Table]
) -> dict[str, Table]:
    """Open these members, and check that they have the same roles."""
    tables = {name: open_member(name) for name in names}
    for name, table in tables.items():
        if table.roles != tables[names[0]].roles:
            raise InputError(
                f"{archive.path}: {names[0]} and {name} differ in their columns. Give both the "
                "same columns."
            )
    return tables


def open_by_group(
    archive: Archive, names: list[str], open_member: Callable[[str], Table], wanted: Wanted
) -> Table:
    """Join tables whose file names are their splits or, as in SugarCrepe, their groups."""
    tables = _open_alike(archive, names, open_member)
    splits = splits_of(names, archive.path, wanted.accept)

    def rows() -> Iterator[PlacedRow]:
        for name, table in tables.items():
            stem = PurePosixPath(name).stem
            given = {"split": splits.get(name), "group": "" if split_called(stem) else stem}
            yield from ((place, given | row) for place, row in table.rows)

    first = tables[names[0]]
    return replace(first, rows=rows(), roles=first.roles | {"split"} if splits else first.roles)


def open_by_class(archive: Archive, wanted: Wanted) -> Table:
    """Read CLASS/IMAGE, or SPLIT/CLASS/IMAGE. Folders that hold every image do not count."""
    paths = [PurePosixPath(name) for name in archive if is_image(name)]
    above = {str(path.parent.parent): path for path in paths}
    splits = splits_of(above, archive.path, ())
    loose = [path for path in paths if not path.parent.name]
    are_splits = all(split_called(path.parent.name) for path in paths)
    if loose or are_splits or (len(above) > 1 and not splits):
        found = " and ".join(map(str, loose[:1] or list(above.values())[:2])) or "no image"
        raise InputError(
            f"{archive.path}: expected a folder for each class, as in cat/1.jpg or test/cat/1.jpg, "
            f"and found {found}. Move the images, or name a table with the columns image and label."
        )

    def rows() -> Iterator[PlacedRow]:
        for path in paths:
            row = {"image": str(path), "label": path.parent.name}
            yield f"{archive.path}/{path}", row | {"split": splits.get(str(path.parent.parent))}

    roles = frozenset({"image", "label", "split"} if splits else {"image", "label"})
    table = Table("folder", rows(), roles, own_images=archive.read)
    return with_named_columns(table, wanted, archive.path)


def open_with_metadata(
    archive: Archive, names: list[str], open_member: Callable[[str], Table]
) -> Table:
    """Join the metadata files `names` into one table, as in Hugging Face's ImageFolder.

    Each file names its images relative to its own folder.
    """
    tables = _open_alike(archive, names, open_member)

    def rows() -> Iterator[PlacedRow]:
        for name, table in tables.items():
            folder = name[: name.rfind("/") + 1]
            for place, row in table.rows:
                for role in ("image", "image2"):
                    image = as_image(row.get(role), role, place)
                    if image:
                        row[role] = archive.find(folder + image) or folder + image
                yield place, row

    return replace(tables[names[0]], rows=rows(), own_images=lambda name: read_first(name, archive))
