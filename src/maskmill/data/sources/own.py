"""The sources that read a user's own data, in any format that `readers` can open.

In this module `name` is the name of one of those sources, which are the keys of NEEDS.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from maskmill.core.errors import InputError, warn
from maskmill.data.readers.archives import Archive, is_archive, outer_file, read_first
from maskmill.data.readers.columns import Wanted
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.functions import open_with_reader
from maskmill.data.readers.rows import PlacedRow, Table, as_image, as_text, as_texts
from maskmill.data.readers.splits import SPLITS, SplitsInNames, parse_split, split_called, splits_of
from maskmill.data.sources.base import Example, Kind, ReadImage, Reading, Source, example_of

# The roles that each source needs in a table, besides image and text.
NEEDS = {
    "captions": (),
    "questions": ("answer",),
    "statements": ("label",),
    "statement_pairs": ("image2", "label"),
}


def roles_of(name: str) -> tuple[str, ...]:
    """Return every role that the source reads from a table, whether required or optional."""
    return ("image", "text", *NEEDS[name], "split", "id", "group")


def open_own(reading: Reading, wanted: Wanted) -> Table:
    """Open the user's table, with the user's reader function if there is one.

    `wanted` has the roles to look for. What the user has said is taken from `reading`.
    """
    wanted = replace(
        wanted,
        named=reading.columns,
        encoding=reading.encoding,
        accept=reading.accept,
        has_images="images" in reading.paths,
    )
    if reading.reader:
        return open_with_reader(reading.reader, reading.paths["table"], wanted)
    return open_table(reading.paths["table"], reading.format, wanted)


def table_of(name: str, reading: Reading) -> Table:
    """Open the user's table, and check that it has every role that the source needs."""
    required = ("image", "text", *NEEDS[name])
    path = reading.paths["table"]
    table = open_own(reading, Wanted(roles_of(name), required))
    missing = [role for role in required if role not in table.roles]
    if missing:
        raise InputError(
            f"{path}: the {table.format} format has no {missing[0]}, which the source {name} "
            "needs. Change the source, or use a table with such a column."
        )
    return table


def first_texts(name: str, reading: Reading, count: int = 5000) -> list[str]:
    """Return the texts of the table's first rows, without looking for any image."""
    rows = itertools.islice(table_of(name, reading).rows, count)
    return [
        text for place, row in rows for text in as_texts(row.get("text"), "text", place) if text
    ]


def image_folder(reading: Reading) -> Path:
    """Return the folder or archive of images that the study names, or else that of the table."""
    table = outer_file(reading.paths["table"])
    return reading.paths.get("images") or (table if is_archive(table) else table.parent)


def _open_images(name: str, reading: Reading) -> ReadImage:
    own_images = table_of(name, reading).own_images
    if own_images:
        return own_images
    archive = Archive(image_folder(reading))

    def read(image: str) -> bytes:
        try:
            return read_first(image, archive)
        except FileNotFoundError as error:
            hint = " (a list of URLs must go through img2dataset first)" if "://" in image else ""
            raise FileNotFoundError(f"{error}{hint}") from None

    return read


def _image_finder(table: Table, reading: Reading) -> Callable[[str], str | None]:
    """Return a function from any spelling of an image to its one name, or to None if absent."""
    if table.own_images:
        return str
    if reading.text_only:
        return lambda given: given.replace("\\", "/").removeprefix("./")
    archive = Archive(image_folder(reading))
    absolute_prefix = f"{archive.path.absolute()}{os.sep}"
    return functools.lru_cache(1024)(
        lambda given: archive.find(given.removeprefix(absolute_prefix))
    )


