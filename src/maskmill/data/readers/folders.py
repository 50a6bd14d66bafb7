"""Read folders of images that have a .txt file for each image, or Hugging Face's metadata files."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from maskmill.core.errors import InputError
from maskmill.core.parsing import decode, lines
from maskmill.data.readers.archives import Archive, is_image, read_first
from maskmill.data.readers.rows import PlacedRow, Table, as_image
from maskmill.data.readers.shards import NO_CAPTION, NO_IMAGE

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


def open_with_metadata(
    archive: Archive, names: list[str], open_member: Callable[[str], Table]
) -> Table:
    """Join the metadata files `names` into one table, as in Hugging Face's ImageFolder.

    Each file names its images relative to its own folder.
    """
    tables = {name: open_member(name) for name in names}
    first = tables[names[0]]
    for name, table in tables.items():
        if table.roles != first.roles:
            raise InputError(
                f"{archive.path}: {names[0]} and {name} differ in their columns. Give both the "
                "same columns."
            )

    def rows() -> Iterator[PlacedRow]:
        for name, table in tables.items():
            folder = name[: name.rfind("/") + 1]
            for place, row in table.rows:
                for role in ("image", "image2"):
                    image = as_image(row.get(role), role, place)
                    if image:
                        row[role] = archive.find(folder + image) or folder + image
                yield place, row

    return replace(first, rows=rows(), own_images=lambda name: read_first(name, archive))
