"""Read the files in a zip, a tar or a folder. They are read in place, and never unpacked."""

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

from maskmill.core import limits
from maskmill.core.errors import InputError
from maskmill.data.readers.documents import ARCHIVE_ERRORS, Document

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, ".mp4")
# A .tar.gz gets an index of points to seek to, each of which takes 32 KB of memory.
_MIN_SEEK_SPACING_BYTES = 1 << 18
_MAX_SEEK_POINTS = 4096


def is_archive(path: Path) -> bool:
    """Return whether `path` is a folder, or is named like a zip or a tar."""
    return path.is_dir() or path.name.lower().endswith((".zip", *TAR_SUFFIXES))


def outer_file(path: Path) -> Path:
    """Return the archive in a path such as captions.zip/train.csv, or else `path` itself."""
    return next((parent for parent in path.parents if parent.is_file()), path)


def is_image(name: str) -> bool:
    """Return whether `name` ends in an image's suffix."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def _is_hidden(name: str) -> bool:
    """Return whether a part of the path is __MACOSX or starts with a dot, "." and ".." aside."""
    return any(
        part == "__MACOSX" or (part[:1] == "." and part.strip(".")) for part in name.split("/")
    )


def _is_undecodable(name: str) -> bool:
    """Return whether a file's name has bytes that are not Unicode, so that no table can name it."""
    return not name.isascii() and any("\udc80" <= character <= "\udcff" for character in name)


def _is_ignored(name: str) -> bool:
    return _is_hidden(name) or _is_undecodable(name)


def _casefolded(name: str) -> str:
    """Normalise case and accents, as Windows and macOS do when they compare names."""
    return unicodedata.normalize("NFC", name).casefold()


def _stem(name: str) -> str:
    """Remove an image's or a video's suffix. Any other suffix stays."""
    return name.rpartition(".")[0] if name.lower().endswith(_MEDIA_SUFFIXES) else name


def _bare_number(stem: str) -> str | None:
    """Return a numbered file's number without leading zeros or COCO's prefix, or else None.

    COCO's tables say 17 for 000000000017.jpg, and a spreadsheet says 7 for 007.
    """
    match = re.fullmatch(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)", stem)
    return match[1] if match else None


def file_key(name: str) -> str:
    """Return a key that is equal for all spellings of a name that `Archive.find` accepts.

    The key has no folders, image or video suffix, capitals or leading zeros.
    """
    stem = _casefolded(_stem(name.replace("\\", "/").rpartition("/")[2]))
    return _bare_number(stem) or stem


def walk(folder: Path) -> Iterator[str]:
    """Yield the relative paths of the files below `folder`, sorted within each folder.

    Hidden files are left out. Links to folders are followed, but no folder is visited twice.
    """
    visited = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        yield from (prefix + name for name in sorted(files) if not _is_ignored(name))


