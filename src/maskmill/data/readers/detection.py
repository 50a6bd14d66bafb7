"""Telling a file's format from what it holds, and opening it as a table."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from maskmill.data.readers import folders, layouts, shards, tabular
from maskmill.data.readers.archives import TAR_SUFFIXES, Archive, is_archive, is_image, outer_file
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import USE_A_READER, Table, splits_of, suffixes_found
from maskmill.data.readers.tabular import Wanted
from maskmill.errors import InputError, suggest
from maskmill.parsing import parse_json

# Each layout with the roles that it has besides image and text.
_LAYOUTS = {
    "coco": (layouts.coco, ()),
    "karpathy": (layouts.karpathy, ("split",)),
    "visual_genome": (layouts.visual_genome, ()),
    "sbu": (layouts.sbu, ()),
    "nlvr2": (layouts.nlvr2, ("image2", "label")),
    "winoground": (layouts.winoground, ("image2",)),
}
_DELIMITED = ("csv", "tsv", "url_list", "flickr_token")
_SHARDS = ("webdataset", shards.BY_LINES)
FORMATS = (*_DELIMITED, "jsonl", "json", "parquet", *_SHARDS, "folder", "vqa", *_LAYOUTS)
# The first of these places in a JSON file tells its layout.
_SIGNS = {
    "images.item.sentences": "karpathy",
    "annotations.item.caption": "coco",
    "annotations.item.multiple_choice_answer": "vqa",
    "questions.item.question_id": "vqa",
    "item.regions": "visual_genome",
    "image_urls": "sbu",
}
_ID = re.compile(r"\d")
_MOST_SECTIONS = 100  # An object with more keys than this is keyed by id.
_HOLDERS = ("data", "annotations", "records", "items", "samples")  # of such an object
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".token", ".txt")


def _json_lines_format(document: Document) -> str | None:
    with document.text() as text:
        head = [line for line in text.read(1 << 20).split("\n") if line.strip()]
    try:
        first = parse_json(head[0], document.name)
    except InputError:
        if head[0].lstrip().startswith("["):
            return None
        return "jsonl" if document.name.lower().endswith((".jsonl", ".ndjson")) else None
    if not isinstance(first, dict):
        return None
    if {"identifier", "left_url"} <= first.keys():
        return "nlvr2"
    if {"caption_0", "caption_1", "image_0", "image_1"} <= first.keys():
        return "winoground"
    has_one_image = any(not isinstance(value, dict | list) for value in first.values())
    flat = tabular.known_columns(list(first), {}) == 2 and has_one_image
    return "jsonl" if len(head) > 1 or flat or document.name.endswith("l") else None


def _json_layout(document: Document, wanted: Wanted) -> tuple[str, str]:
    """Return the layout, and for records the key that they are under."""
    lists, keys, kinds = dict[str, None](), list[str](), dict[str, None]()
    for prefix, event, value in document.json("parse"):
        if prefix in _SIGNS:
            return _SIGNS[prefix], ""
        if (prefix, event) == ("", "start_array"):
            kinds = {"list": None}
        if (prefix, event) == ("item", "end_map") and "list" in kinds:
            break
        if (prefix, event) == ("", "map_key"):
            keys.append(value)
            if len(keys) > _MOST_SECTIONS:
                break
        elif keys and event == "start_map" and prefix in (keys[-1], f"{keys[-1]}.item"):
            kinds["records"] = None
            lists |= {keys[-1]: None} if prefix != keys[-1] else {}
    if "list" in kinds:
        return "json", ""
    if tabular.known_columns(keys, wanted.named) == 2:
        return "by_column", ""
    if (keys and all(_ID.search(key) or is_image(key) for key in keys)) or len(
        keys
    ) > _MOST_SECTIONS:
        return "by_id" if kinds else "by_image", ""
    if len(lists) > 1:
        raise InputError(
            f"{document.name}: has the lists {' and '.join(lists)}, and no caption in COCO's or "
            f"Karpathy's layout. Use a captions file, or save one list of records. {USE_A_READER}"
        )
    if lists:
        return "json", "".join(lists)
    holders = [key for key in keys if key.lower() in _HOLDERS]
    return "by_id" if kinds else "by_image", "".join(holders[:1])


def _vqa(document: Document, path: Path, encoding: str | None) -> Table:
    """Questions and answers come in two files, whose names differ in these parts."""
    names = [path.name.replace("_annotations", "_questions"), ""]
    names[0] = names[0].replace("v2_mscoco", "v2_OpenEnded_mscoco")
    names[1] = names[0].replace("_OpenEnded", "").replace("_questions", "_annotations")
    if is_archive(path) or names[0] == names[1]:
        return Table("vqa", layouts.vqa(document, None))
    questions, answers = (path.with_name(name) for name in names)
    if not questions.exists():
        raise InputError(f"{path}: holds answers alone. Put {questions.name} beside it.")
    given = Document.at(answers, encoding) if answers.exists() else None
    roles = frozenset({"image", "text", *["answer"] * bool(given)})
    return Table("vqa", layouts.vqa(Document.at(questions, encoding), given), roles)


def _document(document: Document, path: Path, format_: str | None, wanted: Wanted) -> Table:
    if document.start(4) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{document.name}: a workbook or an archive. Save the sheet as CSV. {USE_A_READER}"
        )
    with document.text() as text:
        opening = text.read(4096).lstrip()[:1]
    if not opening:
        raise InputError(f"{document.name}: the file is empty. Check that it is the right one.")
    if opening in "`/#" and document.name.lower().endswith((".json", ".jsonl")):
        raise InputError(f"{document.name}, line 1: JSON has no comments or fences. Remove them.")
    is_json = opening in "[{" and not document.name.lower().endswith((".csv", ".tsv"))
    if format_ == "flickr_token" and not tabular.has_header(document, wanted):
        return tabular.token_file(document)
    if format_ in _DELIMITED or not (format_ or is_json):
        return tabular.delimited(document, wanted)
    format_, under = format_ or _json_lines_format(document), ""
    if format_ in (None, "json"):
        format_, under = _json_layout(document, wanted)
    if format_ == "jsonl":
        return tabular.from_records(format_, document.name, document.json_lines(), wanted)
    if format_ == "by_image":
        return Table("json", layouts.by_image(document))
    if format_ in ("json", "by_id", "by_column"):
        records = {
            "json": document.records(under),
            "by_id": layouts.by_id(document, under),
            "by_column": layouts.by_column(document),
        }
        return tabular.from_records("json", document.name, records[format_], wanted)
    if format_ == "vqa":
        return _vqa(document, path, wanted.encoding)
    if format_ not in _LAYOUTS:
        raise InputError(f"{document.name}: this is one text file, and not in {format_} format.")
    read, roles = _LAYOUTS[format_]
    return Table(format_, read(document), frozenset({"image", "text", *roles}))


def _parquet(paths: list[Path], wanted: Wanted, splits: Sequence[str] = ()) -> Table:
    from maskmill.data.readers.parquet import parquet

    return parquet(paths, wanted, splits)


def _member(archive: Archive, name: str, format_: str | None, wanted: Wanted) -> Table:
    if name.lower().endswith(".parquet") and archive.path.is_dir():
        return _parquet([archive.path / name], wanted)
    return _document(archive.document(name, wanted.encoding), archive.path, format_, wanted)


def _collection(path: Path, format_: str | None, wanted: Wanted) -> Table:
    if format_ in (None, *_SHARDS) and path.is_dir() and (found := shards.shards_in(path)):
        return shards.webdataset(path, found, format_, wanted)
    archive, is_tar = Archive(path), path.name.lower().endswith(TAR_SUFFIXES)
    if is_tar and (format_ in _SHARDS or (not format_ and shards.has_samples(archive, wanted))):
        return shards.webdataset(path, [path], format_, wanted)
    if format_ in _SHARDS:
        raise InputError(f"{path}: holds no .tar file. Name the folder with the shards.")
    if format_ == "folder" or (not format_ and folders.has_sidecars(archive)):
        return folders.with_sidecars(archive, wanted.encoding)
    if described := folders.metadata_files(archive):
        return folders.image_folder(
            archive, described, lambda name: _member(archive, name, format_, wanted)
        )
    if path.is_dir() and (parts := [name for name in archive if name.endswith(".parquet")]):
        return _parquet([path / name for name in parts], wanted, [*splits_of(parts).values()])
    names = (name for name in archive if name.lower().endswith(_TABLE_SUFFIXES))
    tables = list(itertools.islice((name for name in names if "readme" not in name.lower()), 12))
    if len(tables) == 1:
        return _member(archive, tables[0], format_, wanted)
    held = suffixes_found(Path(name).suffix[1:] for name in archive)
    if tables:
        raise InputError(
            f"{path}: holds several tables ({', '.join(tables)}). Name one, as {path / tables[0]}. "
            f"In all it holds {held}. {USE_A_READER}"
        )
    raise InputError(
        f"{path}: holds no table, no .tar shard, and no image with a .txt file of its name, but "
        f"{held}. Name the file with the texts, and give this as its images. {USE_A_READER}"
    )


def open_table(path: Path, format_: str | None = None, wanted: Wanted | None = None) -> Table:
    wanted, outer = wanted or Wanted(), outer_file(path)
    if format_ and format_ not in FORMATS:
        raise InputError(f"{format_!r} is not a format. {suggest(format_, FORMATS)}")
    if not outer.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if outer != path:
        member = Archive(outer).document(path.relative_to(outer).as_posix(), wanted.encoding)
        return _document(member, outer, format_, wanted)
    if is_archive(path):
        return _collection(path, format_, wanted)
    if format_ == "parquet" or path.suffix == ".parquet" or Document.at(path).start(4) == b"PAR1":
        return _parquet([path], wanted)
    return _document(Document.at(path, wanted.encoding), path, format_, wanted)
