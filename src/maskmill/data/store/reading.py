"""Reading a prepared data set.

store.json            counts and the fingerprint; written last
parts/texts-N.arrow   every text that was read, with its tokens and the numbers of its images
parts/images-N.arrow  every image that a text names, with its hashes; a broken one has no content
rows-SPLIT.i32        the usable examples of a split: a text's row, then its images' numbers
rejected.jsonl        each record that was left out, with its reason and place
sources.arrow         the files that it was built from; see ledger.py
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskmill.core.errors import InputError
from maskmill.core.files import read_json, read_text
from maskmill.data.images.decoding import decode
from maskmill.data.store.arrow import RESIDENT_BYTES, Mapped, MappedTable, Matrix
from maskmill.data.text.tokenizer import TOKENIZER_FILE, TextTokenizer

STORE_FILE = "store.json"
FEATURES_FILE = "features.arrow"  # in a folder of its own: a frozen network's outputs
REJECTED_FILE = "rejected.jsonl"
ROW_TYPE = np.dtype("<i4")


def part_path(folder: Path, what: str, number: int) -> Path:
    """Return the file of part `number`. `what` is its kind, such as "texts" or "images"."""
    return folder / "parts" / f"{what}-{number:05d}.arrow"


def part_paths(folder: Path, what: str, layout: Mapping[str, int]) -> list[Path]:
    """Return the files of all "texts" or "images", given a store's fact "layout"."""
    count = -(-layout[what] // layout[f"{what}_per_part"])
    return [part_path(folder, what, number) for number in range(count)]


def open_parts(folder: Path, what: str, layout: Mapping[str, int]) -> Iterator[MappedTable]:
    """Yield those parts in order, mapping each when it is reached."""
    return (MappedTable(path, "store") for path in part_paths(folder, what, layout))


def rows_path(folder: Path, split: str) -> Path:
    """Return the file that lists the examples of `split`."""
    return folder / f"rows-{split}.i32"


def rows_size(count: int, pictures: int) -> int:
    """Return the size in bytes of a file of `count` examples with `pictures` images each."""
    return count * (1 + pictures) * ROW_TYPE.itemsize


def evenly_spaced(total: int, count: int) -> NDArray[np.int64]:
    """Return at most `count` indices, spread evenly from 0 to `total` - 1."""
    return np.unique(np.linspace(0, total - 1, count).astype(np.int64))


class ExampleSelection:
    """Some examples of a store, mapped from the files that list them.

    rows: (examples,), each example's text row in the store.
    images: (examples, pictures), each example's image numbers.
    matrix: (examples, 1 + pictures), both side by side.
    """

    def __init__(self, counts: Mapping[Path, int], pictures: int) -> None:
        """Map the files in `counts`, which gives the number of examples in each."""
        self._files = [Mapped(path) for path in counts]
        for file, (path, count) in zip(self._files, counts.items(), strict=True):
            if file.buffer.size != rows_size(count, pictures):
                raise InputError(
                    f"{path}: it should hold {count:,} examples, but is cut off or damaged. "
                    "Run the workflow, which builds it again."
                )
        parts = [np.frombuffer(file.buffer, ROW_TYPE) for file in self._files]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self.matrix = joined.reshape(-1, 1 + pictures)
        self.rows = self.matrix[:, 0]
        self.images = self.matrix[:, 1:]

    def release(self) -> None:
        """Drop the files' pages from this process's memory, if the selection is large."""
        if self.matrix.nbytes > RESIDENT_BYTES // 16:
            for file in self._files:
                file.release()

    def blocks(self, size: int = 1 << 20) -> Iterator[NDArray[np.int32]]:
        """Yield `matrix` in blocks of `size` rows, and release the pages after each."""
        for start in range(0, len(self.matrix), size):
            yield self.matrix[start : start + size]
            self.release()


class Store:
    """A prepared data set, memory-mapped from its `folder`.

    token_ids, word_ids, classes: (texts, max_tokens), to be indexed with an array of text rows.
    facts: the content of store.json.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / STORE_FILE).exists():
            raise InputError(f"{folder}: this data is not prepared. Run the workflow to build it.")
        self.facts = read_json(folder / STORE_FILE, "store")
        self.layout: dict[str, int] = self.facts["layout"]
        self.text_parts = list(open_parts(folder, "texts", self.layout))
        self.token_ids = Matrix(self.text_parts, "token_ids")
        self.word_ids = Matrix(self.text_parts, "word_ids")
        self.classes = Matrix(self.text_parts, "classes")
        self._image_parts: dict[int, MappedTable] = {}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # A spawned loader worker maps the files again, and gets no copy of them.
        return Store, (self.folder,)

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        """The tokenizer that the store's texts were encoded with."""
        return TextTokenizer(read_text(self.folder / TOKENIZER_FILE, "utf-8"))

    @property
    def has_own_questions(self) -> bool:
        """Whether these are a user's questions. A store's folder is named after its source."""
        return self.folder.name.startswith("questions-")

    @property
    def image_count(self) -> int:
        """The number of images, including the broken ones."""
        return self.layout["images"]

    def select(self, splits: Sequence[str]) -> ExampleSelection:
        """Return the examples of `splits`. Refuse a split that is empty.

        The splits come in the store's order, and each one's examples in that of the source's files.
        """
        counts = self.facts["texts"]
        empty = [split for split in splits if not counts.get(split)]
        if empty:
            raise InputError(
                f"{self.folder}: the split {empty[0]!r} is empty. "
                f"Use splits that have data: {', '.join(s for s in counts if counts[s])}."
            )
        files = {rows_path(self.folder, s): count for s, count in counts.items() if s in splits}
        return ExampleSelection(files, self.layout["pictures"])

    def rows(self, splits: Sequence[str]) -> NDArray[np.int32]:
        """Return the text rows of the examples of `splits`."""
        return self.select(splits).rows

    def each(self, column: str, rows: NDArray[np.integer]) -> Iterator[Any]:
        """Yield the value of a text column, such as "text" or "answers", for each of `rows`."""
        for start in range(0, len(rows), 1024):
            parts, offsets = np.divmod(rows[start : start + 1024], self.layout["texts_per_part"])
            columns = {part: self.text_parts[part].table[column] for part in set(parts.tolist())}
            for part, offset in zip(parts.tolist(), offsets.tolist(), strict=True):
                yield columns[part][offset].as_py()
            if len(self.text_parts) > 1:
                for part in columns:
                    self.text_parts[part].release()

    def values(self, column: str, rows: NDArray[np.integer]) -> list[Any]:
        """Return the values of a text column for `rows`."""
        return list(self.each(column, rows))

    def image_parts(self) -> Iterator[MappedTable]:
        """Yield the image parts in order, mapping each when it is reached."""
        return open_parts(self.folder, "images", self.layout)

    def image_names(self, numbers: NDArray[np.integer]) -> list[str]:
        """Return the names that the source's files give these images."""
        names = [name for part in self.image_parts() for name in part.table["name"].to_pylist()]
        return [names[number] for number in numbers.tolist()]

    def image(self, number: int) -> bytes:
        """Return the bytes of an image's file. They are empty for a broken image."""
        part, offset = divmod(number, self.layout["images_per_part"])
        if part not in self._image_parts:
            self._image_parts[part] = MappedTable(part_path(self.folder, "images", part), "store")
        content = self._image_parts[part].table["content"][offset].as_py()
        if self.layout["image_bytes"] > RESIDENT_BYTES:
            self._image_parts[part].release()
        return content

    def decoded(self, number: int) -> Image.Image:
        """Return an image in 8-bit RGB. All deeper images of a store are scaled alike."""
        return decode(self.image(number), self.facts.get("value_range"))

    def check_origin(self, derived: Path, fingerprint: str) -> None:
        """Refuse the folder `derived` if the `fingerprint` that it recorded is not this store's."""
        if fingerprint != self.facts["fingerprint"]:
            raise InputError(
                f"{derived}: made from other data than {self.folder} now holds. "
                "Remove that folder, and the workflow builds it again."
            )