class Archive:
    """A zip, a tar or a folder. Iterating yields the names of its files, called members.

    rename: maps the list of a zip's or tar's member names to the names to use. By default the last
        of several members with one name hides the others, and renaming keeps them all.
    """

    def __init__(
        self, path: Path, rename: Callable[[list[str]], list[str]] = lambda names: names
    ) -> None:
        self.path = path
        # The ZipInfo or TarInfo of each name, and the open ZipFile or TarFile. None for a folder.
        self._members: dict[str, Any] | None = None
        self._handle: Any = None
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
        if path.is_dir():
            return
        try:
            is_tar = path.name.lower().endswith(TAR_SUFFIXES)
            members = self._tar_members() if is_tar else self._zip_members()
            kept = [(name, member) for name, member in members if not _is_ignored(name)]
            names = rename([name.replace("\\", "/").removeprefix("./") for name, _ in kept])
            self._members = {name: member for name, (_, member) in zip(names, kept, strict=True)}
        except ARCHIVE_ERRORS as error:
            raise self._unreadable_error(error) from None

    def _unreadable_error(self, error: Exception) -> InputError:
        return InputError(
            f"{self.path}: not a readable archive ({str(error).splitlines()[0].rstrip(':')}). "
            "It may be cut off, or an error page: remove it and get it again."
        )

    def _check_expansion(self, unpacked_bytes: int) -> None:
        """Refuse an archive that unpacks to far more than its own size, such as a zip bomb."""
        is_large = unpacked_bytes > limits.EXPANSION_FLOOR
        if is_large and unpacked_bytes > limits.EXPANSION * self._packed_bytes:
            raise InputError(
                f"{self.path}: the archive expands to over {limits.EXPANSION} times its size, "
                "which is the limit. If you trust it, unpack it and name the folder."
            )

    @cached_property
    def _packed_bytes(self) -> int:
        return self.path.stat().st_size

    def _zip_members(self) -> Iterator[tuple[str, Any]]:
        """Open the zip, and return (name, ZipInfo) for each file, sorted by name."""
        self._handle = zipfile.ZipFile(self.path)
        files = [member for member in self._handle.infolist() if not member.is_dir()]
        self._check_expansion(sum(member.file_size for member in files))
        if any(member.flag_bits & 1 for member in files):
            raise InputError(
                f"{self.path}: the archive has a password. Unpack it and name the folder."
            )
        files.sort(key=lambda member: member.filename)
        return ((member.filename, member) for member in files)

    def _tar_members(self) -> Iterator[tuple[str, Any]]:
        """Open the tar, and yield (name, TarInfo) for each file, in the tar's order."""
        self._handle = tarfile.open(self.path)  # noqa: SIM115
        unpacked_bytes = 0
        for member in self._handle:
            unpacked_bytes += member.size
            self._check_expansion(unpacked_bytes)
            if member.isfile():  # Links are never followed.
                yield member.name, member
        # tarfile takes a cut between two members for the end. A real end has a block of zeros.
        self._handle.fileobj.seek(self._handle.offset)
        if self._handle.fileobj.read(512) != bytes(512):
            raise EOFError("it has no end mark")

    def __iter__(self) -> Iterator[str]:
        return walk(self.path) if self._members is None else iter(self._members)

    def __contains__(self, name: str) -> bool:
        if self._members is None:
            return os.path.isfile(self.path / name)  # noqa: PTH113  Path.is_file can raise.
        return name in self._members

    @cached_property
    def _name_index(self) -> sqlite3.Connection:
        """Build a database of the members' names, indexed by their `file_key`."""
        index = sqlite3.connect("")  # This database is temporary, and moves to disk when large.
        index.execute("create table files (stem, name)")
        rows = ((file_key(name), name) for name in self)
        index.executemany("insert into files values (?, ?)", rows)
        index.execute("create index stems on files (stem)")
        return index

    def find(self, given: str) -> str | None:
        """Return the name of the member that `given` refers to, or None if there is none.

        A table may have been made on another machine. So `given` may have backslashes, another
        case, no suffix, no leading zeros, and more or fewer leading folders. Raises InputError if
        members with different content match equally well.
        """
        given = given.replace("\\", "/").removeprefix("./")
        if given in self:
            return given
        given_parts = _casefolded(given).split("/")
        given_has_suffix = _stem(given) != given
        query = "select name from files where stem = ?"
        # The scores are compared as tuples, so each criterion only breaks ties of the one before.
        scores: dict[str, tuple[bool, int, bool]] = {}
        for (name,) in self._name_index.execute(query, (file_key(given),)):
            parts = _casefolded(name if given_has_suffix else _stem(name)).split("/")
            depth = min(len(parts), len(given_parts))
            same_folders = parts[-depth:-1] == given_parts[-depth:-1]
            same_spelling = parts[-1] == given_parts[-1]
            same_number = given_parts[-1] == file_key(name) and _stem(name) != name
            if same_folders and (same_spelling or same_number):
                same_case = name.rpartition("/")[2] == given.rpartition("/")[2]
                scores[name] = (same_spelling, depth, same_case)
        best = [name for name, score in scores.items() if score == max(scores.values())]
        # Equal files are no ambiguity: some releases hold their folder twice.
        if len(best) > 1 and any(self.read(name) != self.read(best[0]) for name in best[1:]):
            raise InputError(
                f"{self.path}: {given!r} may mean {best[0]} or {best[1]}. Give the image's folder "
                "and suffix with its name, or name the folder that holds the right ones."
            )
        return best[0] if best else None

    def _open(self, name: str, own_handle: bool = False) -> IO[bytes]:
        """Open a member. With `own_handle`, a tar is opened anew for this one reader."""
        if self._members is None:
            return (self.path / name).open("rb")
        if isinstance(self._handle, zipfile.ZipFile):
            return self._handle.open(self._members[name])
        tar: Any = tarfile.open(self.path) if own_handle else self._seekable_tar  # noqa: SIM115
        return tar.extractfile(self._members[name])

    @cached_property
    def _seekable_tar(self) -> tarfile.TarFile:
        """Return the tar, opened so that its members can be read quickly in any order.

        Python's gzip seeks backwards by decompressing from the start, so a .tar.gz gets an index.
        """
        if not isinstance(self._handle.fileobj, gzip.GzipFile):
            return self._handle
        from indexed_gzip import IndexedGzipFile

        spacing = max(_MIN_SEEK_SPACING_BYTES, self._handle.offset // _MAX_SEEK_POINTS)
        indexed = IndexedGzipFile(
            str(self.path), spacing=spacing, buffer_size=_MIN_SEEK_SPACING_BYTES
        )
        return tarfile.open(fileobj=indexed, mode="r:")

    def read(self, name: str) -> bytes:
        """Return a member's content, cut after limits.IMAGE_BYTES + 1 bytes.

        The extra byte lets the caller see that the member is over the limit.
        """
        try:
            with self._open(name) as file:
                start = file.read(1 << 20)
                if len(start) < 1 << 20:
                    return start
                return start + file.read(limits.IMAGE_BYTES + 1 - len(start))
        except ARCHIVE_ERRORS as error:
            raise self._unreadable_error(error) from None

    def verify_checksums(self) -> None:
        """Read the whole zip or tar, and raise if it does not match the checksums that it holds."""
        if isinstance(self._handle, zipfile.ZipFile):
            damaged_name = self._handle.testzip()
            if damaged_name is not None:
                raise self._unreadable_error(EOFError(f"{damaged_name} is damaged"))
        else:
            while self._handle.fileobj.read(1 << 20):  # gzip's checksum comes last.
                pass

    def document(self, given: str, encoding: str | None = None) -> Document:
        """Return the member that `given` refers to, to be read as text or JSON."""
        name = self.find(given)
        if name is None:
            raise InputError(f"{self.path}: holds no {given}. Check that it is the right file.")
        # Each reader gets its own handle. Two that took turns on one handle of a compressed tar
        # would decompress it from the start at every turn.
        return Document(f"{self.path}/{name}", partial(self._open, name, own_handle=True), encoding)


def document_in(path: Path, name: str) -> Document:
    """Return the file `name`, whether `path` is that file or an archive that holds it."""
    return Archive(path).document(name) if is_archive(path) else Document.at(path)


class HasFiles(Protocol):
    """Anything that finds and reads files by name, as `Archive` and `ParquetCopy` do."""

    path: Path

    def find(self, given: str) -> str | None: ...
    def read(self, name: str) -> bytes: ...


def read_first(given: str, *archives: HasFiles) -> bytes:
    """Read the file `given` from the first archive that has it, or raise FileNotFoundError."""
    for archive in archives:
        name = archive.find(given)
        if name is not None:
            return archive.read(name)
    searched = " or ".join(str(archive.path) for archive in archives)
    # data/store/ledger.py recognises a missing image by the start of this message.
    raise FileNotFoundError(f"it is not in {searched}")
