"""The sources that read a user's own data, in any format that `readers` can open.

In this module `name` is the name of one of those sources, which are the keys of NEEDS.
"""

import functools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from maskmill.data.readers.archives import Archive, is_archive, outer_file, read_first
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.functions import open_with_reader
from maskmill.data.readers.rows import Table, as_text, as_texts
from maskmill.data.readers.tabular import Wanted
from maskmill.data.sources.base import Example, Kind, ReadImage, Reading, Source, example_of
from maskmill.errors import InputError, suggest

# The roles that each source needs in a table, besides image and text.
NEEDS = {
    "captions": (),
    "questions": ("answer",),
    "statements": ("label",),
    "statement_pairs": ("image2", "label"),
}
_SPLIT_SPELLINGS = {
    "train": "train training restval",
    "dev": "dev val valid validation development",
    "test": "test testing test1",
}
_SPLIT_OF = {word: split for split, words in _SPLIT_SPELLINGS.items() for word in words.split()}


def roles_of(name: str) -> tuple[str, ...]:
    """Return every role that the source reads from a table, whether required or optional."""
    return ("image", "text", *NEEDS[name], "split", "id", "group")


def open_own(reading: Reading, wanted: Wanted) -> Table:
    """Open the user's table, with the user's reader function if there is one."""
    if reading.reader:
        return open_with_reader(reading.reader, reading.paths["table"], wanted)
    return open_table(reading.paths["table"], reading.format, wanted)


def table_of(name: str, reading: Reading) -> Table:
    """Open the user's table, and check that it has every role that the source needs."""
    required = ("image", "text", *NEEDS[name])
    path = reading.paths["table"]
    wanted = Wanted(roles_of(name), required, reading.columns, reading.encoding)
    table = open_own(reading, wanted)
    missing = [role for role in required if role not in table.roles]
    if missing:
        raise InputError(
            f"{path}: the {table.format} format has no {missing[0]}, which the source {name} "
            "needs. Change the source, or use a table with such a column."
        )
    return table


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


def _image_name_resolver(table: Table, reading: Reading) -> Callable[[str], str]:
    """Return a function that maps all of a table's spellings of one image to the same name."""
    if table.own_images:
        return str
    if reading.text_only:
        return lambda given: given.replace("\\", "/").removeprefix("./")
    archive = Archive(image_folder(reading))
    absolute_prefix = f"{archive.path.absolute()}{os.sep}"

    @functools.lru_cache(1024)
    def resolve(given: str) -> str:
        return archive.find(given.removeprefix(absolute_prefix)) or given

    return resolve


def _parse_split(value: object, place: str) -> str:
    """Return "train", "dev" or "test" for any known spelling of a split."""
    word = as_text(value, "split", place)
    if word.lower() not in _SPLIT_OF:
        raise InputError(f"{place}: the split is {word!r}. {suggest(word, _SPLIT_SPELLINGS)}")
    return _SPLIT_OF[word.lower()]


def examples_in(table: Table, name: str, reading: Reading) -> Iterator[Example]:
    """Yield an example for each text in the table.

    An unusable row goes to `reading.reject`. A row of the dev or test split that lacks its image
    or its text raises InputError instead.
    """
    resolve_image = _image_name_resolver(table, reading)
    image_roles = ("image", "image2") if "image2" in NEEDS[name] else ("image",)
    unused_roles = {"answer", "label"}.difference(NEEDS[name])
    split_has_answers: dict[str, bool] = {}
    count = 0
    for place, row in table.rows:
        image_names = [as_text(row.get(role), role, place) for role in image_roles]
        texts = as_texts(row.get("text"), "text", place)
        split = ""
        if "problem" not in row:
            if not (all(image_names) and any(texts)):
                # An unknown split is no error here: a note under a table fills only one cell.
                split = _SPLIT_OF.get(as_text(row.get("split"), "split", place).lower(), "")
                row["problem"] = "empty texts" if all(image_names) else "rows that name no image"
            elif "split" in table.roles:
                split = _parse_split(row["split"], place)
        if "problem" in row:
            if split not in ("", "train"):
                raise InputError(
                    f"{place}: this row of the {split} split lacks its image or its text. Scores "
                    "on part of a split would not be comparable, so fix the row or remove it."
                )
            for _ in texts:
                reading.reject(row["problem"], place)
            continue

        pictures = tuple(map(resolve_image, image_names))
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
    if example.split in ("", "train"):
        return has_answer
    if split_has_answers.setdefault(example.split, has_answer) != has_answer:
        raise InputError(
            f"{example.place}: only some questions of the {example.split} split have an answer. "
            "Give one to all of them, or to none."
        )
    return True


def _read(name: str, reading: Reading) -> Iterator[Example]:
    return examples_in(table_of(name, reading), name, reading)


def _source(name: str, kind: Kind, pictures: int = 1) -> Source:
    read = partial(_read, name)
    images = partial(_open_images, name)
    return Source(kind, read, images, tuple(_SPLIT_SPELLINGS), pictures=pictures, own=True)


CAPTIONS = _source("captions", "captions")
QUESTIONS = _source("questions", "questions")
STATEMENTS = _source("statements", "statements")
STATEMENT_PAIRS = _source("statement_pairs", "statements", pictures=2)
