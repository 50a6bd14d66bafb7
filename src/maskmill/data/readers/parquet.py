"""Read Parquet and Arrow tables, which either hold their images or name image files."""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maskmill.core.errors import InputError
from maskmill.data.images.decoding import Unreadable, load
from maskmill.data.readers.archives import file_key
from maskmill.data.readers.columns import Records, Wanted, how_to_name, table_by_role
from maskmill.data.readers.rows import Table
from maskmill.data.readers.splits import SplitsInNames

SUFFIXES = (".parquet", ".arrow", ".feather")
# The first bytes of an Arrow file, of an Arrow stream, and of a Parquet file.
_ARROW_FILE, _ARROW_STREAM, _PARQUET = SIGNATURES = (b"ARRO", b"\xff\xff\xff\xff", b"PAR1")
# The name shown for the split's column, when the split comes from each file's name.
_SPLIT_FROM_FILE_NAME = "the files' names"
_BATCH_ROWS = 64
_MIN_ROWS_TO_SEEK = 256  # To skip at least this many rows, it pays to look for the row's group.
_NAME_COLUMNS = ("filename", "file_name", "image_name")  # in a copy of a published data set
_MAX_OPEN_FILES = 8  # A copy's official order may go back and forth between the splits' files.


class ColumnFile:
    """One Parquet or Arrow file, read in batches of rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            start = file.read(4)
        is_arrow = start in (_ARROW_FILE, _ARROW_STREAM) or path.suffix in SUFFIXES[1:]
        self.format = "arrow" if is_arrow and start != _PARQUET else "parquet"
        self._group_starts = [0]  # the rows at which reading can begin
        with self._explain_errors():
            if self.format == "arrow":
                opener = pa.ipc.open_file if start == _ARROW_FILE else pa.ipc.open_stream
                self._table = opener(pa.memory_map(str(path))).read_all()
                self.schema = self._table.schema
            else:
                self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
                self.schema = self._file.schema_arrow
                groups = map(self._file.metadata.row_group, range(self._file.num_row_groups - 1))
                self._group_starts += itertools.accumulate(group.num_rows for group in groups)
        # `image` keeps its latest batch, which holds the rows from `_batch_start` to `_batch_end`.
        self._batches = self.batches()
        self._batch: Any = None
        self._batch_start = 0
        self._batch_end = 0

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.path}: not readable as {self.format.title()} ({error}). Get it again."
            ) from None

    def batches(self, columns: list[str] | None = None, first_group: int = 0) -> Iterator[Any]:
        """Yield these columns, or all, a few rows at a time."""
        with self._explain_errors():
            if self.format == "arrow":
                yield from self._table.select(columns or self.schema.names).to_batches(_BATCH_ROWS)
            else:
                groups = range(first_group, self._file.num_row_groups)
                yield from self._file.iter_batches(_BATCH_ROWS, groups, columns)

    def records(self, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
        """Yield each row's cells in these columns, or in all."""
        return (record for batch in self.batches(columns) for record in batch.to_pylist())

    def class_names(self, column: str) -> dict[int, str]:
        """Return the names that Hugging Face's `datasets` has saved for a column's numbers."""
        saved = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        features = saved.get("info", {}).get("features", {})
        return dict(enumerate(features.get(column, {}).get("names", ())))

    def file_columns(self) -> list[str]:
        """Return the columns that hold files: as bytes, or as Hugging Face's `bytes` and `path`."""

        def holds_files(arrow_type: Any) -> bool:
            if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
                return holds_files(arrow_type.value_type)
            if pa.types.is_struct(arrow_type):
                return arrow_type.get_field_index("bytes") >= 0
            return pa.types.is_binary(arrow_type) or pa.types.is_large_binary(arrow_type)

        return [column.name for column in self.schema if holds_files(column.type)]

    def image(self, row: int, column: str) -> bytes:
        """Return the encoded image in a cell. Reading rows in order is fastest."""
        group = bisect.bisect_right(self._group_starts, row) - 1
        start = self._group_starts[group]
        is_far_ahead = row >= self._batch_end + _MIN_ROWS_TO_SEEK and start > self._batch_start
        if row < self._batch_start or is_far_ahead:
            self._batches = self.batches(first_group=group)
            self._batch_start = self._batch_end = start
        while row >= self._batch_end:
            self._batch = next(self._batches)
            self._batch_start = self._batch_end
            self._batch_end += self._batch.num_rows
        return _embedded_bytes(self._batch[column][row - self._batch_start].as_py())


def _embedded_bytes(cell: Any) -> bytes:
    """Return the encoded image that a cell holds, or b"" if it holds none, or several."""
    if isinstance(cell, list) and len(cell) == 1:
        return _embedded_bytes(cell[0])
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def _holds_images(sample: list[dict[str, Any]], column: str) -> bool:
    for record in sample:
        with suppress(Unreadable):
            load(_embedded_bytes(record[column]))
            return True
    return False


def _columns_of(file: ColumnFile, wanted: Wanted, sample: list[Any]) -> dict[str, list[str]]:
    """Return the columns of each role. A column of images goes before one of names or URLs."""
    place = str(file.path)
    inside = [column for column in file.file_columns() if _holds_images(sample, column)]
    if inside and "image" not in wanted.named and not wanted.has_images:
        with suppress(InputError):
            columns = wanted.columns(file.schema.names, place, sample)
            if columns["image"][0] in inside:
                return columns
        if len(inside) > 1:
            raise InputError(
                f"{place}: the image may be in {inside[0]!r} or in {inside[1]!r}. "
                f"{how_to_name('image', inside[0])}"
            )
        wanted = replace(wanted, named={**wanted.named, "image": inside[0]})
    return wanted.columns(file.schema.names, place, sample)


