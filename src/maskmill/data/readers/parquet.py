"""Read Parquet tables, which either hold their images or name image files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maskmill.data.readers.rows import Table
from maskmill.data.readers.tabular import Records, Wanted, table_by_role
from maskmill.errors import InputError

# The name shown for the split's column, when the split comes from each file's name.
_SPLIT_FROM_FILE_NAME = "the files' names"
_BATCH_ROWS = 64
_MIN_ROWS_TO_SEEK = 256  # To skip at least this many rows, it pays to look for the row's group.


class ParquetFiles:
    """The Parquet files of one table. Methods take a file's index in `paths` as `file`.

    Hugging Face's image columns hold the encoded images themselves. `records` replaces such an
    image with the key FILE/ROW/COLUMN, and `read_image` returns the bytes for a key.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        # `read_image` keeps its latest batch, which is rows [start, end) of one file.
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._batch_file = -1
        self._batch_start = 0
        self._batch_end = 0

    @contextmanager
    def explain_errors(self, file: int) -> Iterator[None]:
        """Turn an error in reading into an InputError that names the file."""
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self._paths[file]}: not readable as Parquet ({error}). Get it again."
            ) from None

    def open(self, file: int) -> Any:
        """Return the file as a pyarrow ParquetFile."""
        with self.explain_errors(file):
            return pq.ParquetFile(self._paths[file], buffer_size=1 << 20, pre_buffer=False)

    def records(self, columns: dict[str, list[str]], splits: list[str]) -> Records:
        """Yield (place, cells by column name) for every row of every file.

        columns: the names of the columns to read, by role.
        splits: the split of each file, if the files' names give the splits, or else [].
        """
        names = [name for role_names in columns.values() for name in role_names]
        image_names = columns["image"] + columns.get("image2", [])
        for file, path in enumerate(self._paths):
            with self.explain_errors(file):
                batches = self.open(file).iter_batches(_BATCH_ROWS, columns=names)
                records = (record for batch in batches for record in batch.to_pylist())
                for row, record in enumerate(records):
                    for name in image_names:
                        cell = record.get(name)
                        if _embedded_bytes(cell):
                            record[name] = f"{file}/{row}/{name}"
                        elif isinstance(cell, dict):
                            record[name] = cell.get("path")
                    if splits:
                        record[_SPLIT_FROM_FILE_NAME] = splits[file]
                    yield f"{path}, row {row + 1}", record

    def read_image(self, key: str) -> bytes:
        """Return the encoded image at FILE/ROW/COLUMN. Reading rows in order is fastest."""
        match = re.fullmatch(r"(\d+)/(\d+)/(.*)", key)
        if not match:
            raise FileNotFoundError("its row holds a path and no image")
        file = int(match[1])
        row = int(match[2])
        column = match[3]
        with self.explain_errors(file):
            is_near = self._batch_start <= row < self._batch_end + _MIN_ROWS_TO_SEEK
            if file != self._batch_file or not is_near:
                self._seek(file, row)
            while row >= self._batch_end:
                self._batch = next(self._batches)
                self._batch_start = self._batch_end
                self._batch_end += self._batch.num_rows
        return _embedded_bytes(self._batch[column][row - self._batch_start].as_py())

    def _seek(self, file: int, row: int) -> None:
        """Restart the batches at the row group that holds `row`."""
        opened = self.open(file)
        group = 0
        group_start = 0
        while True:
            group_end = group_start + opened.metadata.row_group(group).num_rows
            if row < group_end:
                break
            group += 1
            group_start = group_end
        if file == self._batch_file and group_start <= self._batch_start <= row:
            return  # The row is further on in the row group that is being read.
        self._batches = opened.iter_batches(_BATCH_ROWS, range(group, opened.num_row_groups))
        self._batch_file = file
        self._batch_start = group_start
        self._batch_end = group_start


def image_columns(file: Any) -> list[str]:
    """Return the columns that hold files: as bytes, or as Hugging Face's `bytes` and `path`."""

    def holds_files(arrow_type: Any) -> bool:
        if pa.types.is_struct(arrow_type):
            return arrow_type.get_field_index("bytes") >= 0
        return pa.types.is_binary(arrow_type) or pa.types.is_large_binary(arrow_type)

    return [column.name for column in file.schema_arrow if holds_files(column.type)]


def _embedded_bytes(cell: Any) -> bytes:
    """Return the encoded image that a cell holds, or b"" if it holds none."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def open_parquet(paths: Sequence[Path], wanted: Wanted, splits: Sequence[str] = ()) -> Table:
    """Open Parquet files as one table. The first file decides the columns.

    splits: the split of each file, which is used if no column holds the split.
    """
    files = ParquetFiles(paths)
    columns = wanted.columns(files.open(0).schema_arrow.names, str(paths[0]))
    with files.explain_errors(0):
        first_batch = next(files.open(0).iter_batches(_BATCH_ROWS, columns=columns["image"]), None)
    own_images = None
    if first_batch is not None and any(map(_embedded_bytes, first_batch[0].to_pylist())):
        own_images = files.read_image
    file_splits = [] if "split" in columns else list(splits)
    records = files.records(columns, file_splits)
    table_columns = columns | {"split": [_SPLIT_FROM_FILE_NAME]} if file_splits else columns
    return table_by_role("parquet", records, table_columns, own_images=own_images)
