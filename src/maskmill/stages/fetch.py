"""Downloading one file of a source."""

from pathlib import Path

from maskmill.data.download import download
from maskmill.data.sources import SOURCES
from maskmill.errors import InputError, suggest


def fetch_file(path: Path) -> None:
    """The file's name says what to download."""
    known = {f.names[0]: f for source in SOURCES.values() for f in source.files.values() if f.url}
    if path.name not in known:
        raise InputError(f"{path}: no source has such a file. {suggest(path.name, known)}")
    if not path.exists():
        download(known[path.name], path)
