"""Downloading one file with curl.

The retries are ours: curl's own throw away what the failed attempt had received.
"""

import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from maskmill.data.fetch.integrity import damage, is_published, write_record
from maskmill.data.fetch.locations import UNCHECKED, Located
from maskmill.errors import InputError
from maskmill.files import lease

PAUSES = (1, 2, 4, 8, 16)  # seconds, before each further attempt that follows one without progress
_LONGEST_WAIT = 600
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
# curl's exit codes.
_HTTP_ERROR, _CANNOT_RESUME = 22, 33
_PASSING_CODES = (5, 6, 7, 16, 18, 28, 35, 52, 55, 56, 92)
_CURL = (
    *("curl", "--fail", "--location", "--globoff", "--proto", "=http,https,ftp"),
    *("--connect-timeout", "30", "--speed-limit", "1000", "--speed-time", "120"),
)


@dataclass(frozen=True)
class _Answer:
    status: int
    headers: dict[str, str]
    version: str

    @classmethod
    def read(cls, path: Path) -> "_Answer":
        """The last of the answers in a dump of headers, which has one per redirect."""
        dump = path.read_text("latin-1") if path.exists() else ""
        *_, (version, status, rest) = (
            ("", "0", ""),
            *re.findall(r"^HTTP/(\S+) (\d+).*\n((?:.+\n)*)", dump, re.MULTILINE),
        )
        headers = {name.lower(): v.strip() for name, v in re.findall(r"(?m)^([\w-]+):(.*)", rest)}
        return cls(int(status), headers, version)

    @property
    def total(self) -> int | None:
        stated = self.headers.get("content-range" if self.status == 206 else "content-length", "")
        return int(size) if (size := stated.rpartition("/")[2]).isdigit() else None

    @property
    def framed(self) -> bool:
        chunked = "chunked" in self.headers.get("transfer-encoding", "")
        return self.total is not None or chunked or not self.version.startswith("1")

    @property
    def is_page(self) -> bool:
        return "html" in self.headers.get("content-type", "")


class Download:
    """A file on its way. It lies in a folder beside its place until it has proved whole."""

    def __init__(self, place: Path) -> None:
        self.folder = place.with_name(f"{place.name}.download")
        self.partial, self._headers = self.folder / place.name, self.folder / "headers"
        self._version = self.folder / "version"

    @property
    def received(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    @property
    def answer(self) -> _Answer:
        return _Answer.read(self._headers)

    def _attempt(self, url: str) -> int:
        options = ["--continue-at", "-", "--dump-header", str(self._headers)]
        if self.received and self._version.exists():
            # If the file has changed on the server since, we must not join the two.
            options += ["--header", f"If-Range: {self._version.read_text()}"]
        elif not self.received:
            self._version.unlink(missing_ok=True)
        self._headers.unlink(missing_ok=True)
        return subprocess.run(
            [*_CURL, *options, "--output", str(self.partial), "--url", url], check=False
        ).returncode

    def _note_version(self) -> None:
        headers = self.answer.headers
        tag = headers.get("etag", "")
        version = tag if tag.startswith('"') else headers.get("last-modified")
        if version and self.received and not self._version.exists():
            self._version.write_text(version)

    def transfer(self, url: str) -> str | None:
        """Get the rest of the file. Return why that failed, if it did."""
        stalls, most = 0, self.received
        while True:
            self._note_version()
            code, answer = self._attempt(url), self.answer
            if answer.status == 416:  # We hold all of it, or more.
                if answer.headers.get("content-range") == f"bytes */{self.received}":
                    return None
                code = _CANNOT_RESUME
            if code == 0:
                return None
            reason = f"HTTP {answer.status}" if code == _HTTP_ERROR else f"curl's exit code {code}"
            if code == _CANNOT_RESUME and answer.is_page and answer.status != 416:
                return "the server sent a web page"
            if code == _CANNOT_RESUME:
                self.partial.unlink(missing_ok=True)
            elif code not in _PASSING_CODES and answer.status not in _PASSING_STATUSES:
                return reason
            stalls, most = (0, self.received) if self.received > most else (stalls + 1, most)
            if stalls > len(PAUSES):
                return reason
            asked = answer.headers.get("retry-after", "")
            pause = (
                min(int(asked), _LONGEST_WAIT) if asked.isdigit() else PAUSES[max(0, stalls - 1)]
            )
            print(f"{reason}. Trying again in {pause} s.", file=sys.stderr, flush=True)
            time.sleep(pause)


def download(wanted: Located) -> None:
    """Put the file at its place, only once it has proved whole."""
    assert wanted.url
    place, url = wanted.path, wanted.url.removesuffix(UNCHECKED)
    checked = bool(wanted.file.checksum) and url == wanted.url
    shown = re.sub(r"(?<=://)[^/@]*@|\?.*", "", url)  # without a password or a token
    by_hand = f"or get {shown} yourself and save it as {place}, or name another place in `mirrors`"
    if not shutil.which("curl"):
        raise InputError(f"{place}: downloading needs curl. Install it, {by_hand}.")
    coming = Download(place)
    with lease(coming.folder):
        if failure := coming.transfer(url):
            raise InputError(
                f"{place}: the download failed ({failure}). Run the same command to go on from "
                f"where it stopped, {by_hand}."
            )
        if not (checked and is_published(wanted.file, coming.partial)):
            if fault := damage(coming.partial, coming.answer.framed):
                coming.partial.unlink(missing_ok=True)
                raise InputError(
                    f"{place}: what the server sent is not the file: {fault}. Try later, {by_hand}."
                )
            if checked:
                raise InputError(
                    f"{place}: {shown} is whole, but does not have the published checksum "
                    f"({wanted.file.checksum}). To use it all the same, end its entry in `mirrors` "
                    f"with {UNCHECKED}. To fetch another, remove {coming.folder}."
                )
        write_record(place, coming.partial, shown)
        coming.partial.replace(place)
    shutil.rmtree(coming.folder, ignore_errors=True)
