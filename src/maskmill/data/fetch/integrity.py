"""Check that a file is complete, and that it is the one that was published or downloaded."""

from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.files import checksum, is_invalid_json, read_json, write_json
from maskmill.data.fetch.locations import UNCHECKED
from maskmill.data.readers.archives import Archive, is_archive
from maskmill.data.readers.documents import ARCHIVE_ERRORS, Document, is_web_page
from maskmill.data.sources.base import File


def record_path(path: Path) -> Path:
    """Return the file that records the origin, size and checksum of the download at `path`."""
    return path.with_name(f"{path.name}.fetched.json")


def write_record(path: Path, content: Path, origin: str) -> None:
    """Write the record for the file `content`, which is about to be renamed to `path`.

    The record lets `verify` check the file later, also on another machine.
    """
    record = {"from": origin, "bytes": content.stat().st_size, "sha256": checksum(content)}
    write_json(record_path(path), "download", record)


def is_published(file: File, path: Path) -> bool:
    """Return whether `path` has the checksum and, if known, the size published for `file`."""
    assert file.checksum
    algorithm, _, digest = file.checksum.partition(":")
    return file.size in (None, path.stat().st_size) and checksum(path, algorithm) == digest


def is_unofficial(file: File, path: Path) -> bool:
    """Return whether `path` is a file with the published name, but not the published checksum."""
    has_the_name = path.name == file.names[0] and path.is_file()
    return bool(file.checksum) and has_the_name and not is_published(file, path)


def unofficial_problem(source: str, path: Path) -> str:
    """Return the message that refuses such a file of the source of this name."""
    return (
        f"{path} does not have the published checksum, so it is damaged or another version, and "
        "its scores would not be comparable. Remove it, to have it downloaded. To use it anyway, "
        f'add `{source}: "{path.parent}{UNCHECKED}"` to `mirrors`.'
    )


def describe_damage(path: Path, server_marked_end: bool) -> str | None:
    """Return why `path` may not be a complete file of the type that its name says, or None.

    server_marked_end: the server said where the file ends, so a cut would have been noticed.
    """
    import ijson

    document = Document(str(path), lambda: path.open("rb"))
    start = document.start()
    if not start:
        return "it is empty"
    if is_web_page(start):
        return "it is a web page"
    try:
        if is_archive(path):
            Archive(path).verify_checksums()
        elif path.suffix in (".json", ".jsonl"):
            with path.open("rb") as file:
                for _ in ijson.basic_parse(file, multiple_values=True, use_float=True):
                    pass
        elif b"\t" not in document.start(1 << 16):
            return "it is not tab-separated text"
    except (InputError, ijson.JSONError, UnicodeError, *ARCHIVE_ERRORS):
        return "it is cut off or damaged"
    if not server_marked_end and not is_archive(path):
        return "the server gave no length, so it may be cut off"
    return None


def differs(path: Path, size: int, sha256: str, quick: bool = False) -> str | None:
    """Return how `path` differs from a file of `size` bytes with this checksum, or None.

    quick: compare only the size.
    """
    if not path.is_file():
        return "it is missing"
    actual_size = path.stat().st_size
    if actual_size != size:
        return f"it has {actual_size:,} bytes, and had {size:,} when it was fetched"
    if not quick and checksum(path) != sha256:
        return "its content has changed since the fetch"
    return None


def verify(path: Path, quick: bool = False) -> str | None:
    """Return how `path` differs from its record, or None. The record must exist."""
    record = read_json(record_path(path), "download")
    return differs(path, record["bytes"], record["sha256"], quick)


def is_cut(path: Path) -> bool:
    """Return whether `path` has a readable record, and another size than that record says."""
    has_record = path.is_file() and record_path(path).exists()
    return has_record and not is_invalid_json(record_path(path)) and bool(verify(path, quick=True))
