"""Reading a data set as preparing would, without writing a store."""

import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, suggest, warn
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
from maskmill.data.store.accounts import Tolerance, account, store_warnings
from maskmill.data.store.finishing import rejects, token_facts
from maskmill.data.store.index import Index, write_index
from maskmill.data.store.parts import TEXTS_PER_PART, PartWriter, PrepareJob, layout_of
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


def _find_reader(name: str | None, path: Path) -> Plugin | None:
    if not name:
        return None
    if not is_plugin(name):
        raise InputError(f"--reader {name}: write it as module:function.")
    if not outer_file(path).exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return find_plugin(name, [Path(), path.parent])


def _require_known(option: str, given: Iterable[str | None], valid: Iterable[str]) -> None:
    for value in given:
        if value and value not in valid:
            hint = suggest(value, dict.fromkeys(valid))
            raise InputError(f"--{option} {value}: this is not known. {hint}")


def check_data(
    path: Path,
    *,
    images: Path | None,
    format_: str | None,
    name: str | None,
    columns: dict[str, str],
    encoding: str | None,
    function: str | None,
    tokenizer: str | None,
    max_tokens: int,
    accept: tuple[str, ...],
) -> dict[str, Any]:
    """Read the data at `path`, and return the report of `maskmill data check`.

    The keywords are that command's options. `name` is its --source, and `function` its --reader.
    """
    encoding = encoding and check_encoding(encoding)
    reader = _find_reader(function, path)
    _require_known("format", [format_], (*FORMATS, *_PUBLISHED))
    _require_known("source", [name], own.NEEDS)
    _require_known("column", columns, ROLES)
    _require_known("accept", accept, _DOUBTS)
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
        paths = {"table": path} | ({"images": images} if images else {})
        reading = Reading(
            paths, {}, format_, columns, encoding=encoding, reader=reader, accept=accept
        )
        name = name or _guess_source(reading)
        table = own.table_of(name, reading)
        facts = {"format": table.format, "columns": table.columns}
        reading = replace(reading, text_only=not (images or table.own_images))
    # Without a tokenizer, each word counts as one token, which is the least that it can take.
    loaded = load_tokenizer(tokenizer) if tokenizer else TextTokenizer.from_pieces(())
    with tempfile.TemporaryDirectory() as scratch:
        job = PrepareJob(Path(scratch), SOURCES[name], reading, loaded, None, max_tokens)
        return facts | {"source": name} | _count_records(job, counts_tokens=bool(tokenizer))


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


def _warn_of_language(index: Index, source: Source, accept: tuple[str, ...]) -> None:
    if source.own and source.kind == "captions" and index.text_count:
        texts = index.texts(0, TEXTS_PER_PART)["text"]
        by_words = language_problems(texts, "whole_word", True, None, accept)
        by_classes = language_problems(texts, "noun_verb", False, TextSettings.tagger, accept)
        for problem in (*by_words, *by_classes):
            warn(problem)


def _count_records(job: PrepareJob, counts_tokens: bool) -> dict[str, Any]:
    """Write the parts of a store, and report what could be used and what not."""
    source, reading = job.source, job.reading
    write_index(job.folder / "index.sqlite", source, reading)
    index = Index(job.folder / "index.sqlite")
    writer = PartWriter(job, index, keeps_images=False)
    for what, number in writer.parts:
        if what == "texts" or not reading.text_only:
            writer.write(what, number)
    splitter = Splitter(job.folder, layout_of(index), source, reading)
    facts = splitter.facts(reason for reason, _ in index.rejected())
    facts |= token_facts(splitter.text_parts, job.tokenizer)
    facts["cut"] |= {"max_tokens": job.max_tokens, "is_lower_bound": not counts_tokens}
    if not counts_tokens:
        facts["unknown_share"] = None
    examples = list(itertools.islice(_examples(index, source, splitter), _SHOWN))
    _warn_of_language(index, source, reading.accept)
    used = sum(facts["texts"].values())
    splits = {"unsplit": used} if splitter.is_unsplit else facts["texts"]
    if reading.text_only:  # Copies and a new split both depend on the images' content.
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
        "rejects": list(_first_rejects(rejects(splitter, index))),
        "examples": examples,
        "first_text": examples[0]["text"] if examples else None,
        "images_read": not reading.text_only,
        "problems": problems,
    }
