"""Parquet tables, with their images inside them or beside them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maskmill.data.readers.rows import Table
from maskmill.data.readers.tabular import Records, Wanted, by_role
from maskmill.errors import InputError

_FROM_NAME = "the files' names"
_FAR = 256  # rows ahead, from which it pays to look for the row's group


class ParquetFiles:
    """Hugging Face's image columns hold the files themselves. Such an image's name is its row."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._at: tuple[int, int, int] = (-1, 0, 0)  # the batch's file, first row and end

    @contextmanager
    def guard(self, file: int) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self._paths[file]}: not readable as Parquet ({error}). Get it again."
            ) from None

    def open(self, file: int) -> Any:
        with self.guard(file):
            return pq.ParquetFile(self._paths[file], buffer_size=1 << 20, pre_buffer=False)

    def records(self, columns: dict[str, list[str]], splits: list[str]) -> Records:
        """`splits` has each file's, where their names give them."""
        names = [name for found in columns.values() for name in found]
        pictures = columns["image"] + columns.get("image2", [])
        for file, path in enumerate(self._paths):
            with self.guard(file):
                batches = self.open(file).iter_batches(64, columns=names)
                for row, record in enumerate(r for b in batches for r in b.to_pylist()):
                    for name in pictures:
                        if _content(cell := record.get(name)):
                            record[name] = f"{file}/{row}/{name}"
                        elif isinstance(cell, dict):
                            record[name] = cell.get("path")
                    split = {_FROM_NAME: splits[file]} if splits else {}
                    yield f"{path}, row {row + 1}", record | split

    def image(self, key: str) -> bytes:
        if not (found := re.fullmatch(r"(\d+)/(\d+)/(.*)", key)):
            raise FileNotFoundError("its row holds a path and no image")
        file, row, column = int(found[1]), int(found[2]), found[3]
        with self.guard(file):
            if file != self._at[0] or not self._at[1] <= row < self._at[2] + _FAR:
                self._seek(file, row)
            while row >= self._at[2]:
                self._batch = next(self._batches)
                self._at = (file, self._at[2], self._at[2] + self._batch.num_rows)
        return _content(self._batch[column][row - self._at[1]].as_py())

    def _seek(self, file: int, row: int) -> None:
        opened, start, group = self.open(file), 0, 0
        while start + (size := opened.metadata.row_group(group).num_rows) <= row:
            start, group = start + size, group + 1
        if file == self._at[0] and start <= self._at[1] <= row:
            return  # It is further on in the row group that is being read.
        self._batches = opened.iter_batches(64, range(group, opened.num_row_groups))
        self._at = (file, start, start)


def image_columns(file: Any) -> list[str]:
    """Return the columns that hold files: as bytes, or as Hugging Face's `bytes` and `path`."""

    def holds_files(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return [column.name for column in file.schema_arrow if holds_files(column.type)]


def _content(cell: Any) -> bytes:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else b""


def parquet(paths: Sequence[Path], wanted: Wanted, splits: Sequence[str] = ()) -> Table:
    files = ParquetFiles(paths)
    columns = wanted.columns(files.open(0).schema_arrow.names, str(paths[0]))
    with files.guard(0):
        first = next(files.open(0).iter_batches(64, columns=columns["image"]), None)
    embedded = first is not None and any(map(_content, first[0].to_pylist()))
    own_images = files.image if embedded else None
    named = [] if "split" in columns else list(splits)
    records, by_name = files.records(columns, named), {"split": [_FROM_NAME]} if named else {}
    return by_role("parquet", records, columns | by_name, own_images=own_images)
