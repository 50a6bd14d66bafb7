"""The files in a zip, a tar or a folder. They are read in place, and nothing is ever unpacked."""

import gzip
import os
import re
import sqlite3
import tarfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Protocol

from maskmill import limits
from maskmill.data.readers.documents import DAMAGED, Document
from maskmill.errors import InputError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, ".mp4")
_LEAST_SPACING, _MOST_SEEK_POINTS = 1 << 18, 4096  # in a .tar.gz; a point takes 32 KB of memory


def is_archive(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith((".zip", *TAR_SUFFIXES))


def outer_file(path: Path) -> Path:
    """`path`, or the archive that holds it if it is written as captions.zip/train.csv."""
    return next((parent for parent in path.parents if parent.is_file()), path)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _junk(name: str) -> bool:
    return any(p == "__MACOSX" or (p[:1] == "." and p.strip(".")) for p in name.split("/"))


def _folded(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_MEDIA_SUFFIXES) else name


def _number(stem: str) -> str | None:
    """COCO's tables say 17 for 000000000017.jpg, and a spreadsheet says 7 for 007."""
    found = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)", stem)
    return found[1] if found else None


def file_key(name: str) -> str:
    """Return what all the spellings that `Archive.find` takes for one file have in common."""
    stem = _folded(_stem(name.replace("\\", "/").rpartition("/")[2]))
    return _number(stem) or stem


