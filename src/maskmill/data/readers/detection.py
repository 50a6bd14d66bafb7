"""Detect the format of a file or folder from its content, and open it as a table."""

import re
from functools import partial
from pathlib import Path

from maskmill.core.errors import InputError, suggest
from maskmill.core.parsing import parse_json
from maskmill.data.readers import delimited, folders, layouts, parquet, shards
from maskmill.data.readers.archives import TAR_SUFFIXES, Archive, is_archive, is_image, outer_file
from maskmill.data.readers.columns import (
    Wanted,
    from_records,
    with_named_columns,
)
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import USE_A_READER, Table, describe_suffixes
from maskmill.data.readers.splits import splits_of

# Each layout's reader, and the roles that its rows have besides image and text.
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
FORMATS = (*_DELIMITED, "jsonl", "json", "parquet", "arrow", *_SHARDS, "folder", "vqa", *_LAYOUTS)
# The first of these prefixes to occur in a JSON file gives its layout. In ijson's prefixes,
# `item` stands for any element of a list.
_LAYOUT_OF_PREFIX = {
    "images.item.sentences": "karpathy",
    "annotations.item.caption": "coco",
    "annotations.item.multiple_choice_answer": "vqa",
    "questions.item.question_id": "vqa",
    "item.regions": "visual_genome",
    "image_urls": "sbu",
}
_CACHE_FILE = re.compile(r"(^|/)cache-[0-9a-f]+[^/]*\.arrow$")
_README = re.compile("readme", re.IGNORECASE)
_DIGIT = re.compile(r"\d")
_MAX_SECTIONS = 100  # A JSON object with more keys than this is taken to be keyed by id.
# A file may keep such an object under one of these keys.
_CONTAINER_KEYS = ("data", "annotations", "records", "items", "samples")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".token", ".txt")
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # the first bytes of .xlsx or .zip; .xls


def _json_lines_format(document: Document) -> str | None:
    """Return "jsonl", "nlvr2" or "winoground" for a file of one object per line, or else None."""
    with document.text() as text:
        top_lines = [line for line in text.read(1 << 20).split("\n") if line.strip()]
    try:
        first = parse_json(top_lines[0], document.name)
    except InputError:
        if top_lines[0].lstrip().startswith("[") or top_lines[0].strip() == "{":
            return None
        return "jsonl" if document.name.lower().endswith((".jsonl", ".ndjson")) else None
    if not isinstance(first, dict):
        return None
    if {"identifier", "left_url"} <= first.keys():
        return "nlvr2"
    if {"caption_0", "caption_1", "image_0", "image_1"} <= first.keys():
        return "winoground"
    # A lone line is either one record or a whole JSON file. Whole columns would all be nested.
    has_scalar = any(not isinstance(value, dict | list) for value in first.values())
    is_one_record = Wanted().count_basic(list(first)) == 2 and has_scalar
    if len(top_lines) > 1 or is_one_record or document.name.endswith("l"):  # as .jsonl does
        return "jsonl"
    return None


def _json_layout(document: Document, wanted: Wanted) -> tuple[str, str]:
    """Return a JSON file's layout, and the top-level key that its records are under, or "".

    The layout is "json" for a list of records, "sequence" for records one after another, or else
    the name of a function in `layouts`.
    """
    is_list = False
    top_keys: list[str] = []
    has_objects = False  # Some top-level key holds an object, or a list with objects.
    keys_of_lists: dict[str, None] = {}  # the top-level keys that hold lists with objects
    lists_images = False  # Some top-level key holds a list of images' names.
    for prefix, event, value in document.json("parse", several=True):
        if prefix in _LAYOUT_OF_PREFIX and not (prefix == "image_urls" and wanted.named):
            return _LAYOUT_OF_PREFIX[prefix], ""
        if (prefix, event) == ("", "start_map") and top_keys:
            return "sequence", ""
        if event == "string" and top_keys and prefix == f"{top_keys[-1]}.item":
            lists_images |= is_image(value)
        if (prefix, event) == ("", "start_array"):
            is_list = True
        if (prefix, event) == ("item", "end_map") and is_list:
            break  # The first record has ended, and showed no published layout.
        if (prefix, event) == ("", "map_key"):
            top_keys.append(value)
            if len(top_keys) > _MAX_SECTIONS:
                break
        elif top_keys and event == "start_map":
            if prefix == top_keys[-1]:
                has_objects = True
            elif prefix == f"{top_keys[-1]}.item":
                has_objects = True
                keys_of_lists[top_keys[-1]] = None

    if is_list:
        return "json", ""
    if {"images", "annotations"} <= keys_of_lists.keys() and "text" in wanted.named:
        return "coco", ""
    if not keys_of_lists and (lists_images or wanted.count_basic(top_keys) == 2):
        return "by_column", ""
    keyed_layout = "by_id" if has_objects else "by_image"
    keys_are_ids = bool(top_keys) and all(_DIGIT.search(key) or is_image(key) for key in top_keys)
    if keys_are_ids or len(top_keys) > _MAX_SECTIONS:
        return keyed_layout, ""
    if len(keys_of_lists) > 1:
        raise InputError(
            f"{document.name}: the file has the lists {' and '.join(keys_of_lists)}, and no "
            "caption in COCO's or Karpathy's layout. Use a captions file, or save one list of "
            f"records. {USE_A_READER}"
        )
    if keys_of_lists:
        return "json", next(iter(keys_of_lists))
    return keyed_layout, next((key for key in top_keys if key.lower() in _CONTAINER_KEYS), "")


