"""Reading a data set as preparing would, without writing a store."""

import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, collected_warnings, suggest, warn
from maskmill.core.parsing import check_encoding
from maskmill.core.plugins import Plugin, find_plugin, is_plugin
from maskmill.core.settings import TextSettings
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.fetch.locations import locate
from maskmill.data.readers.archives import outer_file
from maskmill.data.readers.columns import ROLES, Wanted
from maskmill.data.readers.delimited import UNQUOTED_COMMAS
from maskmill.data.readers.detection import FORMATS
from maskmill.data.readers.rows import USE_A_READER
from maskmill.data.readers.shards import LINE_BREAKS
from maskmill.data.readers.splits import NEW_SPLIT
from maskmill.data.sources import SOURCES, own
from maskmill.data.sources.base import Reading, Source
from maskmill.data.store.accounts import Tolerance, account, cut_facts, store_warnings
from maskmill.data.store.finishing import rejects
from maskmill.data.store.images import StoredImages, inspect
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.parts import IMAGES_PER_PART, TEXTS_PER_PART, write_image_part
from maskmill.data.store.splitting import Splitter
from maskmill.data.text.language import ENGLISH_TAGS, UNSPACED_TEXT, language_problems
from maskmill.data.text.tokenizer import TextTokenizer

_SHOWN = 5  # how many examples are listed, and how many rejects for each reason
_DOUBTS = (UNQUOTED_COMMAS, LINE_BREAKS, NEW_SPLIT, UNSPACED_TEXT, ENGLISH_TAGS, own.NUMERIC_LABELS)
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


@dataclass(frozen=True)
class Options:
    """The options of `maskmill data check`."""

    images: Path | None = None  # the folder or archive with the images
    format: str | None = None  # a table format, or the name of a published source
    source: str | None = None  # a kind of own data, such as "captions"
    columns: dict[str, str] = field(default_factory=dict)  # each role's column name
    encoding: str | None = None
    reader: str | None = None  # a user's function, as module:function
    tokenizer: str | None = None  # a tokenizer's name, to count [UNK] tokens and cut texts
    max_tokens: int = TextSettings.max_tokens
    accept: tuple[str, ...] = ()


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
    for doubt in options.accept:
        if doubt not in _DOUBTS:
            raise InputError(f"--accept {doubt}: there is no such doubt. {suggest(doubt, _DOUBTS)}")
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
        reading = Reading(
            paths, {}, format_, columns, encoding=encoding, reader=reader, accept=options.accept
        )
        name = name or _guess_source(reading)
        table = own.table_of(name, reading)
        facts = {"format": table.format, "columns": table.columns}
        reading = replace(reading, text_only=not (images or table.own_images))
    return facts | {"source": name} | _count_records(SOURCES[name], reading, options)


def _guess_source(reading: Reading) -> str:
    """Guess the kind of own data from the table's columns and its first labels."""
    with suppress(InputError):
        own.table_of("choices", reading)
        return "choices"
    table = own.open_own(reading, Wanted())
    if "label" in table.roles:  # A label may also be an image's class, so look at the values.
        labels = {str(row["label"]).lower() for _, row in itertools.islice(table.rows, 1000)}
        if labels <= {"true", "false", "0", "1", "yes", "no"} or labels >= {"true", "false"}:
            return "statement_pairs" if "image2" in table.roles else "statements"
    return "questions" if "answer" in table.roles else "captions"


def _inspect_images(index: Index, source: Source, reading: Reading, folder: Path) -> StoredImages:
    """Decode every image, and write what a store would know of it to `folder`."""
    read = source.images(reading)
    paths = []
    for start in range(0, index.image_count, IMAGES_PER_PART):
        paths.append(folder / f"{start}.arrow")
        names = (name for name, _ in index.images(start, start + IMAGES_PER_PART))
        rows = (inspect(name, read, source.kind == "clips") | {"content": b""} for name in names)
        write_image_part(paths[-1], rows)
    return StoredImages(paths)


def _examples(index: Index, source: Source, splitter: Splitter) -> Iterator[dict[str, Any]]:
    """Yield the texts that are kept, each with its images' names and its answer or label."""
    for block in splitter:
        for row in block.rows[~block.broken & ~block.leaked].tolist():
            record = {key: value for key, (value,) in index.texts(row, row + 1).items()}
            numbers = [record["image0"], record["image1"]][: source.pictures]
            names = [name for n in numbers for name, _ in index.images(n, n + 1)]
            example = {"images": names, "text": record["text"]}
            if source.kind == "questions":
                example["answer"] = record["consensus"]
            if source.kind == "choices":
                example["wrong"] = json.loads(record["answers"])
            if source.kind == "statements":
                example["label"] = bool(record["label"])
            yield example


