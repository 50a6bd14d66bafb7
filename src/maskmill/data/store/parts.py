"""Writing a store's parts: Arrow files that each hold a fixed range of its images or texts.

A part depends only on the index, so neither the number of jobs nor a restart changes it.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from maskmill.core.errors import InputError
from maskmill.core.files import locked, remove_partials
from maskmill.data.sources.base import Reading, Source
from maskmill.data.store.arrow import MappedTable, matrix_column, table_writer
from maskmill.data.store.images import SCHEMA, inspect
from maskmill.data.store.index import Index
from maskmill.data.store.reading import part_path, part_paths
from maskmill.data.text.tags import Tagger, token_classes
from maskmill.data.text.tokenizer import TextTokenizer

TEXTS_PER_PART = 50_000
IMAGES_PER_PART = 5_000
_BYTES_PER_BATCH = 32 << 20


@dataclass(frozen=True)
class PrepareJob:
    """Everything that a job needs to prepare one data set as a store."""

    folder: Path  # the store's folder
    source: Source
    reading: Reading
    tokenizer: TextTokenizer
    load_tagger: Callable[[], Tagger] | None  # None if no word classes are needed
    max_tokens: int
    has_english_tags: bool = False  # The tagger is for English, and the texts may not be.


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _is_written(path: Path, made_from: str) -> bool:
    """Return whether the part exists and was made from the input with the hash `made_from`.

    If not, delete what an interrupted write of the part left behind.
    """
    try:
        if MappedTable(path, "store").facts["made_from"] == made_from:
            return True
    except InputError:
        pass
    remove_partials(path.parent, path.name)
    return False


def layout_of(index: Index) -> dict[str, int]:
    """Return the numbers of texts and images in the store of this index, and in each part."""
    counts = {"texts": index.text_count, "images": index.image_count}
    return counts | {"texts_per_part": TEXTS_PER_PART, "images_per_part": IMAGES_PER_PART}


class PartWriter:
    """Writes a store's parts. `parts` lists them all, as ("images" or "texts", number).

    keeps_images: if false, the parts only describe the images, which is enough for a check.
    """

    def __init__(self, job: PrepareJob, index: Index, keeps_images: bool = True) -> None:
        self._keeps_images = keeps_images
        self._job = job
        self._index = index
        # The images and the tagger are opened only if a part turns out to need them.
        self._image_reader = functools.cache(lambda: job.source.images(job.reading))
        self._tagger = functools.cache(job.load_tagger) if job.load_tagger else None
        self.parts = [
            (what, number)
            for what in ("images", "texts")
            for number, _ in enumerate(part_paths(job.folder, what, layout_of(index)))
        ]

    def write(self, what: str, number: int) -> bool:
        """Write a part, unless it is there. Return whether it was written."""
        path = part_path(self._job.folder, what, number)
        locks = self._job.folder / "jobs"
        locks.mkdir(parents=True, exist_ok=True)
        with locked(locks / f"{path.stem}.lock"):  # Another study may be writing this part.
            if what == "images":
                return self._write_images(path, number)
            return self._write_texts(path, number)

    def _write_images(self, path: Path, number: int) -> bool:
        images = list(self._index.images(number * IMAGES_PER_PART, (number + 1) * IMAGES_PER_PART))
        made_from = _digest([images, self._index.signature])
        if _is_written(path, made_from):
            return False
        video = self._job.source.kind == "clips"
        read = self._image_reader()
        batch: list[dict[str, Any]] = []
        held_bytes = 0
        with table_writer(path, "store", SCHEMA, made_from=made_from) as writer:
            for done, (name, aliases) in enumerate(images, start=1):
                row = inspect(name, read, video)
                row["aliases"] = aliases
                batch.append(row if self._keeps_images else row | {"content": b""})
                held_bytes += row["size"]
                if held_bytes > _BYTES_PER_BATCH or done == len(images):
                    writer.write_batch(pa.RecordBatch.from_pylist(batch, SCHEMA))
                    batch, held_bytes = [], 0
        return True

    def _write_texts(self, path: Path, number: int) -> bool:
        records = self._index.texts(number * TEXTS_PER_PART, (number + 1) * TEXTS_PER_PART)
        made_from = _digest(records)
        if _is_written(path, made_from):
            return False
        job = self._job
        texts = records["text"]
        encoded = job.tokenizer.encode(texts, job.max_tokens)
        classes = np.full_like(encoded.word_ids, -1)
        if self._tagger:
            classes = token_classes(texts, encoded.offsets, self._tagger())
        matrices: dict[str, np.ndarray] = {
            "images": np.array([records["image0"], records["image1"]], np.int32).T,
            "token_ids": encoded.token_ids,
            "word_ids": encoded.word_ids,
            "classes": classes,
        }
        digest = hashlib.sha256(made_from.encode())
        for matrix in matrices.values():
            digest.update(matrix.tobytes())
        columns = {}
        for name in ("id", "text", "consensus", "group"):
            columns[name] = pa.array(records[name], pa.string())
        for name in ("split", "label"):
            columns[name] = pa.array(records[name], pa.int8())
        columns["answers"] = pa.array(map(json.loads, records["answers"]), pa.list_(pa.string()))
        for name, matrix in matrices.items():
            columns[name] = matrix_column(matrix)
        batch = pa.record_batch(columns)
        facts = {"made_from": made_from, "digest": digest.hexdigest()}
        with table_writer(path, "store", batch.schema, **facts) as writer:
            writer.write_batch(batch)
        return True