def walk(folder: Path) -> Iterator[str]:
    """The files below `folder`, in sorted order."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _junk(name))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        # A name that is not Unicode cannot be written in any table.
        yield from (prefix + n for n in sorted(files) if not _junk(n) and not _undecodable(n))


def _undecodable(name: str) -> bool:
    return not name.isascii() and any("\udc80" <= character <= "\udcff" for character in name)


class Archive:
    """`named` gives each member its name, where the last of several with one name must not win."""

    def __init__(
        self, path: Path, named: Callable[[list[str]], list[str]] = lambda names: names
    ) -> None:
        self.path = path
        self._members: dict[str, Any] | None = None
        self._handle: Any = None
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
        if path.is_dir():
            return
        try:
            is_tar = path.name.lower().endswith(TAR_SUFFIXES)
            members = self._tar_members() if is_tar else self._zip_members()
            kept = [(n, m) for n, m in members if not _junk(n) and not _undecodable(n)]
            names = named([name.replace("\\", "/").removeprefix("./") for name, _ in kept])
            self._members = {name: member for name, (_, member) in zip(names, kept, strict=True)}
        except DAMAGED as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> InputError:
        return InputError(
            f"{self.path}: not a readable archive ({str(error).splitlines()[0].rstrip(':')}). "
            "It may be cut off, or an error page: remove it and get it again."
        )

    def _check_expansion(self, unpacked: int) -> None:
        if unpacked > limits.EXPANSION_FLOOR and unpacked > limits.EXPANSION * self._size:
            raise InputError(
                f"{self.path}: expands to over {limits.EXPANSION} times its size, which is the "
                "limit. If you trust it, unpack it and name the folder."
            )

    @cached_property
    def _size(self) -> int:
        return self.path.stat().st_size

    def _zip_members(self) -> Iterator[tuple[str, Any]]:
        self._handle = zipfile.ZipFile(self.path)
        files = [member for member in self._handle.infolist() if not member.is_dir()]
        self._check_expansion(sum(member.file_size for member in files))
        if any(member.flag_bits & 1 for member in files):
            raise InputError(f"{self.path}: has a password. Unpack it and name the folder.")
        return ((member.filename, member) for member in sorted(files, key=lambda m: m.filename))

    def _tar_members(self) -> Iterator[tuple[str, Any]]:
        self._handle, unpacked = tarfile.open(self.path), 0  # noqa: SIM115
        for member in self._handle:
            self._check_expansion(unpacked := unpacked + member.size)
            if member.isfile():  # Links are never followed.
                yield member.name, member
        # tarfile takes a cut between two members for the end.
        self._handle.fileobj.seek(self._handle.offset)
        if self._handle.fileobj.read(512) != bytes(512):
            raise EOFError("it has no end mark")

    def __iter__(self) -> Iterator[str]:
        return walk(self.path) if self._members is None else iter(self._members)

    def __contains__(self, name: str) -> bool:
        if self._members is None:
            return os.path.isfile(self.path / name)  # noqa: PTH113  Unlike Path's, never raises.
        return name in self._members

    @cached_property
    def _listing(self) -> sqlite3.Connection:
        listing = sqlite3.connect("")  # Temporary, and on disk once it is large.
        listing.execute("create table files (stem, name)")
        rows = ((file_key(name), name) for name in self)
        listing.executemany("insert into files values (?, ?)", rows)
        listing.execute("create index stems on files (stem)")
        return listing

    def find(self, given: str) -> str | None:
        """The member that `given` means. It may have backslashes, another case, no suffix, no
        leading zeros, and more or fewer leading folders, as when a table was made elsewhere."""
        given = given.replace("\\", "/").removeprefix("./")
        if given in self:
            return given
        wanted = _folded(given).split("/")
        query = "select name from files where stem = ?"
        fits: dict[str, tuple[bool, int, bool]] = {}
        for (name,) in self._listing.execute(query, (file_key(given),)):
            parts = _folded(name if _stem(given) != given else _stem(name)).split("/")
            shared, is_spelt = min(len(parts), len(wanted)), parts[-1] == wanted[-1]
            is_numbered = wanted[-1] == file_key(name) and _stem(name) != name
            if parts[-shared:-1] == wanted[-shared:-1] and (is_spelt or is_numbered):
                fits[name] = is_spelt, shared, name.rpartition("/")[2] == given.rpartition("/")[2]
        best = [name for name, fit in fits.items() if fit == max(fits.values())]
        # Some releases hold their folder twice.
        if len(best) > 1 and any(self.read(name) != self.read(best[0]) for name in best[1:]):
            raise InputError(
                f"{self.path}: {given!r} may mean {best[0]} or {best[1]}. Give the image's folder "
                "and suffix with its name, or name the folder that holds the right ones."
            )
        return best[0] if best else None

    def _open(self, name: str, own_handle: bool = False) -> IO[bytes]:
        if self._members is None:
            return (self.path / name).open("rb")
        if isinstance(self._handle, zipfile.ZipFile):
            return self._handle.open(self._members[name])
        tar: Any = tarfile.open(self.path) if own_handle else self._seekable  # noqa: SIM115
        return tar.extractfile(self._members[name])

    @cached_property
    def _seekable(self) -> tarfile.TarFile:
        """The tar, to be read in any order. gzip itself goes back only by starting again."""
        if not isinstance(self._handle.fileobj, gzip.GzipFile):
            return self._handle
        from indexed_gzip import IndexedGzipFile

        spacing = max(_LEAST_SPACING, self._handle.offset // _MOST_SEEK_POINTS)
        indexed = IndexedGzipFile(str(self.path), spacing=spacing, buffer_size=_LEAST_SPACING)
        return tarfile.open(fileobj=indexed, mode="r:")

    def read(self, name: str) -> bytes:
        """Up to one byte more than the limit on an image, which tells that it is over it."""
        try:
            with self._open(name) as file:
                start = file.read(1 << 20)
                if len(start) < 1 << 20:
                    return start
                return start + file.read(limits.IMAGE_BYTES + 1 - len(start))
        except DAMAGED as error:
            raise self._damaged(error) from None

    def read_through(self) -> None:
        """Fail unless every member unpacks to its checksum."""
        if isinstance(self._handle, zipfile.ZipFile):
            if (name := self._handle.testzip()) is not None:
                raise self._damaged(EOFError(f"{name} is damaged"))
        else:
            while self._handle.fileobj.read(1 << 20):  # gzip's checksum comes last.
                pass

    def document(self, given: str, encoding: str | None = None) -> Document:
        if (name := self.find(given)) is None:
            raise InputError(f"{self.path}: holds no {given}. Check that it is the right file.")
        # Two readers of one compressed tar would each unpack it from the start at every turn.
        return Document(f"{self.path}/{name}", partial(self._open, name, own_handle=True), encoding)


def document_in(path: Path, name: str) -> Document:
    """The file `name`, whether `path` is that file or an archive that holds it."""
    return Archive(path).document(name) if is_archive(path) else Document.at(path)


class HasFiles(Protocol):
    path: Path

    def find(self, given: str) -> str | None: ...
    def read(self, name: str) -> bytes: ...


def read_first(given: str, *archives: HasFiles) -> bytes:
    for archive in archives:
        if (name := archive.find(given)) is not None:
            return archive.read(name)
    raise FileNotFoundError(f"it is not in {' or '.join(str(a.path) for a in archives)}")
