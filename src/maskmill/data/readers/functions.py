"""Run a user's own reader: a function that takes the data set's path and yields its records."""

import inspect
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, user_errors
from maskmill.data.images.decoding import is_deep, to_rgb
from maskmill.data.readers.columns import Wanted, from_records
from maskmill.data.readers.rows import Table


def check_reader(reader: Plugin) -> Any:
    """Load and return the user's function, after checking that it can take one argument."""
    function: Any = reader.load()
    try:
        inspect.signature(function).bind(Path())
    except TypeError:
        raise InputError(
            f"{reader.file}: {reader} must be a function of one argument, the data set's path."
        ) from None
    return function


def _run_reader(reader: Plugin, path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Call the user's function, and yield (place, record) for each of its records."""
    function = check_reader(reader)
    with user_errors(reader.name):
        records = function(path)
        if not hasattr(records, "__iter__"):
            raise InputError(f"{reader.file}: {reader} returned {records!r}. Yield its records.")
        for number, record in enumerate(records, start=1):
            place = f"{path}, record {number} of {reader}"
            if not isinstance(record, Mapping):
                raise InputError(
                    f"{place}: it is {repr(record)[:60]}. Yield a dict, such as "
                    '{"image": "a.jpg", "text": "a caption"}.'
                )
            yield place, record


def _is_embedded_image(value: object) -> bool:
    return isinstance(value, bytes | Image.Image)


def _as_cell(value: Any, image_name: str) -> Any:
    """Convert NumPy values and paths to plain Python, and replace an image with `image_name`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return image_name if _is_embedded_image(value) else value


class _EmbeddedImages:
    """Reads the images that a user's records hold, by running the user's function again.

    Images are asked for in order, so one pass is enough. Going back starts another pass.
    """

    def __init__(self, reader: Plugin, path: Path) -> None:
        self._reader = reader
        self._path = path
        self._records = _run_reader(reader, path)
        self._record: Mapping[str, Any] = {}
        self._record_number = -1

    def read(self, name: str) -> bytes:
        """Return the encoded image called NUMBER/COLUMN, where records are numbered from 0."""
        number, _, column = name.partition("/")
        if not number.isdigit():
            raise FileNotFoundError("its record holds a name, where others hold an image")
        if int(number) < self._record_number:
            self._records = _run_reader(self._reader, self._path)
            self._record_number = -1
        while self._record_number < int(number):
            self._record = next(self._records, ("", {}))[1]
            self._record_number += 1
        image = self._record.get(column)
        if not _is_embedded_image(image):
            raise InputError(f"{self._reader}: the reader must yield the same records each time.")
        if isinstance(image, Image.Image):
            encoded = io.BytesIO()
            if is_deep(image):  # The store scales all such images alike.
                image.save(encoded, "TIFF")
            else:
                to_rgb(image).save(encoded, "PNG")
            return encoded.getvalue()
        return bytes(image)  # type: ignore[arg-type]


def open_with_reader(reader: Plugin, path: Path, wanted: Wanted) -> Table:
    """Return the table of the records that the user's function yields for `path`."""
    columns_with_images: set[str] = set()

    def records() -> Iterator[tuple[str, Mapping[str, Any]]]:
        for number, (place, record) in enumerate(_run_reader(reader, path)):
            cells = {}
            for key, value in record.items():
                if _is_embedded_image(value):
                    columns_with_images.add(str(key))
                cells[str(key)] = _as_cell(value, f"{number}/{key}")
            yield place, cells

    # from_records reads the first records at once, which fills columns_with_images.
    table = from_records(reader.name, f"{path}, as {reader} reads it", records(), wanted)
    if table.columns["image"][0] in columns_with_images:
        return replace(table, own_images=_EmbeddedImages(reader, path).read, numbers_images=True)
    return table
