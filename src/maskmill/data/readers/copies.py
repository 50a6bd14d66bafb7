"""The images of a Parquet copy of a published data set, by their official names.

Texts and splits still come from the official files, so the copy's own columns of them are not read.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.data.readers.archives import file_key
from maskmill.errors import InputError

_NAME_COLUMNS = ("filename", "file_name", "image_name")
_OPEN_FILES = 8  # The official order may go back and forth between the splits' files.


def is_parquet_copy(path: Path) -> bool:
    return path.is_dir() and any(path.glob("*.parquet"))


def _names(file: Any, columns: list[str], path: Path) -> Iterator[list[str]]:
    """Yield the names of each row's images."""
    known = file.schema_arrow.names
    if "identifier" in known and len(columns) == 2:  # NLVR2's dev-850-0-1 has dev-850-0-img0.png
        for identifier in file.read(["identifier"])[0].to_pylist():
            yield [f"{identifier.rpartition('-')[0]}-img{n}.png" for n in (0, 1)]
    elif named := [name for name in _NAME_COLUMNS if name in known]:
        yield from ([name or ""] for name in file.read(named[:1])[0].to_pylist())
    elif f"{columns[0]}.path" in (column.path for column in file.schema):
        cells = file.read([f"{columns[0]}.path"])[0].to_pylist()
        yield from ([(cell or {}).get("path") or ""] for cell in cells)
    else:
        raise InputError(
            f"{path}: no column names its images, as `filename` would. Use another copy, or read "
            "this one as data of your own."
        )


class ParquetCopy:
    """It has `find` and `read`, as an Archive does."""

    def __init__(self, path: Path) -> None:
        from maskmill.data.readers.parquet import ParquetFiles, image_columns

        self.path, self._paths = path, sorted(path.glob("*.parquet"))
        self._open = functools.lru_cache(_OPEN_FILES)(lambda n: ParquetFiles([self._paths[n]]))
        self._places: dict[str, tuple[int, str]] = {}
        for number, each in enumerate(self._paths):
            with (files := self._open(number)).guard(0):
                if not (columns := image_columns(file := files.open(0))):
                    raise InputError(
                        f"{each}: holds no images. Move it, or name their folder in `mirrors`."
                    )
                for row, names in enumerate(_names(file, columns, each)):
                    for name, column in zip(names, columns, strict=False):
                        self._places.setdefault(file_key(name), (number, f"0/{row}/{column}"))

    def find(self, given: str) -> str | None:
        return key if (key := file_key(given)) in self._places else None

    def read(self, name: str) -> bytes:
        number, place = self._places[name]
        return self._open(number).image(place)