def _open_vqa(document: Document, path: Path, encoding: str | None) -> Table:
    """Open VQA's questions and, if their file is there, its answers. `path` may be either file."""
    questions_name = path.name.replace("_annotations", "_questions")
    questions_name = questions_name.replace("v2_mscoco", "v2_OpenEnded_mscoco")
    answers_name = questions_name.replace("_OpenEnded", "").replace("_questions", "_annotations")
    if is_archive(path) or questions_name == answers_name:
        return Table("vqa", layouts.vqa(document, None))
    questions_path = path.with_name(questions_name)
    answers_path = path.with_name(answers_name)
    if not questions_path.exists():
        raise InputError(
            f"{path}: this file holds only answers. Put {questions_path.name} beside it."
        )
    roles = {"image", "text"}
    answers = None
    if answers_path.exists():
        answers = Document.at(answers_path, encoding)
        roles.add("answer")
    questions = Document.at(questions_path, encoding)
    return Table("vqa", layouts.vqa(questions, answers), frozenset(roles))


def _open_document(document: Document, path: Path, format_: str | None, wanted: Wanted) -> Table:
    """Open one text file. `path` is that file, or the archive or folder that holds it."""
    if document.start(4) in _WORKBOOK_SIGNATURES:
        raise InputError(
            f"{document.name}: this is a workbook or an archive. Save the sheet as CSV. "
            f"{USE_A_READER}"
        )
    with document.text() as text:
        first_character = text.read(4096).lstrip()[:1]
    if not first_character:
        raise InputError(f"{document.name}: the file is empty. Check that it is the right one.")
    if first_character in "`/#" and document.name.lower().endswith((".json", ".jsonl")):
        raise InputError(f"{document.name}, line 1: JSON has no comments or fences. Remove them.")
    is_json = first_character in "[{" and not document.name.lower().endswith((".csv", ".tsv"))
    if format_ == "flickr_token" and not delimited.has_header(document, wanted):
        return with_named_columns(
            delimited.open_token_file(document, wanted), wanted, document.name
        )
    if format_ in _DELIMITED or not (format_ or is_json):
        return delimited.open_delimited(document, wanted)

    format_ = format_ or _json_lines_format(document)
    records_key = ""
    if format_ in (None, "json"):
        format_, records_key = _json_layout(document, wanted)
    # These are generators, so only the chosen one reads the file.
    records = {
        "jsonl": document.json_lines(),
        "json": document.records(records_key),
        "sequence": document.json_sequence(),
        "by_id": layouts.by_id(document, records_key),
        "by_column": layouts.by_column(document),
    }
    if format_ in records:
        shown = "jsonl" if format_ == "jsonl" else "json"
        return from_records(shown, document.name, records[format_], wanted)
    if format_ == "by_image":
        table = Table("json", layouts.by_image(document))
    elif format_ == "vqa":
        table = _open_vqa(document, path, wanted.encoding)
    elif format_ in _LAYOUTS:
        read, roles = _LAYOUTS[format_]
        table = Table(format_, read(document), frozenset({"image", "text", *roles}))
    else:
        raise InputError(f"{document.name}: this is one text file, and not in {format_} format.")
    return with_named_columns(table, wanted, document.name)


