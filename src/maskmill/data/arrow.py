"""Memory-mapped Arrow files that carry a format stamp."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.errors import InputError
from maskmill.files import atomic, check_stamp, stamp


@contextmanager
def table_writer(path: Path, kind: str, schema: pa.Schema, **facts: Any) -> Iterator[Any]:
    schema = schema.with_metadata({"maskmill": json.dumps(stamp(kind) | facts)})
    with atomic(path) as partial, pa.ipc.new_file(str(partial), schema) as writer:
        yield writer


def open_table(path: Path, kind: str) -> tuple[pa.Table, dict[str, Any]]:
    """The table, mapped and not read, and the facts written with it."""
    try:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    except (OSError, pa.ArrowInvalid):
        problem = f"not a maskmill {kind} file, or cut off" if path.exists() else "no such file"
        raise InputError(f"{path}: {problem}. Check the path, or build it again.") from None
    facts = json.loads((table.schema.metadata or {}).get(b"maskmill", b"{}"))
    return table, check_stamp(facts, kind, path)


def matrix_column(matrix: NDArray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


class Matrix:
    """A column of equally long lists, indexed like a 2-D array.

    Arrow's own `take` joins the chunks first, which would copy the whole column into memory.
    """

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.width: int = column.type.list_size
        self.chunks = [c.flatten().to_numpy().reshape(-1, self.width) for c in column.chunks]
        self._starts = np.cumsum([0] + [len(chunk) for chunk in self.chunks])

    def __getitem__(self, rows: NDArray[np.integer]) -> NDArray:
        taken = np.empty((len(rows), self.width), self.chunks[0].dtype)
        chunk_of = np.searchsorted(self._starts, rows, side="right") - 1
        for chunk in np.unique(chunk_of):
            inside = chunk_of == chunk
            taken[inside] = self.chunks[chunk][rows[inside] - self._starts[chunk]]
        return taken
