"""Telling a file's format from what it holds, and opening it as a table."""

import itertools
import json
from pathlib import Path

from maskmill.data.readers import bundles, layouts, tabular
from maskmill.data.readers.archives import TAR_SUFFIXES, Archive, is_archive, is_image, outer_file
from maskmill.data.readers.documents import Document
from maskmill.data.readers.rows import Table
from maskmill.data.readers.tabular import Wanted
from maskmill.errors import InputError, suggest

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
FORMATS = (*_DELIMITED, "jsonl", "json", "parquet", "webdataset", "folder", "vqa", *_LAYOUTS)
# The first of these places in a JSON file tells its layout.
_SIGNS = {
    "images.item.sentences": "karpathy",
    "annotations.item.caption": "coco",
    "annotations.item.multiple_choice_answer": "vqa",
    "questions.item.question_id": "vqa",
    "item.regions": "visual_genome",
    "image_urls": "sbu",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".token", ".txt")


def _json_lines_format(document: Document) -> str | None:
    with document.text() as text:
        head = [line for line in text.read(1 << 20).split("\n") if line.strip()]
    try:
        first = json.loads(head[0])
    except (ValueError, RecursionError):
        if head[0].lstrip().startswith("["):
            return None
        return "jsonl" if document.name.lower().endswith((".jsonl", ".ndjson")) else None
    if not isinstance(first, dict):
        return None
    if {"identifier", "left_url"} <= first.keys():
        return "nlvr2"
    if {"caption_0", "caption_1", "image_0", "image_1"} <= first.keys():
        return "winoground"
    flat = tabular.known_columns(list(first), {}) == 2 and "image_urls" not in first
    return "jsonl" if len(head) > 1 or flat or document.name.endswith("l") else None


def _json_layout(document: Document) -> tuple[str, str | None]:
    """The layout, and for plain records the key above them (None where keys are image names)."""
    lists = []
    for prefix, event, value in document.json("parse"):
        if prefix in _SIGNS:
            return _SIGNS[prefix], ""
        if (prefix, event) == ("item", "end_map"):
            break
        if (prefix, event) == ("", "map_key") and is_image(value):
            return "json", None
        if event == "start_map" and prefix.count(".") == 1 and prefix.endswith(".item"):
            lists += [prefix[:-5]] * (prefix[:-5] not in lists)
    if len(lists) > 1:
        raise InputError(
            f"{document.name}: has the lists {' and '.join(lists)}, and no caption in COCO's or "
            "Karpathy's layout. Use a captions file, or save one list of records."
        )
    return "json", "".join(lists)


def _vqa(document: Document, path: Path) -> Table:
    """Questions and answers come in two files, whose names differ in these parts."""
    names = [path.name.replace("_annotations", "_questions"), ""]
    names[0] = names[0].replace("v2_mscoco", "v2_OpenEnded_mscoco")
    names[1] = names[0].replace("_OpenEnded", "").replace("_questions", "_annotations")
    if is_archive(path) or names[0] == names[1]:
        return Table("vqa", layouts.vqa(document, None))
    questions, answers = (path.with_name(name) for name in names)
    if not questions.exists():
        raise InputError(f"{path}: holds answers alone. Put {questions.name} beside it.")
    given = Document.at(answers) if answers.exists() else None
    roles = frozenset({"image", "text", *["answer"] * bool(given)})
    return Table("vqa", layouts.vqa(Document.at(questions), given), roles)


def _document(document: Document, path: Path, format_: str | None, wanted: Wanted) -> Table:
    if document.start(4) in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{document.name}: a workbook or an archive. Save the sheet as CSV.")
    with document.text() as text:
        opening = text.read(4096).lstrip()[:1]
    if not opening:
        raise InputError(f"{document.name}: the file is empty. Check that it is the right one.")
    if opening in "`/#" and document.name.lower().endswith((".json", ".jsonl")):
        raise InputError(f"{document.name}, line 1: JSON has no comments or fences. Remove them.")
    is_json = opening in "[{" and not document.name.lower().endswith((".csv", ".tsv"))
    if format_ in _DELIMITED or not (format_ or is_json):
        return tabular.delimited(document, wanted)
    format_, under = format_ or _json_lines_format(document), None
    if format_ in (None, "json"):
        format_, under = _json_layout(document)
    if format_ == "jsonl":
        return tabular.json_records(format_, document, document.json_lines(), wanted)
    if format_ == "json" and under is None:
        return Table(format_, layouts.by_image(document))
    if format_ == "json":
        return tabular.json_records(format_, document, document.records(under or ""), wanted)
    if format_ == "vqa":
        return _vqa(document, path)
    if format_ not in _LAYOUTS:
        raise InputError(f"{document.name}: this is one text file, and not in {format_} format.")
    read, roles = _LAYOUTS[format_]
    return Table(format_, read(document), frozenset({"image", "text", *roles}))


def _parquet(paths: list[Path], wanted: Wanted) -> Table:
    from maskmill.data.readers.parquet import parquet

    return parquet(paths, wanted)


def _collection(path: Path, format_: str | None, wanted: Wanted) -> Table:
    if format_ in (None, "webdataset") and path.is_dir() and (shards := bundles.shards_in(path)):
        return bundles.webdataset(path, shards)
    archive = Archive(path)
    stems = (stem for name in filter(is_image, archive) for stem in (name.rpartition(".")[0], name))
    sidecars = (stem + suffix for stem in stems for suffix in (".txt", ".TXT", ".json"))
    is_tar = path.name.lower().endswith(TAR_SUFFIXES)
    if format_ in ("folder", "webdataset") or (not format_ and any(n in archive for n in sidecars)):
        if format_ == "webdataset" and not is_tar:
            raise InputError(f"{path}: holds no .tar file. Name the folder with the shards.")
        as_shard = is_tar and format_ != "folder"
        return bundles.webdataset(path, [path]) if as_shard else bundles.folder(archive)
    if path.is_dir() and (parts := [path / n for n in archive if n.endswith(".parquet")]):
        return _parquet(parts, wanted)
    names = (name for name in archive if name.lower().endswith(_TABLE_SUFFIXES))
    tables = list(itertools.islice((name for name in names if "readme" not in name.lower()), 12))
    if len(tables) == 1:
        return _document(archive.document(tables[0]), path, format_, wanted)
    if tables:
        raise InputError(
            f"{path}: holds several tables ({', '.join(tables)}). Name one, as {path / tables[0]}."
        )
    raise InputError(
        f"{path}: holds no table, no .tar shard, and no image with a .txt file of its name. "
        "Name the file with the texts, and give this as its images."
    )


def open_table(path: Path, format_: str | None = None, wanted: Wanted | None = None) -> Table:
    wanted, outer = wanted or Wanted(), outer_file(path)
    if format_ and format_ not in FORMATS:
        raise InputError(f"{format_!r} is not a format. {suggest(format_, FORMATS)}")
    if not outer.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if outer != path:
        member = Archive(outer).document(path.relative_to(outer).as_posix())
        return _document(member, outer, format_, wanted)
    if is_archive(path):
        return _collection(path, format_, wanted)
    if format_ == "parquet" or path.suffix == ".parquet" or Document.at(path).start(4) == b"PAR1":
        return _parquet([path], wanted)
    return _document(Document.at(path), path, format_, wanted)
