"""Memory-mapped files, most of them Arrow with a format stamp."""

import ctypes
import json
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.files import atomic, check_stamp, stamp

# Files that together are larger than this have their pages released after each read.
RESIDENT_BYTES = 256 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Mapped:
    """A file that is mapped into memory, read-only, as `buffer`."""

    def __init__(self, path: Path) -> None:
        try:
            with pa.memory_map(str(path)) as file:
                self.buffer = file.read_buffer()
        except OSError:
            raise InputError(f"{path}: no such file. Check the path, or build it again.") from None

    def release(self) -> None:
        """Drop the file's pages from this process's memory. They stay in the system's cache.

        Pages that a process has read count as its memory, which would otherwise grow to the size of
        the corpus and get the job killed.
        """
        _madvise(self.buffer.address, self.buffer.size, mmap.MADV_DONTNEED)


class MappedTable(Mapped):
    """A memory-mapped Arrow file in the stored format `kind`.

    `table` is read only as it is used. `facts` is the metadata that `table_writer` was given.
    """

    def __init__(self, path: Path, kind: str) -> None:
        super().__init__(path)
        try:
            self.table = pa.ipc.open_file(self.buffer).read_all()
        except (OSError, pa.ArrowInvalid):
            raise InputError(
                f"{path}: not a maskmill {kind} file, or cut off. "
                "Check the path. If it is in the cache, run the workflow, which builds it again."
            ) from None
        facts = json.loads((self.table.schema.metadata or {}).get(b"maskmill", b"{}"))
        self.facts = check_stamp(facts, kind, path)
        self.release()


@contextmanager
def table_writer(path: Path, kind: str, schema: pa.Schema, **facts: Any) -> Iterator[Any]:
    """Yield a writer for an Arrow file in the stored format `kind`, with `facts` as metadata.

    The file is written atomically.
    """
    schema = schema.with_metadata({"maskmill": json.dumps(stamp(kind) | facts)})
    with atomic(path) as partial, pa.ipc.new_file(str(partial), schema) as writer:
        yield writer


def matrix_column(matrix: NDArray) -> pa.Array:
    """Turn a 2-D array into an Arrow column with one fixed-size list per row."""
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


class Matrix:
    """One column of equally long lists, spread over several files, indexed like a 2-D array.

    Arrow's own `take` joins the chunks first, which would copy the whole column into memory.
    """

    def __init__(self, files: Sequence[MappedTable], name: str) -> None:
        self.width: int = files[0].table[name].type.list_size
        file_chunks = [(file, chunk) for file in files for chunk in file.table[name].chunks]
        self.chunks = [chunk.values.to_numpy().reshape(-1, self.width) for _, chunk in file_chunks]
        self._starts = np.cumsum([0] + [len(chunk) for chunk in self.chunks])
        is_large = sum(file.buffer.size for file in files) > RESIDENT_BYTES
        self._to_release = [file for file, _ in file_chunks] if is_large else None

    def __getitem__(self, rows: NDArray[np.integer]) -> NDArray:
        """Return a copy of these rows, of shape (rows, width)."""
        taken = np.empty((len(rows), self.width), self.chunks[0].dtype)
        chunk_of = np.searchsorted(self._starts, rows, side="right") - 1
        for chunk in np.unique(chunk_of):
            in_chunk = chunk_of == chunk
            taken[in_chunk] = self.chunks[chunk][rows[in_chunk] - self._starts[chunk]]
            if self._to_release:
                self._to_release[chunk].release()
        return taken