def _with_folder_splits(
    table: Table, name: str, reading: Reading, find: Callable[[str], str | None]
) -> Table:
    """Give a table that has no splits those which its images' folders name, if they name any."""
    if "split" in table.roles or table.numbers_images:
        return table

    def folder_of(place: str, row: dict[str, object]) -> str | None:
        given = as_image(row.get("image"), "image", place)
        found = find(given) if given and row.get("text") and "://" not in given else None
        return found.rpartition("/")[0] if found else None

    folders = set()
    names = SplitsInNames()
    for place, row in table_of(name, reading).rows:
        folders.add(folder_of(place, row))
        names.add(as_image(row.get("image"), "image", place))
    present = [folder for folder in folders if folder is not None]
    split_of = splits_of(present, reading.paths["table"], reading.accept)
    if not split_of:
        names.require_none(reading.paths["table"], reading.accept)
        return table

    def rows() -> Iterator[PlacedRow]:
        for place, row in table.rows:
            # A row whose image is not found has only the folder that the table gives it.
            given_folder = as_image(row.get("image"), "image", place).rpartition("/")[0]
            split = split_of.get(folder_of(place, row) or given_folder, "train")
            yield place, row | {"split": split}

    return replace(table, rows=rows(), roles=table.roles | {"split"})


def _read(name: str, reading: Reading) -> Iterator[Example]:
    """Yield an example for each text in the table.

    An unusable row goes to `reading.reject`. A row of the dev or test split that lacks its image
    or its text raises InputError instead.
    """
    table = table_of(name, reading)
    find = _image_finder(table, reading)
    table = _with_folder_splits(table, name, reading, find)
    image_roles = ("image", "image2") if "image2" in NEEDS[name] else ("image",)
    unused_roles = {"image", "image2"} | {"answer", "label"}.difference(NEEDS[name])
    split_has_answers: dict[str, bool] = {}
    count = 0
    for place, row in table.rows:
        image_names = [as_image(row.get(role), role, place) for role in image_roles]
        texts = as_texts(row.get("text"), "text", place)
        split = ""
        if "problem" not in row:
            if not (all(image_names) and any(texts)):
                # An unknown split is no error here: a note under a table fills only one cell.
                split = split_called(row.get("split"))
                row["problem"] = "empty texts" if all(image_names) else "rows that name no image"
            elif "split" in table.roles:
                split = parse_split(as_text(row["split"], "split", place), place)
        if "problem" in row:
            if split not in ("", "train"):
                raise InputError(
                    f"{place}: this row of the {split} split lacks its image or its text. Scores "
                    "on part of a split would not be comparable, so fix the row or remove it."
                )
            for _ in texts:
                reading.reject(row["problem"], place)
            continue

        pictures = tuple(find(given) or given for given in image_names)
        row = {role: value for role, value in row.items() if role not in unused_roles}
        for text in texts:
            example_id = as_text(row.get("id"), "id", place) or str(count)
            group = as_text(row.get("group"), "group", place)
            if not group and "label" in row:
                group = text  # Statements with the same sentence make one group.
            example = example_of(
                place, row, split, id=example_id, text=text, pictures=pictures, group=group
            )
            count += 1
            if name != "questions" or _is_usable_question(example, split_has_answers):
                yield example
            else:
                reading.reject("questions without an answer", place)


def _is_usable_question(example: Example, split_has_answers: dict[str, bool]) -> bool:
    """Return whether to keep a question. One for training needs an answer.

    In a held-out split either every question has an answer or none has. A split with none is meant
    for a test server, and gets only predictions. `split_has_answers` is updated to remember
    which of the two each split's first question showed.
    """
    has_answer = bool(example.answers)
    if len(example.answers) in (2, 3):
        warn(
            "some questions have two or three answers. VQA's accuracy gives full credit only if "
            "four people agree, so these can score at most 33% or 67%. For an exact match, give "
            "a question one answer."
        )
    if example.split in ("", "train"):
        return has_answer
    if split_has_answers.setdefault(example.split, has_answer) != has_answer:
        raise InputError(
            f"{example.place}: only some questions of the {example.split} split have an answer. "
            "Give one to all of them, or to none."
        )
    return True


def _source(name: str, kind: Kind, pictures: int = 1) -> Source:
    read = partial(_read, name)
    images = partial(_open_images, name)
    return Source(kind, read, images, SPLITS, pictures=pictures, own=True)


CAPTIONS = _source("captions", "captions")
QUESTIONS = _source("questions", "questions")
STATEMENTS = _source("statements", "statements")
STATEMENT_PAIRS = _source("statement_pairs", "statements", pictures=2)
