"""Turning a source's examples into a store, in a stream."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from maskmill.data.arrow import matrix_column, table_writer
from maskmill.data.images import UNREADABLE, decode
from maskmill.data.sources.base import Example, Picture, Reading, Source
from maskmill.data.store import STORE_FILE
from maskmill.data.tags import Tagger, token_classes
from maskmill.data.text import WordPieces
from maskmill.errors import InputError
from maskmill.files import write_json, write_text

_TEXTS_PER_CHUNK = 50_000
_IMAGE_BYTES_PER_CHUNK = 64 << 20
_IMAGES = pa.schema({"key": pa.string(), "content": pa.large_binary()})


def _text_schema(max_tokens: int, pictures: int) -> pa.Schema:
    return pa.schema(
        {
            "id": pa.string(),
            "split": pa.int8(),
            "text": pa.string(),
            "images": pa.list_(pa.int32(), pictures),
            "token_ids": pa.list_(pa.int32(), max_tokens),
            "word_ids": pa.list_(pa.int8(), max_tokens),
            "classes": pa.list_(pa.int8(), max_tokens),
            "answers": pa.list_(pa.string()),
            "consensus": pa.string(),
            "label": pa.int8(),
            "group": pa.string(),
        }
    )


class _ImageSink:
    """Stores each image once, after checking that it decodes."""

    def __init__(self, writer: Any) -> None:
        self.digest = hashlib.sha256()
        self.rows: dict[str, int] = {}
        self.broken: dict[str, str] = {}
        self._writer = writer
        self._waiting: list[dict[str, Any]] = []
        self._waiting_bytes = 0

    def add(self, picture: Picture) -> bool:
        if picture.key not in self.rows and picture.key not in self.broken:
            try:
                content = picture.read()
                decode(content)
            except InputError:
                raise
            except UNREADABLE as error:
                missing = isinstance(error, FileNotFoundError)
                self.broken[picture.key] = str(error) if missing else "it does not decode"
                return False
            self.rows[picture.key] = len(self.rows)
            self.digest.update(hashlib.sha256(content).digest())
            self._waiting.append({"key": picture.key, "content": content})
            self._waiting_bytes += len(content)
            if self._waiting_bytes > _IMAGE_BYTES_PER_CHUNK:
                self.flush()
        return picture.key in self.rows

    def flush(self) -> None:
        if self._waiting:
            self._writer.write_batch(pa.RecordBatch.from_pylist(self._waiting, _IMAGES))
        self._waiting, self._waiting_bytes = [], 0


def _usable(
    examples: Iterable[Example], source: Source, reading: Reading, images: _ImageSink
) -> Iterator[Example]:
    """Leave out faulty training examples, and count them. Evaluation data must be whole."""
    recent_key, recent_texts = "", set[str]()
    for example in examples:
        training = example.split in source.train_splits
        if training and not example.text.strip():
            reading.skipped["empty texts"] += 1
            continue
        if training and source.kind == "captions":
            # Every source lists an image's captions together.
            if example.pictures[0].key != recent_key:
                recent_key, recent_texts = example.pictures[0].key, set()
            if example.text.strip() in recent_texts:
                reading.skipped["repeated captions of an image"] += 1
                continue
            recent_texts.add(example.text.strip())
        broken = [picture.key for picture in example.pictures if not images.add(picture)]
        if broken and not training:
            raise InputError(
                f"{broken[0]}, an image of the {example.split} split: {images.broken[broken[0]]}. "
                "Scores on part of a split would not be comparable, so restore the image."
            )
        if broken:
            reading.skipped["texts of missing or broken images"] += 1
        else:
            yield example


def write_store(
    folder: Path,
    source: Source,
    reading: Reading,
    tokenizer: WordPieces,
    tagger: Tagger | None,
    max_tokens: int,
    facts: dict[str, Any],
) -> dict[str, Any]:
    """Write the store, with `store.json` last, and return what that file holds."""
    schema = _text_schema(max_tokens, source.pictures)
    counts = dict.fromkeys(source.splits, 0)
    digest = hashlib.sha256()
    with (
        table_writer(folder / "images.arrow", "store", _IMAGES) as image_writer,
        table_writer(folder / "texts.arrow", "store", schema) as text_writer,
    ):
        images = _ImageSink(image_writer)
        examples = _usable(source.read(reading), source, reading, images)
        while chunk := list(itertools.islice(examples, _TEXTS_PER_CHUNK)):
            texts = [example.text.strip() for example in chunk]
            encoded = tokenizer.encode(texts, max_tokens)
            untagged = np.full_like(encoded.word_ids, -1)
            classes = token_classes(texts, encoded.offsets, tagger) if tagger else untagged
            columns = {
                name: [getattr(example, name) for example in chunk]
                for name in ("id", "answers", "consensus", "label", "group")
            } | {"text": texts, "split": [source.splits.index(e.split) for e in chunk]}
            matrices: dict[str, np.ndarray] = {
                "images": np.array(
                    [[images.rows[p.key] for p in example.pictures] for example in chunk], np.int32
                ),
                "token_ids": encoded.token_ids,
                "word_ids": encoded.word_ids,
                "classes": classes,
            }
            digest.update(json.dumps(columns).encode())
            for matrix in matrices.values():
                digest.update(matrix.tobytes())
            for example in chunk:
                counts[example.split] += 1
            arrays = columns | {name: matrix_column(m) for name, m in matrices.items()}
            text_writer.write_batch(pa.RecordBatch.from_pydict(arrays, schema))
        if not any(counts.values()):
            files = ", ".join(map(str, reading.paths.values()))
            raise InputError(f"{files}: no usable example. Check that these are the right files.")
        images.flush()
    write_text(folder / "tokenizer.json", tokenizer.definition)
    facts = facts | {
        "fingerprint": hashlib.sha256(digest.digest() + images.digest.digest()).hexdigest(),
        "texts": counts,
        "images": len(images.rows),
        "skipped": dict(reading.skipped),
        "broken_images": images.broken,
    }
    write_json(folder / STORE_FILE, "store", facts)
    return facts
