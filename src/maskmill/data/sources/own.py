"""The sources that read a user's own data, in any format that `readers` can open.

In this module `name` is the name of one of those sources, which are the keys of NEEDS.
"""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from maskmill.core.errors import InputError, warn
from maskmill.data.readers.archives import Archive, is_archive, is_image, outer_file, read_first
from maskmill.data.readers.columns import NO_WORDS, Wanted, how_to_name
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.functions import open_with_reader
from maskmill.data.readers.rows import PlacedRow, Table, as_image, as_text, as_texts
from maskmill.data.readers.splits import SPLITS, SplitsInNames, parse_split, split_called, splits_of
from maskmill.data.sources.base import (
    CHOOSING,
    Example,
    Kind,
    ReadImage,
    Reading,
    Source,
    example_of,
)

# The roles that each source needs in a table.
NEEDS = {
    "captions": ("image", "text"),
    "questions": ("image", "text", "answer"),
    "statements": ("image", "text", "label"),
    "statement_pairs": ("image", "text", "image2", "label"),
    "choices": ("image", "text", "wrong"),
    "classes": ("image", "label"),
}
NUMERIC_LABELS = "numeric_labels"  # the word in `accept` for classes whose names are numbers
_NO_NAME = rf"{NO_WORDS}|n\d{{8}}|(class|label) ?\d+"


def roles_of(name: str) -> tuple[str, ...]:
    """Return every role that the source reads from a table, whether required or optional."""
    return (*NEEDS[name], "split", "id", "group")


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
    required = NEEDS[name]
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

    def without_class(path: str, row: dict[str, object]) -> str:
        """A class may be called "train" or "test tube", and its folder is then no split."""
        label = _class_name(str(row["label"])).casefold() if name == "classes" else None
        return "/".join(part for part in path.split("/") if _class_name(part).casefold() != label)

    def folder_of(place: str, row: dict[str, object]) -> str | None:
        given = as_image(row.get("image"), "image", place)
        found = find(given) if given and row.get(NEEDS[name][1]) and "://" not in given else None
        return without_class(found, row).rpartition("/")[0] if found else None

    folders = set()
    names = SplitsInNames()
    for place, row in table_of(name, reading).rows:
        folders.add(folder_of(place, row))
        names.add(without_class(as_image(row.get("image"), "image", place), row))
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
    text_role = NEEDS[name][1]
    unused_roles = {"image", "image2"} | {"answer", "label"}.difference(NEEDS[name][2:])
    # A benchmark that names no splits is scored whole, unless the study gives it `sizes`.
    only_split = "test" if name in CHOOSING and not reading.sizes else ""
    split_has_answers: dict[str, bool] = {}
    count = 0
    for place, row in table.rows:
        image_names = [as_image(row.get(role), role, place) for role in image_roles]
        texts = as_texts(row.get(text_role), text_role, place)
        if name == "classes" and len(texts) > 1:
            raise InputError(f"{place}: this image has {len(texts)} labels. Give it one.")
        split = only_split
        if "problem" not in row:
            if not (all(image_names) and any(texts)):
                # An unknown split is no error here: a note under a table fills only one cell.
                if "split" in table.roles or not (any(texts) or is_image(image_names[0])):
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
            if name == "choices":
                example = _as_choice(example, row["wrong"])
            count += 1
            if name != "questions" or _is_usable_question(example, split_has_answers):
                yield example
            else:
                reading.reject("questions without an answer", place)


def _as_choice(example: Example, cell: object) -> Example:
    """Give an example its wrong captions and, if its image is named as COCO's are, its id."""
    if isinstance(cell, str) and "|" not in example.text:
        cell = cell.split("|")
    wrong = as_texts(cell, "wrong", example.place)
    if not any(wrong):
        raise InputError(f"{example.place}: there is no wrong caption. Add one, or remove the row.")
    if example.text.casefold() in map(str.casefold, wrong):
        warn(f"{example.place}: a wrong caption is the right one, case aside. A tie is a miss.")
    coco_ids = re.findall(r"(?:^|/)(?=\d{12}\.jpg$)0*(\d+)", example.pictures[0])
    aliases = (*example.aliases, *(f"coco:{number}" for number in coco_ids))
    return replace(example, answers=tuple(filter(None, wrong)), aliases=aliases)


def _class_name(label: str) -> str:
    return " ".join(label.replace("_", " ").split())


def _read_classes(reading: Reading) -> Iterator[Example]:
    """Yield each image with its class's name as the text. Case does not set two classes apart."""
    names: dict[str, str] = {}
    class_of: dict[str, str] = {}  # by image
    classes_in = defaultdict[str, set[str]](set)  # by split
    for example in _read("classes", reading):
        name = _class_name(example.text)
        name = names.setdefault(name.casefold(), name)
        if (first := class_of.setdefault(example.pictures[0], name)) != name:
            raise InputError(
                f"{example.place}: this image has the labels {first!r} and {name!r}. Give it one."
            )
        classes_in[example.split].add(name)
        yield replace(example, text=name)
    where = reading.paths["table"]
    for split, classes in classes_in.items():
        if len(classes) == 1:
            raise InputError(
                f"{where}: its only class{split and f' in the split {split}'} is {min(classes)!r}. "
                "Check the labels, and remove any images that have no real one."
            )
    are_numbers = names and all(re.fullmatch(_NO_NAME, each) for each in names)
    if are_numbers and NUMERIC_LABELS not in reading.accept:
        raise InputError(
            f"{where}: its labels are numbers or flags, such as {name}, and a prompt needs a "
            f"class's name. {how_to_name('label', 'class_name')} If these are the names, set "
            f"`accept: [{NUMERIC_LABELS}]` on the data set (or --accept {NUMERIC_LABELS})."
        )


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
    read = _read_classes if name == "classes" else partial(_read, name)
    images = partial(_open_images, name)
    return Source(kind, read, images, SPLITS, pictures=pictures, own=True)


SOURCES = {
    "captions": _source("captions", "captions"),
    "questions": _source("questions", "questions"),
    "statements": _source("statements", "statements"),
    "statement_pairs": _source("statement_pairs", "statements", pictures=2),
    "choices": _source("choices", "choices"),
    "classes": _source("classes", "classes"),
}
