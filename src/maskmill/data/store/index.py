"""The index: one pass over a source's text, written to an SQLite file.

The index numbers the texts and their images, so that each part of a store can be prepared alone. It
holds on disk what would otherwise fill memory. A "place" says where a record is in the source, for
messages.
"""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskmill.core import limits
from maskmill.core.errors import InputError, collected_warnings, suggest
from maskmill.core.files import atomic
from maskmill.data.sources.base import Example, Reading, Source

UNSPLIT = -1  # the split number of a text whose data names no splits
TEXT_COLUMNS = ("id", "split", "text", "image0", "image1", "answers", "consensus", "label", "group")
_SCHEMA = f"""
pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -200000;
create table images (number integer primary key, name unique, aliases, place);
create table texts (row integer primary key, {", ".join(f'"{name}"' for name in TEXT_COLUMNS)});
create table seen (image, digest, primary key (image, digest)) without rowid;
create table places (row integer primary key, place);
create table rejected (reason, place);
create table warnings (message);
create table origin (signature);
"""
_COCO_NAME = re.compile(r"COCO_[a-z]+\d{4}_0*(\d+)")


def _connect(path: Path, options: str) -> sqlite3.Connection:
    # Callers turn off SQLite's locking in `options`, since shared file systems often lack it.
    # A lock file guards the writer instead.
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)


class _IndexWriter:
    def __init__(self, database: sqlite3.Connection, source: Source) -> None:
        self._execute = database.execute
        self._source = source
        self._image_count = 0
        self._text_count = 0
        self._last_image = ("", -1)  # its name and number: consecutive texts often share an image

    def reject(self, reason: str, place: str) -> None:
        self._execute("insert into rejected values (?, ?)", (reason, place))

    def _image_number(self, name: str, aliases: Iterable[str], place: str) -> int:
        """Return the number of the image `name`, and add the image to the index if it is new."""
        if name != self._last_image[0] or not self._image_count:
            row = self._execute("select number from images where name = ?", (name,)).fetchone()
            if row:
                number = row[0]
            else:
                number = self._image_count
                ids = {*aliases, *(f"coco:{coco_id}" for coco_id in _COCO_NAME.findall(name))}
                values = (number, name, " ".join(sorted(ids)), place)
                self._execute("insert into images values (?, ?, ?, ?)", values)
                self._image_count += 1
            self._last_image = (name, number)
        return self._last_image[1]

    def _is_repeat(self, image: int, text: str) -> bool:
        """Record that `image` has this caption, and return whether it already had."""
        digest = hashlib.blake2b(text.encode(), digest_size=12).digest()
        inserted = self._execute("insert or ignore into seen values (?, ?)", (image, digest))
        return not inserted.rowcount

    def add(self, example: Example) -> None:
        """Add an example to the index.

        A faulty training example is left out and listed as rejected. An evaluation example is never
        left out: it is kept, or it raises an InputError.
        """
        source = self._source
        text = example.text.strip()
        place = example.place or example.id
        is_unsplit = source.own and not example.split
        if example.split not in source.splits and not is_unsplit:
            hint = suggest(example.split, source.splits)
            raise InputError(f"{place}: the split is {example.split!r}. {hint}")
        held_out = example.split in source.held_out_splits
        if len(text) > limits.TEXT_CHARACTERS:
            problem = f"over the limit of {limits.TEXT_CHARACTERS:,} characters"
            if held_out:
                raise InputError(f"{place}: this text is {problem}. Shorten it.")
            return self.reject(f"texts {problem}", place)
        if not text and not held_out:
            return self.reject("empty texts", place)
        split = source.splits.index(example.split) if example.split else UNSPLIT
        first, *others = example.pictures
        images = [self._image_number(first, example.aliases, place)]
        if others:
            images += [self._image_number(name, (), place) for name in others]
        else:
            images.append(images[0])  # A single image fills both image columns.
        # Repeated training captions of an image are dropped, as in ViLT. A user's own repeats are
        # kept: they may be meant as weights.
        drop_repeats = source.kind == "captions" and not (held_out or source.own)
        if drop_repeats and self._is_repeat(images[0], text):
            return self.reject("repeated captions of an image", place)
        answers = json.dumps(example.answers) if example.answers else "[]"
        targets = (answers, example.consensus, example.label, example.group)
        values = (self._text_count, example.id, split, text, *images, *targets)
        self._execute("insert into texts values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        self._execute("insert into places values (?, ?)", (self._text_count, place))
        self._text_count += 1


def write_index(path: Path, source: Source, reading: Reading, signature: str = "") -> None:
    """Read every example of `source`, and write the index to `path`.

    `signature` describes the files that were read, so that an outdated index can be recognised.
    """
    with atomic(path) as partial, closing(_connect(partial, "nolock=1")) as database:
        try:
            database.executescript(_SCHEMA)
            writer = _IndexWriter(database, source)
            with collected_warnings() as warnings:
                for example in source.read(replace(reading, reject=writer.reject)):
                    writer.add(example)
            database.executemany("insert into warnings values (?)", zip(warnings))
            database.execute("insert into origin values (?)", (signature,))
            database.commit()
        except sqlite3.OperationalError as error:
            raise InputError(f"{path}: cannot be written ({error}). Free some space.") from None


class Index:
    """Read-only access to a file that `write_index` wrote."""

    def __init__(self, path: Path) -> None:
        self._database = _connect(path, "immutable=1")
        self.signature: str = self._scalar("select signature from origin")
        self.image_count: int = self._scalar("select coalesce(max(number), -1) + 1 from images")
        self.text_count: int = self._scalar("select coalesce(max(row), -1) + 1 from texts")

    def _scalar(self, query: str, *values: int) -> Any:
        return self._database.execute(query, values).fetchone()[0]

    def images(self, start: int, stop: int) -> Iterator[tuple[str, str]]:
        """Yield the (name, aliases) of the images numbered from `start` to `stop` - 1."""
        query = "select name, aliases from images where number >= ? and number < ? order by number"
        return self._database.execute(query, (start, stop))

    def place_of(self, image: int) -> str:
        """Return the place where the source first names this image."""
        return self._scalar("select place from images where number = ?", image)

    def place_of_text(self, row: int) -> str:
        """Return the place where the source has this text."""
        return self._scalar("select place from places where row = ?", row)

    def warnings(self) -> list[str]:
        """Return the warnings that were given while the source was read."""
        return [message for (message,) in self._database.execute("select message from warnings")]

    def texts(self, start: int, stop: int) -> dict[str, tuple[Any, ...]]:
        """Return the texts of rows `start` to `stop` - 1, as a tuple for each of TEXT_COLUMNS."""
        query = "select * from texts where row >= ? and row < ? order by row"
        _, *columns = zip(*self._database.execute(query, (start, stop)), strict=True)
        return dict(zip(TEXT_COLUMNS, columns, strict=True))

    def rejected(self) -> Iterator[tuple[str, str]]:
        """Yield the (reason, place) of each record that was left out of the index."""
        return self._database.execute("select reason, place from rejected")
