"""Reading a prepared data set: `store.json`, `texts.arrow`, `images.arrow`, `tokenizer.json`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.data.arrow import Matrix, open_table
from maskmill.data.text import WordPieces
from maskmill.errors import InputError
from maskmill.files import read_json, read_text

STORE_FILE = "store.json"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / STORE_FILE).exists():
            raise InputError(f"{folder}: this data is not prepared. Run the workflow to build it.")
        self.facts = read_json(folder / STORE_FILE, "store")
        self._texts, _ = open_table(folder / "texts.arrow", "store")
        self._images, _ = open_table(folder / "images.arrow", "store")
        self.token_ids, self.word_ids, self.classes, self.image_rows = (
            Matrix(self._texts[name]) for name in ("token_ids", "word_ids", "classes", "images")
        )

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # A spawned loader worker maps the files again, and gets no copy of them.
        return Store, (self.folder,)

    @cached_property
    def tokenizer(self) -> WordPieces:
        return WordPieces(read_text(self.folder / "tokenizer.json"))

    @property
    def image_count(self) -> int:
        return self._images.num_rows

    def rows(self, splits: Sequence[str]) -> NDArray[np.int64]:
        """The rows of the texts in `splits`, in the order of the source's files."""
        counts = self.facts["texts"]
        if empty := [split for split in splits if not counts.get(split)]:
            raise InputError(
                f"{self.folder}: the split {empty[0]!r} is empty. "
                f"Use splits that have data: {', '.join(s for s in counts if counts[s])}."
            )
        wanted = [list(counts).index(split) for split in splits]
        return np.flatnonzero(np.isin(self._texts["split"].to_numpy(), wanted))

    def values(self, column: str, rows: NDArray[np.integer]) -> list[Any]:
        cells = self._texts[column]
        return [cells[row].as_py() for row in rows.tolist()]

    def chunks(self, column: str) -> Iterator[list[Any]]:
        """A whole column, in the same pieces as each Matrix's `chunks`."""
        return (chunk.to_pylist() for chunk in self._texts[column].chunks)

    def image(self, row: int) -> bytes:
        return self._images["content"][row].as_py()

    def check_origin(self, derived: Path, fingerprint: str) -> None:
        if fingerprint != self.facts["fingerprint"]:
            raise InputError(
                f"{derived}: made from other data than {self.folder} now holds. "
                "Remove that folder, and the workflow builds it again."
            )
