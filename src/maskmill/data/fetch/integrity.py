"""Is a file whole, and is it the one that was published or fetched?"""

from pathlib import Path

from maskmill.data.readers.archives import Archive, is_archive
from maskmill.data.readers.documents import DAMAGED, Document, is_web_page
from maskmill.data.sources.base import File
from maskmill.errors import InputError
from maskmill.files import checksum, is_cut_json, read_json, write_json


def record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.fetched.json")


def write_record(path: Path, content: Path, origin: str) -> None:
    """Note beside `path` what it is about to hold, so that a copy of it can be verified."""
    facts = {"from": origin, "bytes": content.stat().st_size, "sha256": checksum(content)}
    write_json(record_path(path), "download", facts)


def is_published(file: File, path: Path) -> bool:
    assert file.checksum
    algorithm, _, digest = file.checksum.partition(":")
    return file.size in (None, path.stat().st_size) and checksum(path, algorithm) == digest


def damage(path: Path, framed: bool) -> str | None:
    """Why `path` cannot be a whole file of the kind that its name says, if it cannot.

    framed: the server marked where the file ends, so a cut would have been noticed.
    """
    import ijson

    document = Document(str(path), lambda: path.open("rb"))
    if not (start := document.start()):
        return "it is empty"
    if is_web_page(start):
        return "it is a web page"
    try:
        if is_archive(path):
            Archive(path).read_through()
        elif path.suffix in (".json", ".jsonl"):
            with path.open("rb") as file:
                for _ in ijson.basic_parse(file, multiple_values=True, use_float=True):
                    pass
        elif b"\t" not in document.start(1 << 16):
            return "it is not tab-separated text"
    except (InputError, ijson.JSONError, UnicodeError, *DAMAGED):
        return "it is cut off or damaged"
    if not framed and not is_archive(path):
        return "the server gave no length, so it may be cut off"
    return None


def differs(path: Path, size: int, sha256: str, quick: bool = False) -> str | None:
    if not path.is_file():
        return "it is missing"
    if (found := path.stat().st_size) != size:
        return f"it has {found:,} bytes, and had {size:,} when it was fetched"
    return None if quick or checksum(path) == sha256 else "its content has changed since the fetch"


def verify(path: Path, quick: bool = False) -> str | None:
    """How `path` differs from its record, which it must have."""
    record = read_json(record_path(path), "download")
    return differs(path, record["bytes"], record["sha256"], quick)


def is_cut(path: Path) -> bool:
    """Has a fetched file another size than its record says?"""
    is_recorded = path.is_file() and record_path(path).exists()
    return is_recorded and not is_cut_json(record_path(path)) and bool(verify(path, quick=True))
