"""A user's own data, in any of the formats."""

import functools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from maskmill.data.readers.archives import Archive, is_archive, outer_file, read_first
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.functions import read_with
from maskmill.data.readers.rows import Table, as_text, as_texts
from maskmill.data.readers.tabular import Wanted
from maskmill.data.sources.base import Example, Kind, ReadImage, Reading, Source, example_of
from maskmill.errors import InputError, suggest

# What each source needs of a table, besides image and text.
NEEDS = {
    "captions": (),
    "questions": ("answer",),
    "statements": ("label",),
    "statement_pairs": ("image2", "label"),
}
_SPLITS = {
    "train": "train training restval",
    "dev": "dev val valid validation development",
    "test": "test testing test1",
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words.split()}


def roles_of(name: str) -> tuple[str, ...]:
    return ("image", "text", *NEEDS[name], "split", "id", "group")


def open_own(reading: Reading, wanted: Wanted) -> Table:
    if reading.reader:
        return read_with(reading.reader, reading.paths["table"], wanted)
    return open_table(reading.paths["table"], reading.format, wanted)


def table_of(name: str, reading: Reading) -> Table:
    required, path = ("image", "text", *NEEDS[name]), reading.paths["table"]
    wanted = Wanted(roles_of(name), required, reading.columns, reading.encoding)
    table = open_own(reading, wanted)
    if lacking := [role for role in required if role not in table.roles]:
        raise InputError(
            f"{path}: the {table.format} format has no {lacking[0]}, which the source {name} "
            "needs. Change the source, or use a table with such a column."
        )
    return table


def image_folder(reading: Reading) -> Path:
    """Where the study says, or else where the table is."""
    table = outer_file(reading.paths["table"])
    return reading.paths.get("images") or (table if is_archive(table) else table.parent)


def _images(name: str, reading: Reading) -> ReadImage:
    if own_images := table_of(name, reading).own_images:
        return own_images
    archive = Archive(image_folder(reading))

    def read(key: str) -> bytes:
        try:
            return read_first(key, archive)
        except FileNotFoundError as error:
            why = " (a list of URLs must go through img2dataset first)" * ("://" in key)
            raise FileNotFoundError(f"{error}{why}") from None

    return read


def _namer(table: Table, reading: Reading) -> Callable[[str], str]:
    """Gives one name to the several spellings that a table may have for one image."""
    if table.own_images:
        return str
    if reading.text_only:
        return lambda given: given.replace("\\", "/").removeprefix("./")
    archive = Archive(image_folder(reading))
    here = f"{archive.path.absolute()}{os.sep}"
    return functools.lru_cache(1024)(lambda g: archive.find(g.removeprefix(here)) or g)


def _split(value: object, place: str) -> str:
    word = as_text(value, "split", place)
    if word.lower() not in _SPLIT_OF:
        raise InputError(f"{place}: the split is {word!r}. {suggest(word, _SPLITS)}")
    return _SPLIT_OF[word.lower()]


def examples_in(table: Table, name: str, reading: Reading) -> Iterator[Example]:
    named, count = _namer(table, reading), 0
    roles = ("image", "image2") if "image2" in NEEDS[name] else ("image",)
    answered: dict[str, bool] = {}
    for place, row in table.rows:
        given = [as_text(row.get(role), role, place) for role in roles]
        texts = as_texts(row.get("text"), "text", place)
        # A note under a table fills one cell, and has no split.
        whole = all(given) and any(texts) and "problem" not in row
        split = _split(row["split"], place) if "split" in table.roles and whole else ""
        if not whole and "problem" not in row:
            split = _SPLIT_OF.get(as_text(row.get("split"), "split", place).lower(), "")
            row["problem"] = "empty texts" if all(given) else "rows that name no image"
        if "problem" in row:
            if split not in ("", "train"):
                raise InputError(
                    f"{place}: this row of the {split} split lacks its image or its text. Scores "
                    "on part of a split would not be comparable, so mend the row or remove it."
                )
            for _ in texts:
                reading.reject(row["problem"], place)
            continue
        pictures = tuple(map(named, given))
        unread = {"answer", "label"}.difference(NEEDS[name])
        row = {role: value for role, value in row.items() if role not in unread}
        for text in texts:
            own_id = as_text(row.get("id"), "id", place) or str(count)
            group = as_text(row.get("group"), "group", place) or text * ("label" in row)
            example = example_of(
                place, row, split, id=own_id, text=text, pictures=pictures, group=group
            )
            count += 1
            if name != "questions" or _answer_is_fine(example, answered):
                yield example
            else:
                reading.reject("questions without an answer", place)


def _answer_is_fine(example: Example, answered: dict[str, bool]) -> bool:
    """A held-out split with no answers at all is for a test server. It gets predictions only."""
    if example.split in ("", "train"):
        return bool(example.answers)
    if answered.setdefault(example.split, bool(example.answers)) != bool(example.answers):
        raise InputError(
            f"{example.place}: only some questions of the {example.split} split have an answer. "
            "Give one to all of them, or to none."
        )
    return True


def _read(name: str, reading: Reading) -> Iterator[Example]:
    return examples_in(table_of(name, reading), name, reading)


def _source(name: str, kind: Kind, pictures: int = 1) -> Source:
    read, images = partial(_read, name), partial(_images, name)
    return Source(kind, read, images, tuple(_SPLITS), pictures=pictures, own=True)


CAPTIONS = _source("captions", "captions")
QUESTIONS = _source("questions", "questions")
STATEMENTS = _source("statements", "statements")
STATEMENT_PAIRS = _source("statement_pairs", "statements", pictures=2)