def _open_member(archive: Archive, format_: str | None, wanted: Wanted, name: str) -> Table:
    if name.lower().endswith(".parquet") and archive.path.is_dir():
        return parquet.open_parquet([archive.path / name], wanted)
    return _open_document(archive.document(name, wanted.encoding), archive.path, format_, wanted)


def _open_archive(path: Path, format_: str | None, wanted: Wanted) -> Table:
    """Open a folder, zip or tar.

    The layouts are tried in this order: webdataset shards, images with .txt files, images with
    metadata files, Parquet or Arrow files, and one table. Choices may lie in several tables, and
    classes in a folder each.
    """
    has_classes = wanted.required[1] == "label"
    if format_ in (None, *_SHARDS) and path.is_dir():
        shard_paths = shards.shards_in(path)
        if shard_paths:
            return shards.open_webdataset(path, shard_paths, format_, wanted)
    archive = Archive(path)
    is_tar = path.name.lower().endswith(TAR_SUFFIXES)
    if is_tar and (format_ in _SHARDS or (not format_ and shards.has_samples(archive, wanted))):
        return shards.open_webdataset(path, [path], format_, wanted)
    if format_ in _SHARDS:
        raise InputError(f"{path}: holds no .tar file. Name the folder with the shards.")

    if has_classes and format_ == "folder":
        return folders.open_by_class(archive, wanted)
    if format_ == "folder" or (not (format_ or has_classes) and folders.has_sidecars(archive)):
        return with_named_columns(
            folders.open_with_sidecars(archive, wanted.encoding), wanted, path
        )
    open_member = partial(_open_member, archive, format_, wanted)
    if metadata_names := folders.metadata_files(archive):
        return folders.open_with_metadata(archive, metadata_names, open_member)
    if path.is_dir():
        # Hugging Face's `datasets` keeps the results of its own steps beside a saved data set.
        names = [n for n in archive if n.endswith(parquet.SUFFIXES) and not _CACHE_FILE.search(n)]
        if names:
            splits = splits_of(names, path, wanted.accept)
            paths = [path / name for name in names]
            return parquet.open_parquet(paths, wanted, [splits[n] for n in names if splits])

    tables = [n for n in archive if n.lower().endswith(_TABLE_SUFFIXES) and not _README.search(n)]
    if has_classes or "wrong" in wanted.required:  # A .txt beside those is a note, or a list.
        tables = [name for name in tables if not name.lower().endswith(".txt")]
    if has_classes and not tables:
        return folders.open_by_class(archive, wanted)
    if "wrong" in wanted.required and tables:
        return folders.open_by_group(archive, tables, open_member, wanted)
    if len(tables) == 1:
        return open_member(tables[0])
    contents = describe_suffixes(Path(name).suffix[1:] for name in archive)
    if tables:
        raise InputError(
            f"{path}: holds several tables ({', '.join(tables[:12])}). Name one, as "
            f"{path / tables[0]}. In all it holds {contents}. {USE_A_READER}"
        )
    raise InputError(
        f"{path}: holds no table, no .tar shard, and no image with a .txt file of its name. It "
        f"holds {contents}. Name the file with the texts, and give this path as its images. "
        f"{USE_A_READER}"
    )


def open_table(path: Path, format_: str | None = None, wanted: Wanted | None = None) -> Table:
    """Open a file, a folder, an archive, or a member given as captions.zip/train.csv.

    format_: one of FORMATS, or None to detect it.
    wanted: the columns to look for, and the encoding. By default only image and text are required.
    """
    wanted = wanted or Wanted()
    outer = outer_file(path)
    if format_ and format_ not in FORMATS:
        raise InputError(f"{format_!r} is not a format. {suggest(format_, FORMATS)}")
    if not outer.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if outer != path:
        member = Archive(outer).document(path.relative_to(outer).as_posix(), wanted.encoding)
        return _open_document(member, outer, format_, wanted)
    if is_archive(path):
        return _open_archive(path, format_, wanted)
    is_columnar = format_ in ("parquet", "arrow") or path.suffix in parquet.SUFFIXES
    if is_columnar or Document.at(path).start(4) in parquet.SIGNATURES:
        return parquet.open_parquet([path], wanted)
    return _open_document(Document.at(path, wanted.encoding), path, format_, wanted)
