"""One pass over a source's text, into an SQLite file. It numbers the texts and their images, so
that each part can be prepared alone, and it holds on disk what would otherwise fill memory."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskmill import limits
from maskmill.data.sources.base import Example, Reading, Source
from maskmill.errors import InputError, collected_warnings, suggest
from maskmill.files import atomic

UNSPLIT = -1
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
    # Without SQLite's locks, which shared file systems often lack. Our own lock guards the writer.
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)


class _Writer:
    def __init__(self, database: sqlite3.Connection, source: Source) -> None:
        self._run, self._source = database.execute, source
        self._images = self._texts = 0
        self._recent = ("", -1)

    def reject(self, reason: str, place: str) -> None:
        self._run("insert into rejected values (?, ?)", (reason, place))

    def _number(self, name: str, aliases: Iterable[str], place: str) -> int:
        if name != self._recent[0] or not self._images:
            found = self._run("select number from images where name = ?", (name,)).fetchone()
            if not found:
                ids = {*aliases, *(f"coco:{number}" for number in _COCO_NAME.findall(name))}
                values = (self._images, name, " ".join(sorted(ids)), place)
                self._run("insert into images values (?, ?, ?, ?)", values)
                found, self._images = (self._images,), self._images + 1
            self._recent = (name, found[0])
        return self._recent[1]

    def _repeats(self, image: int, text: str) -> bool:
        digest = hashlib.blake2b(text.encode(), digest_size=12).digest()
        return not self._run("insert or ignore into seen values (?, ?)", (image, digest)).rowcount

    def add(self, example: Example) -> None:
        """Leave out a faulty training example, and list it. Evaluation data must be whole."""
        source, text, place = self._source, example.text.strip(), example.place or example.id
        if example.split not in source.splits and not (source.own and not example.split):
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
        first, *more = example.pictures
        images = [self._number(first, example.aliases, place)]
        images += [self._number(name, (), place) for name in more] or images
        # As in ViLT. A user's repeats are left alone: they may be meant as weights.
        unique = source.kind == "captions" and not (held_out or source.own)
        if unique and self._repeats(images[0], text):
            return self.reject("repeated captions of an image", place)
        answers = json.dumps(example.answers) if example.answers else "[]"
        judged = (answers, example.consensus, example.label, example.group)
        values = (self._texts, example.id, split, text, *images, *judged)
        self._run("insert into texts values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
        self._run("insert into places values (?, ?)", (self._texts, place))
        self._texts += 1


def write_index(path: Path, source: Source, reading: Reading, signature: str = "") -> None:
    """`signature` describes the files that were read, so that an outdated index can be told."""
    with atomic(path) as partial, closing(_connect(partial, "nolock=1")) as database:
        try:
            database.executescript(_SCHEMA)
            writer = _Writer(database, source)
            with collected_warnings() as warnings:
                for example in source.read(replace(reading, reject=writer.reject)):
                    writer.add(example)
            database.executemany("insert into warnings values (?)", zip(warnings))
            database.execute("insert into origin values (?)", (signature,))
            database.commit()
        except sqlite3.OperationalError as error:
            raise InputError(f"{path}: cannot be written ({error}). Free some space.") from None


class Index:
    def __init__(self, path: Path) -> None:
        self._database = _connect(path, "immutable=1")
        self.signature: str = self._one("select signature from origin")
        self.image_count: int = self._one("select coalesce(max(number), -1) + 1 from images")
        self.text_count: int = self._one("select coalesce(max(row), -1) + 1 from texts")

    def _one(self, query: str, *values: int) -> Any:
        return self._database.execute(query, values).fetchone()[0]

    def images(self, start: int, stop: int) -> Iterator[tuple[str, str]]:
        """(name, aliases)"""
        query = "select name, aliases from images where number >= ? and number < ? order by number"
        return self._database.execute(query, (start, stop))

    def place_of(self, image: int) -> str:
        """Where the source first names this image."""
        return self._one("select place from images where number = ?", image)

    def place_of_text(self, row: int) -> str:
        return self._one("select place from places where row = ?", row)

    def warnings(self) -> list[str]:
        return [message for (message,) in self._database.execute("select message from warnings")]

    def texts(self, start: int, stop: int) -> dict[str, tuple[Any, ...]]:
        """By column."""
        query = "select * from texts where row >= ? and row < ? order by row"
        _, *columns = zip(*self._database.execute(query, (start, stop)), strict=True)
        return dict(zip(TEXT_COLUMNS, columns, strict=True))

    def rejected(self) -> Iterator[tuple[str, str]]:
        """(reason, place)"""
        return self._database.execute("select reason, place from rejected")
