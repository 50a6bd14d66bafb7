"""A user's own reader: a function that is given the data set's path, and yields its records."""

import inspect
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maskmill.data.images.decoding import to_rgb
from maskmill.data.readers.rows import Table
from maskmill.data.readers.tabular import Wanted, from_records
from maskmill.errors import InputError
from maskmill.plugins import Plugin, user_errors


def check_reader(reader: Plugin) -> Any:
    function: Any = reader.load()
    try:
        inspect.signature(function).bind(Path())
    except TypeError:
        raise InputError(
            f"{reader.file}: {reader} must be a function of one argument, the data set's path."
        ) from None
    return function


def _records(reader: Plugin, path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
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


def _is_picture(value: object) -> bool:
    return isinstance(value, bytes | Image.Image)


def _plain(value: Any, name: str) -> Any:
    """Return a cell as a table would hold it. An image itself goes by `name`."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return name if _is_picture(value) else value


class _Pictures:
    """Images that the records hold themselves. They are asked for in order, so one pass serves."""

    def __init__(self, reader: Plugin, path: Path) -> None:
        self._reader, self._path = reader, path
        self._records, self._number = _records(reader, path), -1
        self._record: Mapping[str, Any] = {}

    def read(self, name: str) -> bytes:
        number, _, column = name.partition("/")
        if not number.isdigit():
            raise FileNotFoundError("its record holds a name, where others hold an image")
        if int(number) < self._number:
            self._records, self._number = _records(self._reader, self._path), -1
        while self._number < int(number):
            self._record, self._number = next(self._records, ("", {}))[1], self._number + 1
        if not _is_picture(picture := self._record.get(column)):
            raise InputError(f"{self._reader}: it must yield the same records each time.")
        if isinstance(picture, Image.Image):
            to_rgb(picture).save(content := io.BytesIO(), "PNG")
            return content.getvalue()
        return bytes(picture)  # type: ignore[arg-type]


def read_with(reader: Plugin, path: Path, wanted: Wanted) -> Table:
    with_pictures: set[str] = set()

    def records() -> Iterator[tuple[str, Mapping[str, Any]]]:
        for number, (place, record) in enumerate(_records(reader, path)):
            with_pictures.update(str(key) for key, value in record.items() if _is_picture(value))
            yield place, {str(key): _plain(v, f"{number}/{key}") for key, v in record.items()}

    table = from_records(reader.name, f"{path}, as {reader} reads it", records(), wanted)
    if table.columns["image"][0] in with_pictures:
        return replace(table, own_images=_Pictures(reader, path).read)
    return table
