"""A store's parts. Each depends on the index alone, so neither jobs nor restarts change them."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from maskmill import limits
from maskmill.data.images.decoding import Unreadable, decode
from maskmill.data.sources.base import ReadImage, Reading, Source
from maskmill.data.store.arrow import MappedTable, matrix_column, table_writer
from maskmill.data.store.index import Index
from maskmill.data.store.reading import part_path
from maskmill.data.text.tags import Tagger, token_classes
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.errors import InputError
from maskmill.files import locked, remove_partials

TEXTS_PER_PART = 50_000
IMAGES_PER_PART = 5_000
_BYTES_PER_BATCH = 32 << 20
_IMAGES = pa.schema(
    {
        "name": pa.string(),
        "aliases": pa.string(),  # joined by spaces
        "problem": pa.string(),  # empty for a sound image
        "size": pa.int64(),
        "file_hash": pa.uint64(),  # the first bytes of the SHA-256 of the file,
        "pixel_hash": pa.uint64(),  # and of its pixels, which finds a copy with other metadata
        "content": pa.large_binary(),
    }
)


@dataclass(frozen=True)
class Preparing:
    folder: Path
    source: Source
    reading: Reading
    tokenizer: TextTokenizer
    load_tagger: Callable[[], Tagger] | None
    max_tokens: int


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def inspect(name: str, read: ReadImage, video: bool = False) -> dict[str, Any]:
    """A row of an image part, without its aliases."""
    try:
        content = read(name)
        if len(content) > limits.IMAGE_BYTES:
            raise Unreadable(f"it is over {limits.IMAGE_BYTES >> 20} MB, which is the limit")
        if video:
            from maskmill.data.images.video import frames

            image = frames(content, 1)[0]
        else:
            image = decode(content)
    except (Unreadable, FileNotFoundError) as error:
        unusable = {"size": 0, "file_hash": 0, "pixel_hash": 0, "content": b""}
        return {"name": name, "problem": str(error)} | unusable
    pixels = hashlib.sha256(str(image.size).encode())
    for top in range(0, image.height, 1024):
        pixels.update(image.crop((0, top, image.width, min(image.height, top + 1024))).tobytes())
    hashes = {"file_hash": short_hash(content), "pixel_hash": int.from_bytes(pixels.digest()[:8])}
    return {"name": name, "problem": "", "size": len(content), "content": content} | hashes


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _is_written(path: Path, made_from: str) -> bool:
    try:
        if MappedTable(path, "store").facts["made_from"] == made_from:
            return True
    except InputError:
        pass
    remove_partials(path.parent, path.name)
    return False


class PartWriter:
    def __init__(self, job: Preparing, index: Index) -> None:
        self._job, self._index = job, index
        # Opened only if a part turns out to need them.
        self._images = functools.cache(lambda: job.source.images(job.reading))
        self._tagger = functools.cache(job.load_tagger) if job.load_tagger else None
        self.parts = [
            *(("images", n) for n in range(-(-index.image_count // IMAGES_PER_PART))),
            *(("texts", n) for n in range(-(-index.text_count // TEXTS_PER_PART))),
        ]

    def write(self, what: str, number: int) -> bool:
        """Write a part, unless it is there. Return whether it was written."""
        path = part_path(self._job.folder, what, number)
        locks = self._job.folder / "jobs"
        locks.mkdir(parents=True, exist_ok=True)
        with locked(locks / f"{path.stem}.lock"):  # Another study may be at the same part.
            return (self._write_images if what == "images" else self._write_texts)(path, number)

    def _write_images(self, path: Path, number: int) -> bool:
        listed = list(self._index.images(number * IMAGES_PER_PART, (number + 1) * IMAGES_PER_PART))
        if _is_written(path, made_from := _digest([listed, self._index.signature])):
            return False
        with table_writer(path, "store", _IMAGES, made_from=made_from) as writer:
            for batch in self._image_batches(listed):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, _IMAGES))
        return True

    def _image_batches(self, listed: list[tuple[str, str]]) -> Iterator[list[dict[str, Any]]]:
        batch: list[dict[str, Any]] = []
        size, video = 0, self._job.source.kind == "clips"
        for name, aliases in listed:
            batch.append(inspect(name, self._images(), video) | {"aliases": aliases})
            if (size := size + batch[-1]["size"]) > _BYTES_PER_BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _write_texts(self, path: Path, number: int) -> bool:
        listed = self._index.texts(number * TEXTS_PER_PART, (number + 1) * TEXTS_PER_PART)
        if _is_written(path, made_from := _digest(listed)):
            return False
        job, texts = self._job, listed["text"]
        encoded = job.tokenizer.encode(texts, job.max_tokens)
        classes = np.full_like(encoded.word_ids, -1)
        if self._tagger:
            classes = token_classes(texts, encoded.offsets, self._tagger())
        matrices: dict[str, np.ndarray] = {
            "images": np.array([listed["image0"], listed["image1"]], np.int32).T,
            "token_ids": encoded.token_ids,
            "word_ids": encoded.word_ids,
            "classes": classes,
        }
        digest = hashlib.sha256(made_from.encode())
        for matrix in matrices.values():
            digest.update(matrix.tobytes())
        batch = pa.record_batch(
            {
                name: pa.array(listed[name], pa.string())
                for name in ("id", "text", "consensus", "group")
            }
            | {name: pa.array(listed[name], pa.int8()) for name in ("split", "label")}
            | {"answers": pa.array(map(json.loads, listed["answers"]), pa.list_(pa.string()))}
            | {name: matrix_column(matrix) for name, matrix in matrices.items()}
        )
        facts = {"made_from": made_from, "digest": digest.hexdigest()}
        with table_writer(path, "store", batch.schema, **facts) as writer:
            writer.write_batch(batch)
        return True
