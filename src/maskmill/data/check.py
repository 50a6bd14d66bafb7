"""Reading a data set as preparing would, without writing a store."""

import itertools
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.fetch.locations import locate
from maskmill.data.readers.archives import outer_file
from maskmill.data.readers.columns import ROLES
from maskmill.data.readers.detection import FORMATS
from maskmill.data.readers.rows import USE_A_READER
from maskmill.data.readers.tabular import Wanted
from maskmill.data.sources import SOURCES, own
from maskmill.data.sources.base import Reading, Source
from maskmill.data.store.accounts import BROKEN, Tolerance, store_warnings
from maskmill.data.store.index import UNSPLIT, Index, write_index
from maskmill.data.store.parts import TEXTS_PER_PART, inspect
from maskmill.errors import InputError, collected_warnings, suggest, warn
from maskmill.parsing import check_encoding
from maskmill.plugins import Plugin, find_plugin, is_plugin
from maskmill.settings import TextSettings

_SHOWN = 5  # how many examples are listed, and how many rejects for each reason
_PUBLISHED = [name for name, source in SOURCES.items() if source.files]


def _find_published(path: Path, format_: str | None) -> tuple[str, dict[str, Path]] | None:
    """Recognise `path` as the folder, or one of the archives, of a published source.

    Return the source's name and its files by role, or None if `path` is not such data.
    """
    names_a_source = format_ not in (None, *FORMATS)
    if not (path.is_dir() or path.suffix == ".zip" or names_a_source):
        return None
    folder = path if path.is_dir() else path.parent
    candidates = [name for name in _PUBLISHED if format_ in (None, name)]
    for name in candidates:
        located = {
            role: locate(folder.parent, name, file, {name: str(folder)})
            for role, file in SOURCES[name].files.items()
        }
        files = located.values()
        paths = {role: file.path for role, file in located.items()}
        holds_a_file = any(path == each or path in each.parents[:2] for each in paths.values())
        # Any folder of shards or Parquet files would do as a copy of SBU, so that proves nothing.
        is_named = any(each.path.is_file() or each.path.name in each.file.names for each in files)
        is_recognised = holds_a_file and is_named
        if all(file.present for file in files) and (is_recognised or format_):
            return name, paths
        if names_a_source:
            missing = ", ".join(file.file.names[0] for file in located.values() if not file.present)
            raise InputError(f"{folder}: lacks {missing}. Name the folder with {name}'s files.")
    return None


def _find_broken_images(
    index: Index, source: Source, reading: Reading
) -> tuple[NDArray[np.bool_], list[Any]]:
    """Decode every image. Return a mask of the broken ones, and the rejects for the first few."""
    broken = np.zeros(index.image_count, bool)
    rejects: list[Any] = []
    read = source.images(reading)
    for number, (name, _) in enumerate(index.images(0, index.image_count)):
        problem = inspect(name, read, video=source.kind == "clips")["problem"]
        if problem:
            broken[number] = True
            if len(rejects) < _SHOWN:
                rejects.append({"reason": f"{name}: {problem}", "place": index.place_of(number)})
    return broken, rejects


def _survey(index: Index, source: Source, broken: NDArray[np.bool_]) -> dict[str, Any]:
    """Count the usable images and the usable texts by split, and collect the first examples.

    "lost" counts, by split, the texts that have a broken image.
    """
    used = np.zeros_like(broken)
    splits = Counter[str]()
    examples: list[dict[str, Any]] = []
    lost = Counter[str]()
    for start in range(0, index.text_count, TEXTS_PER_PART):
        rows = index.texts(start, start + TEXTS_PER_PART)
        images = np.array([rows["image0"], rows["image1"]]).T[:, : source.pictures]
        usable = ~broken[images].any(axis=1)
        used[images[usable]] = True
        split_names = ["unsplit" if n == UNSPLIT else source.splits[n] for n in rows["split"]]
        splits.update(itertools.compress(split_names, usable))
        lost.update(itertools.compress(split_names, ~usable))
        for row in np.flatnonzero(usable)[: _SHOWN - len(examples)].tolist():
            image_names = [name for n in images[row].tolist() for name, _ in index.images(n, n + 1)]
            example = {"images": image_names, "text": rows["text"][row]}
            if source.kind == "questions":
                example["answer"] = rows["consensus"][row]
            if source.kind == "statements":
                example["label"] = bool(rows["label"][row])
            examples.append(example)
    return {"images": int(used.sum()), "splits": dict(splits), "examples": examples, "lost": lost}


@dataclass(frozen=True)
class Options:
    """The options of `maskmill data check`."""

    images: Path | None = None  # the folder or archive with the images
    format: str | None = None  # a table format, or the name of a published source
    source: str | None = None  # a kind of own data, such as "captions"
    columns: dict[str, str] = field(default_factory=dict)  # each role's column name
    encoding: str | None = None
    reader: str | None = None  # a user's function, as module:function
    tokenizer: str | None = None  # a tokenizer's name, to measure the share of [UNK] tokens