def _first_rejects(listed: Iterator[dict[str, str]]) -> Iterator[dict[str, str]]:
    """Yield the first few rejects of each reason. That of a broken image says what is wrong."""
    counts = Counter[str]()
    for reject in listed:
        counts[reject["reason"]] += 1
        if counts[reject["reason"]] <= _SHOWN:
            reason = "{name}: {problem}".format(**reject) if "name" in reject else reject["reason"]
            yield {"reason": reason, "place": reject["place"]}


def _token_facts(index: Index, options: Options) -> dict[str, Any]:
    """Count the texts that are cut, and measure the share of [UNK] in the first part's tokens.

    Without a tokenizer, each word counts as one token, which is the least that it can take.
    """
    name = options.tokenizer
    tokenizer = load_tokenizer(name) if name else TextTokenizer.from_pieces(())
    cut = 0
    for start in range(0, index.text_count, TEXTS_PER_PART):
        texts = index.texts(start, start + TEXTS_PER_PART)["text"]
        cut += tokenizer.count_cut(texts, options.max_tokens)
    facts = cut_facts(cut, index.text_count, options.max_tokens) | {"is_lower_bound": not name}
    if not (name and index.text_count):
        return {"cut": facts, "unknown_share": None}
    encoded = tokenizer.encode(index.texts(0, TEXTS_PER_PART)["text"], options.max_tokens)
    unknown, tokens = tokenizer.count_unknown(encoded.token_ids, encoded.word_ids)
    return {"cut": facts, "unknown_share": unknown / max(1, tokens)}


def _warn_of_language(index: Index, source: Source, accept: tuple[str, ...]) -> None:
    if source.own and source.kind == "captions" and index.text_count:
        texts = index.texts(0, TEXTS_PER_PART)["text"]
        by_words = language_problems(texts, "whole_word", True, None, accept)
        by_classes = language_problems(texts, "noun_verb", False, TextSettings.tagger, accept)
        for problem in (*by_words, *by_classes):
            warn(problem)


def _count_records(source: Source, reading: Reading, options: Options) -> dict[str, Any]:
    """Index the data in a temporary folder, and report what could be used and what not."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "index.sqlite")
        write_index(path, source, reading)
        index = Index(path)
        images = None if reading.text_only else _inspect_images(index, source, reading, path.parent)
        where = next(iter(reading.paths.values()))
        blocks = partial(index.blocks, TEXTS_PER_PART)
        splitter = Splitter(source, blocks, images, index.image_count, reading.sizes, where)
        facts = splitter.facts(reason for reason, _ in index.rejected())
        facts |= _token_facts(index, options)
        examples = list(itertools.islice(_examples(index, source, splitter), _SHOWN))
        first_rejects = list(_first_rejects(rejects(splitter, images, index)))
        _warn_of_language(index, source, reading.accept)
    used = sum(facts["texts"].values())
    splits = {"unsplit": used} if splitter.is_unsplit else facts["texts"]
    if not images:  # Copies and a new split both depend on the images' content.
        facts |= {"merged_copies": None, "texts": splits}
    problems = []
    if len(splitter.lost):
        problems.append(
            f"{len(splitter.lost)} images of its evaluation splits are missing or broken. Restore "
            "them: a study stops at this."
        )
    if not used:
        problems.append(f"none of its {facts['records']:,} records can be used. {USE_A_READER}")
    for warning in store_warnings(facts):
        warn(warning)
    for problem in Tolerance(max_unknown=1).problems(facts, source.own) if used else ():
        warn(f"a study would stop at this: {problem}")
    return {key: facts[key] for key in ("images", "records", "merged_copies", "unknown_share")} | {
        "account": account(facts),
        "texts": used,
        "splits": {split: count for split, count in splits.items() if count},
        "texts_cut": facts["cut"]["texts"],
        "rejected": facts["records"] - used,
        "reasons": facts["skipped"],
        "rejects": first_rejects,
        "examples": examples,
        "first_text": examples[0]["text"] if examples else None,
        "images_read": not reading.text_only,
        "problems": problems,
    }
