"""The types that describe a data source and its examples, and helpers that sources share."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin
from maskmill.data.readers.archives import Archive, read_first
from maskmill.data.readers.parquet import ParquetCopy, is_parquet_copy
from maskmill.data.readers.rows import as_text, as_texts

Kind = Literal["captions", "questions", "statements", "choices", "classes", "contrasts", "clips"]
CHOOSING = ("choices", "classes")  # the kinds in which an image picks one of several texts
PLACEHOLDER = r"\{c?\}"  # for a class's name in a prompt. CLIP_benchmark writes {c}.
# Returns an image's encoded bytes, given its name. Raises FileNotFoundError if it is not there.
ReadImage = Callable[[str], bytes]
PARQUET_COPY = ("*.parquet", "data/*.parquet")  # the `File.other_paths` of a copy saved as Parquet
T = TypeVar("T")
_LABELS = {"true": 1, "1": 1, "yes": 1, "false": 0, "0": 0, "no": 0}


@dataclass(frozen=True)
class Example:
    """One text with its image or images, as a source yields it."""

    id: str
    split: str  # empty if the data names no splits
    text: str
    pictures: tuple[str, ...]  # the images' names; within a source, each image has only one name
    # For a question: every answer given, and the one that counts towards the answer classes.
    # For a choice, `answers` has the wrong captions. For a class, `text` has its name.
    answers: tuple[str, ...] = ()
    consensus: str = ""
    # For a statement: 1 if it is true and 0 if not. A model is consistent on a group if it gets
    # all of the group's examples right.
    label: int = -1
    group: str = ""
    # The first picture's ids in other data sets, such as coco:391895 or flickr:1000092795.
    aliases: tuple[str, ...] = ()
    place: str = ""  # the file and line that the example came from, for messages


@dataclass(frozen=True)
class File:
    """One input file of a source. A folder can stand in for an archive."""

    names: tuple[str, ...]  # the names that the file may have; a download gets the first
    url: str | None = None
    checksum: str | None = None  # as published: sha256:HEX or md5:HEX
    size: int | None = None  # bytes
    home: str | None = None  # If several sources read the file, the one in whose folder it belongs.
    # The paths at which other tools keep the file, below a folder that holds only this source.
    # A glob pattern stands for the folder of the files that it matches.
    other_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class Links:
    """The list of URLs from which a source's images must be crawled."""

    file: File
    listed: int  # the number of URLs in the published list
    threads: int  # for each job of a crawl
    copy: str | None = None  # a Hugging Face data set of ready-made shards, which spares the crawl


@dataclass(frozen=True)
class Reading:
    """The arguments of a source's `read` and `images` functions."""

    paths: dict[str, Path]  # by the keys of `Source.files`; own data has `table` and maybe `images`
    sizes: dict[str, int]  # by the keys of `Source.sizes`
    format: str | None = None  # the format of own data; None to detect it
    columns: dict[str, str] = field(default_factory=dict)  # role -> the user's choice of column
    text_only: bool = False  # No image will be looked for.
    # The source calls this with (reason, place) for each record that it leaves out.
    reject: Callable[[str, str], None] = lambda reason, place: None
    encoding: str | None = None
    reader: Plugin | None = None  # a user's function that yields the records of own data
    accept: tuple[str, ...] = ()  # the doubts about own data that the user has settled
    largest_regions: int | None = None  # how many of Visual Genome's regions to keep; None for all


@dataclass(frozen=True)
class Source:
    """A data set that a study can name: its files, its splits, and the functions that read it."""

    kind: Kind
    read: Callable[[Reading], Iterator[Example]]
    images: Callable[[Reading], ReadImage]  # opens the source's images
    splits: tuple[str, ...]
    train_splits: tuple[str, ...] = ("train",)
    files: dict[str, File] = field(default_factory=dict)  # by role, such as "photos" or "splits"
    obtain: str = ""  # tells the user how to get the files that have no URL
    links: Links | None = None  # for a source that is published as a list of URLs
    sizes: dict[str, int] = field(default_factory=dict)  # the splits' sizes that a study may change
    pictures: int = 1  # images per example
    jobs: int = 1  # the number of jobs that share the work of preparing the store
    fold_size: int | None = None  # Retrieval is also scored in folds of this many images.
    generated: bool = False  # The examples are made by code, and there are no files.
    own: bool = False  # The data is a user's own, so the study names the files.
    # The splits that a study may leave out, each with the roles of the files that only it needs.
    optional: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def held_out_splits(self) -> tuple[str, ...]:
        """Return the splits that are not for training."""
        return tuple(split for split in self.splits if split not in self.train_splits)


def open_images(paths: Iterable[Path]) -> ReadImage:
    """Return a function that reads an image from the first of `paths` that has it.

    Each path is an archive, a folder of images, or a folder of Parquet files.
    """
    archives = [
        ParquetCopy(path) if is_parquet_copy(path) else Archive(path)
        for path in dict.fromkeys(paths)
    ]
    return lambda name: read_first(name, *archives)


def images_in(*roles: str) -> Callable[[Reading], ReadImage]:
    """Return the `Source.images` of a source whose images are in the files with these roles."""
    return lambda reading: open_images(reading.paths[role] for role in roles)


def lowest_hashes(ids: Iterable[T], count: int) -> set[T]:
    """Choose `count` images by hash, so that neither the machine nor the files' order matters."""
    return set(sorted(ids, key=lambda each: hashlib.sha256(str(each).encode()).digest())[:count])


def example_of(place: str, row: dict[str, Any], split: str, **overrides: Any) -> Example:
    """Convert a table's row with one text to an Example. `overrides` replaces any of its fields."""
    answers: tuple[str, ...] = ()
    if "answer" in row:
        answers = tuple(filter(None, as_texts(row["answer"], "answer", place)))
    fields = {
        "id": as_text(row.get("id"), "id", place),
        "pictures": tuple(
            as_text(row[role], role, place) for role in ("image", "image2") if role in row
        ),
        "answers": answers,
        "consensus": row.get("consensus") or max(answers, key=answers.count, default=""),
        "label": _parse_label(row["label"], place) if "label" in row else -1,
        "group": as_text(row.get("group"), "group", place),
        "aliases": row.get("aliases", ()),
    } | overrides
    if "text" not in fields:
        fields["text"] = as_text(row["text"], "text", place)
    return Example(split=split, place=place, **fields)


def _parse_label(value: Any, place: str) -> int:
    text = as_text(value, "label", place)
    label = _LABELS.get(text.lower().removesuffix(".0"))
    if label is None:
        raise InputError(f"{place}: the label is {text!r}. Write true or false, or 1 or 0.")
    return label