def _find_reader(name: str | None, path: Path) -> Plugin | None:
    if not name:
        return None
    if not is_plugin(name):
        raise InputError(f"--reader {name}: write it as module:function.")
    if not outer_file(path).exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return find_plugin(name, [Path(), path.parent])


def check_data(path: Path, options: Options) -> dict[str, Any]:
    """Read the data at `path`, and return a report for `maskmill data check`.

    The report has the format and columns, counts, examples, rejects, problems and warnings.
    """
    with collected_warnings() as warnings:
        report = _check(path, options)
    return report | {"warnings": warnings}


def _check(path: Path, options: Options) -> dict[str, Any]:
    images = options.images
    format_ = options.format
    name = options.source
    columns = options.columns
    encoding = options.encoding and check_encoding(options.encoding)
    reader = _find_reader(options.reader, path)
    valid_formats = dict.fromkeys((*FORMATS, *_PUBLISHED))
    if format_ and format_ not in valid_formats:
        raise InputError(
            f"--format {format_}: there is no such format. {suggest(format_, valid_formats)}"
        )
    if name and name not in own.NEEDS:
        raise InputError(f"--source {name}: not a kind of own data. {suggest(name, own.NEEDS)}")
    for role in columns:
        if role not in ROLES:
            raise InputError(f"--column {role}: there is no such role. {suggest(role, ROLES)}")
    if images and not images.exists():
        raise InputError(f"--images {images}: no such folder or archive. Check the path.")
    if path.suffix.lower() in (".yaml", ".yml") and not (reader or format_):
        raise InputError(
            f"{path} looks like a study, and this command reads data. Give it the table or folder "
            "that the study names, or check the study with `maskmill plan`."
        )
    is_own_data = name or columns or reader
    published = None if is_own_data else _find_published(path, format_)
    if published:
        name, paths = published
        facts: dict[str, Any] = {"format": name, "columns": {}}
        reading = Reading(paths, SOURCES[name].sizes, text_only=not images)
    else:
        paths = {"table": path}
        if images:
            paths["images"] = images
        reading = Reading(paths, {}, format_, columns, encoding=encoding, reader=reader)
        name = name or _guess_source(reading)
        table = own.table_of(name, reading)
        facts = {"format": table.format, "columns": table.columns}
        reading = replace(reading, text_only=not (images or table.own_images))
    return facts | {"source": name} | _count_records(SOURCES[name], reading, options.tokenizer)


def _guess_source(reading: Reading) -> str:
    """Guess the kind of own data from the table's columns and its first labels."""
    table = own.open_own(reading, Wanted(named=reading.columns, encoding=reading.encoding))
    if "label" in table.roles:  # A label may also be an image's class, so look at the values.
        labels = {str(row["label"]).lower() for _, row in itertools.islice(table.rows, 1000)}
        if labels <= {"true", "false", "0", "1", "yes", "no"} or labels >= {"true", "false"}:
            return "statement_pairs" if "image2" in table.roles else "statements"
    return "questions" if "answer" in table.roles else "captions"


def _unknown_share(index: Index, name: str) -> float:
    """Return the share of [UNK] tokens in the first part's texts, with this tokenizer."""
    tokenizer = load_tokenizer(name)
    encoded = tokenizer.encode(index.texts(0, TEXTS_PER_PART)["text"], TextSettings.max_tokens)
    unknown, tokens = tokenizer.count_unknown(encoded.token_ids, encoded.word_ids)
    return unknown / max(1, tokens)


def _count_records(source: Source, reading: Reading, tokenizer: str | None) -> dict[str, Any]:
    """Index the data in a temporary folder, and report what could be used and what not."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "index.sqlite")
        write_index(path, source, reading)
        index = Index(path)
        broken = np.zeros(index.image_count, bool)
        rejects: list[Any] = []
        if not reading.text_only:
            broken, rejects = _find_broken_images(index, source, reading)
        survey = _survey(index, source, broken)
        lost = survey.pop("lost")
        reasons = Counter({BROKEN: lost.total()})
        for reason, place in index.rejected():
            reasons[reason] += 1
            if reasons[reason] <= _SHOWN:
                rejects.append({"reason": reason, "place": place})
        unknown = _unknown_share(index, tokenizer) if tokenizer and index.text_count else None
    problems = [
        f"{lost[split]} texts of the {split} split have a missing or broken image. Restore those "
        "images: a study stops at this."
        for split in source.held_out_splits
        if lost[split]
    ]
    used = sum(survey["splits"].values())
    warnings = store_warnings({"unknown_share": unknown})
    if not used:
        problems.append(f"none of its {reasons.total():,} records can be used. {USE_A_READER}")
    else:
        for too_many in Tolerance().problems({"skipped": reasons, "texts": {"": used}}, source.own):
            warnings.append(f"a study would stop at this: {too_many}")
    for warning in warnings:
        warn(warning)
    return survey | {
        "records": used + reasons.total(),
        "unknown_share": unknown,
        "texts": used,
        "rejected": reasons.total(),
        "first_text": next((example["text"] for example in survey["examples"]), None),
        "images_read": not reading.text_only,
        "reasons": dict(+reasons),  # The + drops counts of 0.
        "rejects": rejects,
        "problems": problems,
    }
