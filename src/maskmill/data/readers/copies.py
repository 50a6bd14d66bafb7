"""Read the images in a Parquet copy of a published data set, by their official names.

Texts and splits still come from the official files, so the copy's columns for them are not read.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskmill.data.readers.archives import file_key
from maskmill.errors import InputError

_NAME_COLUMNS = ("filename", "file_name", "image_name")
_MAX_OPEN_FILES = 8  # The official order may go back and forth between the splits' files.


def is_parquet_copy(path: Path) -> bool:
    """Return whether `path` is a folder with Parquet files directly in it."""
    return path.is_dir() and any(path.glob("*.parquet"))


def _image_names(file: Any, image_columns: list[str], path: Path) -> Iterator[list[str]]:
    """Yield the names of each row's images. `file` is the open pyarrow ParquetFile at `path`."""
    columns = file.schema_arrow.names
    name_columns = [column for column in _NAME_COLUMNS if column in columns]
    path_column = f"{image_columns[0]}.path"
    if "identifier" in columns and len(image_columns) == 2:
        # NLVR2's example dev-850-0-1 has the images dev-850-0-img0.png and dev-850-0-img1.png.
        for identifier in file.read(["identifier"])[0].to_pylist():
            yield [f"{identifier.rpartition('-')[0]}-img{n}.png" for n in (0, 1)]
    elif name_columns:
        for name in file.read(name_columns[:1])[0].to_pylist():
            yield [name or ""]
    elif path_column in (column.path for column in file.schema):
        for cell in file.read([path_column])[0].to_pylist():
            yield [(cell or {}).get("path") or ""]
    else:
        raise InputError(
            f"{path}: no column, such as `filename`, gives the images' names. Use another copy, "
            "or read this one as data of your own."
        )


class ParquetCopy:
    """A folder of Parquet files with images inside. It has `find` and `read`, like an `Archive`."""

    def __init__(self, path: Path) -> None:
        from maskmill.data.readers.parquet import ParquetFiles, image_columns

        self.path = path
        self._paths = sorted(path.glob("*.parquet"))
        # Each file has a ParquetFiles of its own, in which it is file 0.
        self._open = functools.lru_cache(_MAX_OPEN_FILES)(
            lambda number: ParquetFiles([self._paths[number]])
        )
        # An image's `file_key` -> (its file's number, its key for `ParquetFiles.read_image`)
        self._locations: dict[str, tuple[int, str]] = {}
        for number, file_path in enumerate(self._paths):
            files = self._open(number)
            with files.explain_errors(0):
                file = files.open(0)
                columns = image_columns(file)
                if not columns:
                    raise InputError(
                        f"{file_path}: this file holds no images. Move it away, or name the "
                        "images' folder in `mirrors`."
                    )
                for row, names in enumerate(_image_names(file, columns, file_path)):
                    for name, column in zip(names, columns, strict=False):
                        self._locations.setdefault(file_key(name), (number, f"0/{row}/{column}"))

    def find(self, given: str) -> str | None:
        """Return the name that `read` takes for the image `given`, or None if it is not here."""
        key = file_key(given)
        return key if key in self._locations else None

    def read(self, name: str) -> bytes:
        """Return the bytes of an image, by the name that `find` returned."""
        number, image_key = self._locations[name]
        return self._open(number).read_image(image_key)
