"""What every data source declares and yields."""

import io
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from maskmill.errors import InputError
from maskmill.files import decode, parse_json

Kind = Literal["captions", "questions", "statements"]
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


@dataclass(frozen=True)
class Picture:
    key: str
    read: Callable[[], bytes]


@dataclass(frozen=True)
class Example:
    id: str
    split: str
    text: str
    pictures: tuple[Picture, ...]
    # Questions: every answer given, and the one that counts towards the answer classes.
    answers: tuple[str, ...] = ()
    consensus: str = ""
    # Statements: 1 if true, and the group whose members must all be right to be consistent.
    label: int = -1
    group: str = ""


@dataclass(frozen=True)
class File:
    """One input. It may go by several names; a folder can stand in for an archive."""

    names: tuple[str, ...]
    url: str | None = None
    md5: str | None = None
    # The source whose folder holds the file, if that is not the one that reads it.
    home: str | None = None


@dataclass(frozen=True)
class Reading:
    """What a reader is given. It adds what it leaves out to `skipped`, by reason."""

    paths: dict[str, Path]
    sizes: dict[str, int]
    skipped: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Source:
    kind: Kind
    read: Callable[[Reading], Iterator[Example]]
    splits: tuple[str, ...]
    train_splits: tuple[str, ...] = ("train",)
    files: dict[str, File] = field(default_factory=dict)
    obtain: str = ""  # where to get the files that have no URL
    sizes: dict[str, int] = field(default_factory=dict)  # what a study may set, with defaults
    pictures: int = 1
    generated: bool = False


def find_file(data: Path, source: str, file: File) -> Path:
    """Where `file` is, in `data`/`source` or in `data` itself; if nowhere, where it belongs."""
    folder = data / (file.home or source)
    places = [parent / name for parent in (folder, data) for name in file.names]
    return next((place for place in places if place.exists()), places[0])


class Archive:
    """The files in a zip, a tar or a folder, by base name. Nothing is unpacked to disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        members: dict[str, Callable[[], bytes]]
        if path.is_dir():
            members = {p.relative_to(path).as_posix(): p.read_bytes for p in path.rglob("*.*")}
        elif path.suffix == ".tar":
            tar = self._guard(tarfile.open, path)
            files = [member for member in self._guard(tar.getmembers) if member.isfile()]
            members = {m.name: partial(_read_member, tar, m) for m in files}
        else:
            zipped = self._guard(zipfile.ZipFile, path)
            members = {name: partial(zipped.read, name) for name in zipped.namelist()}
        self._members = {
            PurePosixPath(name).name: read
            for name, read in sorted(members.items(), key=lambda item: item[0])
            if "__MACOSX" not in name and not PurePosixPath(name).name.startswith("._")
        }

    def _guard(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error) as error:
            raise InputError(
                f"{self.path}: not a readable archive ({str(error).splitlines()[0]}). It may be "
                "cut off, or an error page: remove it and get it again."
            ) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def read(self, name: str) -> bytes:
        return self._guard(self._members[name])

    def text(self, name: str) -> str:
        if name not in self:
            raise InputError(f"{self.path}: holds no {name}. Check that it is the right file.")
        return decode(self.read(name), f"{self.path}: {name}")

    def json(self, name: str) -> Any:
        return parse_json(self.text(name), f"{self.path}: {name}")


def _read_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    return (tar.extractfile(member) or io.BytesIO()).read()


def picture(name: str, *archives: Archive) -> Picture:
    """The image `name`, from the first archive that has it. It is read only when needed."""

    def read() -> bytes:
        for archive in archives:
            if name in archive:
                return archive.read(name)
        raise FileNotFoundError(f"it is not in {' or '.join(str(a.path) for a in archives)}")

    return Picture(name, read)