def _require_columns(
    file: ColumnFile, first: ColumnFile, columns: dict[str, list[str]], wanted: Wanted
) -> None:
    """Refuse a file that lacks one of the first file's `columns`, or alone has one of splits."""
    for name in itertools.chain(*columns.values()):
        if name not in file.schema.names:
            raise InputError(
                f"{file.path}: there is no column {name!r}, as {first.path.name} has. It has "
                f"{', '.join(file.schema.names)}. Give all files the same columns."
            )
    if "split" not in columns and set(file.schema.names) - set(first.schema.names):
        own_columns = _columns_of(file, wanted, list(itertools.islice(file.records(), _BATCH_ROWS)))
        if "split" in own_columns:
            _require_columns(first, file, own_columns, wanted)


def open_parquet(paths: Sequence[Path], wanted: Wanted, splits: Sequence[str] = ()) -> Table:
    """Open Parquet or Arrow files as one table. An image in a cell is called FILE/ROW/COLUMN.

    splits: the split of each file, which is used if no column holds the split.
    """
    open_file = functools.lru_cache(1)(lambda number: ColumnFile(paths[number]))
    first = ColumnFile(paths[0])
    sample = list(itertools.islice(first.records(), _BATCH_ROWS))
    columns = _columns_of(first, wanted, sample)
    image_columns = columns["image"] + columns.get("image2", [])
    has_file_splits = bool(splits) and "split" not in columns

    def records() -> Records:
        names = SplitsInNames()  # of the embedded images, whose rows get other names below
        for number, path in enumerate(paths):
            file = ColumnFile(path)
            _require_columns(file, first, columns, wanted)
            label = columns["label"][0] if wanted.required[1] == "label" else ""
            class_names = file.class_names(label)
            for row, record in enumerate(file.records([*itertools.chain(*columns.values())])):
                if class_names:
                    record[label] = class_names.get(record[label])
                for name in image_columns:
                    if _embedded_bytes(record[name]):
                        if isinstance(record[name], dict):
                            names.add(record[name].get("path") or "")
                        record[name] = f"{number}/{row}/{name}"
                    elif isinstance(record[name], dict):
                        record[name] = record[name].get("path")
                if has_file_splits:
                    record[_SPLIT_FROM_FILE_NAME] = splits[number]
                yield f"{path}, row {row + 1}", record
        if "split" in wanted.roles and not (has_file_splits or "split" in columns):
            names.require_none(paths[0], wanted.accept)

    def read_image(name: str) -> bytes:
        match = re.fullmatch(r"(\d+)/(\d+)/(.*)", name)
        if not match:
            raise FileNotFoundError("its row holds a path and no image")
        return open_file(int(match[1])).image(int(match[2]), match[3])

    shown = columns | {"split": [_SPLIT_FROM_FILE_NAME]} if has_file_splits else columns
    table = table_by_role(first.format, records(), shown)
    if any(_embedded_bytes(record[image_columns[0]]) for record in sample):
        return replace(table, own_images=read_image, numbers_images=True)
    return table


def is_parquet_copy(path: Path) -> bool:
    """Return whether `path` is a folder with Parquet files directly in it."""
    return path.is_dir() and any(path.glob("*.parquet"))


def _official_names(file: ColumnFile, image_columns: list[str]) -> Iterator[list[str]]:
    """Yield the names that the published data set gives each row's images."""
    name_column = next((name for name in _NAME_COLUMNS if name in file.schema.names), None)
    image_type = file.schema.field(image_columns[0]).type
    if "identifier" in file.schema.names and len(image_columns) == 2:
        # NLVR2's example dev-850-0-1 has the images dev-850-0-img0.png and dev-850-0-img1.png.
        for record in file.records(["identifier"]):
            yield [f"{record['identifier'].rpartition('-')[0]}-img{n}.png" for n in (0, 1)]
    elif name_column:
        for record in file.records([name_column]):
            yield [record[name_column] or ""]
    elif pa.types.is_struct(image_type) and image_type.get_field_index("path") >= 0:
        for record in file.records([f"{image_columns[0]}.path"]):
            yield [(record[image_columns[0]] or {}).get("path") or ""]
    else:
        raise InputError(
            f"{file.path}: no column, such as `filename`, gives the images' names. Use another "
            "copy, or read this one as data of your own."
        )


class ParquetCopy:
    """A published data set's images in a folder of Parquet files, read like an `Archive`.

    Texts and splits still come from the official files, so the copy's columns for them go unread.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open = functools.lru_cache(_MAX_OPEN_FILES)(ColumnFile)
        self._cells: dict[str, tuple[Path, int, str]] = {}  # by `file_key`: file, row and column
        for file_path in sorted(path.glob("*.parquet")):
            file = self._open(file_path)
            columns = file.file_columns()
            if not columns:
                raise InputError(
                    f"{file_path}: this file holds no images. Move it away, or name the images' "
                    "folder in `mirrors`."
                )
            for row, names in enumerate(_official_names(file, columns)):
                for name, column in zip(names, columns, strict=False):
                    self._cells.setdefault(file_key(name), (file_path, row, column))

    def find(self, given: str) -> str | None:
        """Return the name that `read` takes for the image `given`, or None if it is not here."""
        key = file_key(given)
        return key if key in self._cells else None

    def read(self, name: str) -> bytes:
        """Return the bytes of an image, by the name that `find` returned."""
        path, row, column = self._cells[name]
        return self._open(path).image(row, column)
