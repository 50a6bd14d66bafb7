"""What every data source declares and yields."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from maskmill.data.readers.archives import Archive, read_first
from maskmill.data.readers.copies import ParquetCopy, is_parquet_copy
from maskmill.data.readers.rows import as_text, as_texts
from maskmill.errors import InputError
from maskmill.plugins import Plugin

Kind = Literal["captions", "questions", "statements", "contrasts", "clips"]
ReadImage = Callable[[str], bytes]  # raises FileNotFoundError for an image that is not there
PARQUET_COPY = ("*.parquet", "data/*.parquet")  # as layouts
_LABELS = dict.fromkeys(("true", "1", "yes"), 1) | dict.fromkeys(("false", "0", "no"), 0)


@dataclass(frozen=True)
class Example:
    id: str
    split: str  # empty where the data names no splits
    text: str
    pictures: tuple[str, ...]  # names, of which each image has one within its source
    # Questions: every answer given, and the one that counts towards the answer classes.
    answers: tuple[str, ...] = ()
    consensus: str = ""
    # Statements: 1 if true, and the group whose members must all be right to be consistent.
    label: int = -1
    group: str = ""
    # The first picture's ids in other data sets, such as coco:391895 or flickr:1000092795.
    aliases: tuple[str, ...] = ()
    place: str = ""  # for messages


@dataclass(frozen=True)
class File:
    """One input. It may go by several names; a folder can stand in for an archive."""

    names: tuple[str, ...]
    url: str | None = None
    checksum: str | None = None  # as published: sha256:HEX or md5:HEX
    size: int | None = None
    home: str | None = None  # the source in whose folder it belongs, if several read it
    # Where other tools keep it, below a folder that is this source's alone. A pattern stands
    # for the folder of the files that it matches.
    layouts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Links:
    """A source whose images must be gathered from a list of URLs."""

    file: File
    listed: int  # the published list's length
    threads: int  # of each job of a crawl
    copy: str | None = None  # a Hugging Face data set with its shards, which spares the crawl


@dataclass(frozen=True)
class Reading:
    """What a reader is given. It tells `reject` the reason and place of what it leaves out."""

    paths: dict[str, Path]
    sizes: dict[str, int]
    format: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    text_only: bool = False  # no image will be looked for
    reject: Callable[[str, str], None] = lambda reason, place: None
    encoding: str | None = None
    reader: Plugin | None = None
    largest_regions: int | None = None


@dataclass(frozen=True)
class Source:
    kind: Kind
    read: Callable[[Reading], Iterator[Example]]
    images: Callable[[Reading], ReadImage]
    splits: tuple[str, ...]
    train_splits: tuple[str, ...] = ("train",)
    files: dict[str, File] = field(default_factory=dict)
    obtain: str = ""  # how to get the files that have no URL
    links: Links | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # what a study may set, with defaults
    pictures: int = 1
    jobs: int = 1  # how many share the preparing
    fold_size: int | None = None  # retrieval is also scored in folds of this many images
    generated: bool = False
    own: bool = False  # the study names the files
    # The splits that a study may leave out, each with the roles of the files that only it needs.
    optional: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def held_out_splits(self) -> tuple[str, ...]:
        return tuple(split for split in self.splits if split not in self.train_splits)


def open_images(paths: Iterable[Path]) -> ReadImage:
    """Images by name, from the first of these archives, folders or Parquet copies that has them."""
    sources = [
        ParquetCopy(path) if is_parquet_copy(path) else Archive(path)
        for path in dict.fromkeys(paths)
    ]
    return lambda name: read_first(name, *sources)


def images_in(*roles: str) -> Callable[[Reading], ReadImage]:
    return lambda reading: open_images(reading.paths[role] for role in roles)


def example_of(place: str, row: dict[str, Any], split: str, **changed: Any) -> Example:
    """The example in a format's row, which has one text."""
    answers = (
        tuple(filter(None, as_texts(row["answer"], "answer", place))) if "answer" in row else ()
    )
    values = {
        "id": as_text(row.get("id"), "id", place),
        "pictures": tuple(as_text(row[r], r, place) for r in ("image", "image2") if r in row),
        "answers": answers,
        "consensus": row.get("consensus") or max(answers, key=answers.count, default=""),
        "label": _label(row["label"], place) if "label" in row else -1,
        "group": as_text(row.get("group"), "group", place),
        "aliases": row.get("aliases", ()),
    } | changed
    if "text" not in values:
        values["text"] = as_text(row["text"], "text", place)
    return Example(split=split, place=place, **values)


def _label(value: Any, place: str) -> int:
    text = as_text(value, "label", place)
    if (label := _LABELS.get(text.lower().removesuffix(".0"))) is None:
        raise InputError(f"{place}: the label is {text!r}. Write true or false, or 1 or 0.")
    return label
