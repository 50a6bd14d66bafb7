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
from maskmill.data.store.accounts import BROKEN, Tolerance, remarks
from maskmill.data.store.index import UNSPLIT, Index, write_index
from maskmill.data.store.parts import TEXTS_PER_PART, inspect
from maskmill.errors import InputError, collected_warnings, suggest, warn
from maskmill.parsing import check_encoding
from maskmill.plugins import Plugin, find_plugin, is_plugin
from maskmill.settings import TextSettings

_SHOWN = 5
_PUBLISHED = [name for name, source in SOURCES.items() if source.files]


def _published(path: Path, format_: str | None) -> tuple[str, dict[str, Path]] | None:
    """The source that `path` is the folder or one of the archives of, and its files."""
    if not (path.is_dir() or path.suffix == ".zip" or format_ not in (None, *FORMATS)):
        return None
    folder = path if path.is_dir() else path.parent
    for name in _PUBLISHED if format_ is None else {format_}.intersection(_PUBLISHED):
        files = SOURCES[name].files.items()
        found = {role: locate(folder.parent, name, f, {name: str(folder)}) for role, f in files}
        paths = {role: file.path for role, file in found.items()}
        inside = any(path == p or path in p.parents[:2] for p in paths.values())
        if all(file.present for file in found.values()) and (inside or format_):
            return name, paths
        if format_ and format_ not in FORMATS:
            lacking = ", ".join(file.file.names[0] for file in found.values() if not file.present)
            raise InputError(f"{folder}: lacks {lacking}. Name the folder with {name}'s files.")
    return None


def _broken(index: Index, source: Source, reading: Reading) -> tuple[NDArray[np.bool_], list[Any]]:
    broken, listed, read = np.zeros(index.image_count, bool), list[Any](), source.images(reading)
    for number, (name, _) in enumerate(index.images(0, index.image_count)):
        if problem := inspect(name, read, video=source.kind == "clips")["problem"]:
            broken[number] = True
            if len(listed) < _SHOWN:
                listed.append({"reason": f"{name}: {problem}", "place": index.place_of(number)})
    return broken, listed


def _survey(index: Index, source: Source, broken: NDArray[np.bool_]) -> dict[str, Any]:
    used, splits, examples = np.zeros_like(broken), Counter[str](), list[dict[str, Any]]()
    lost = Counter[str]()
    for start in range(0, index.text_count, TEXTS_PER_PART):
        rows = index.texts(start, start + TEXTS_PER_PART)
        images = np.array([rows["image0"], rows["image1"]]).T[:, : source.pictures]
        sound = ~broken[images].any(axis=1)
        used[images[sound]] = True
        names = ["unsplit" if n == UNSPLIT else source.splits[n] for n in rows["split"]]
        splits.update(itertools.compress(names, sound))
        lost.update(itertools.compress(names, ~sound))
        for row in np.flatnonzero(sound)[: _SHOWN - len(examples)].tolist():
            shown = [name for n in images[row].tolist() for name, _ in index.images(n, n + 1)]
            example = {"images": shown, "text": rows["text"][row]}
            if source.kind == "questions":
                example["answer"] = rows["consensus"][row]
            if source.kind == "statements":
                example["label"] = bool(rows["label"][row])
            examples.append(example)
    return {"images": int(used.sum()), "splits": dict(splits), "examples": examples, "lost": lost}


@dataclass(frozen=True)
class Options:
    """What the user said of the data. The last two are names."""

    images: Path | None = None
    format: str | None = None
    source: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    reader: str | None = None
    tokenizer: str | None = None


def _reader(name: str | None, path: Path) -> Plugin | None:
    if name and not is_plugin(name):
        raise InputError(f"--reader {name}: write it as module:function.")
    if name and not outer_file(path).exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    return find_plugin(name, [Path(), path.parent]) if name else None


def check_data(path: Path, options: Options) -> dict[str, Any]:
    with collected_warnings() as warnings:
        found = _check(path, options)
    return found | {"warnings": warnings}


def _check(path: Path, options: Options) -> dict[str, Any]:
    images, format_, name, columns = options.images, options.format, options.source, options.columns
    encoding, reader = (
        options.encoding and check_encoding(options.encoding),
        _reader(options.reader, path),
    )
    if format_ and format_ not in (valid := dict.fromkeys((*FORMATS, *_PUBLISHED))):
        raise InputError(f"--format {format_}: there is no such format. {suggest(format_, valid)}")
    if name and name not in own.NEEDS:
        raise InputError(f"--source {name}: not a kind of own data. {suggest(name, own.NEEDS)}")
    for role in (role for role in columns if role not in ROLES):
        raise InputError(f"--column {role}: there is no such role. {suggest(role, ROLES)}")
    if images and not images.exists():
        raise InputError(f"--images {images}: no such folder or archive. Check the path.")
    if published := None if name or columns or reader else _published(path, format_):
        name, paths = published
        facts: dict[str, Any] = {"format": name, "columns": {}}
        reading = Reading(paths, SOURCES[name].sizes, text_only=not images)
    else:
        paths = {"table": path} | ({"images": images} if images else {})
        reading = Reading(paths, {}, format_, columns, encoding=encoding, reader=reader)
        name = name or _guess_source(reading)
        table = own.table_of(name, reading)
        facts = {"format": table.format, "columns": table.columns}
        reading = replace(reading, text_only=not (images or table.own_images))
    return facts | {"source": name} | _count(SOURCES[name], reading, options.tokenizer)


def _guess_source(reading: Reading) -> str:
    table = own.open_own(reading, Wanted(named=reading.columns, encoding=reading.encoding))
    if "label" in table.roles:  # It may also be an image's class.
        labels = {str(row["label"]).lower() for _, row in itertools.islice(table.rows, 1000)}
        if labels <= {"true", "false", "0", "1", "yes", "no"} or labels >= {"true", "false"}:
            return "statement_pairs" if "image2" in table.roles else "statements"
    return "questions" if "answer" in table.roles else "captions"


def _unknown_share(index: Index, name: str) -> float:
    """Of the first texts."""
    tokenizer = load_tokenizer(name)
    encoded = tokenizer.encode(index.texts(0, TEXTS_PER_PART)["text"], TextSettings.max_tokens)
    unknown, tokens = tokenizer.count_unknown(encoded.token_ids, encoded.word_ids)
    return unknown / max(1, tokens)


def _count(source: Source, reading: Reading, tokenizer: str | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        write_index(path := Path(scratch, "index.sqlite"), source, reading)
        index = Index(path)
        broken, rejects = np.zeros(index.image_count, bool), list[Any]()
        if not reading.text_only:
            broken, rejects = _broken(index, source, reading)
        found = _survey(index, source, broken)
        reasons = Counter({BROKEN: (lost := found.pop("lost")).total()})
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
    used, warnings = sum(found["splits"].values()), remarks({"unknown_share": unknown})
    if not used:
        problems.append(f"none of its {reasons.total():,} records can be used. {USE_A_READER}")
    elif too_many := Tolerance().rejects_problem(reasons, used, source.own):
        warnings.append(f"a study would stop at this: {too_many}")
    for warning in warnings:
        warn(warning)
    return found | {
        "records": used + reasons.total(),
        "unknown_share": unknown,
        "texts": used,
        "rejected": reasons.total(),
        "first_text": next((example["text"] for example in found["examples"]), None),
        "images_read": not reading.text_only,
        "reasons": dict(+reasons),
        "rejects": rejects,
        "problems": problems,
    }
