"""Download one file with curl.

This module does the retrying, because curl's --retry throws away what a failed attempt received.
"""

import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.files import lease
from maskmill.data.fetch.integrity import describe_damage, is_published, write_record
from maskmill.data.fetch.locations import UNCHECKED, Located

# Seconds to wait after the first, second, ... attempt in a row that received nothing new.
PAUSES = (1, 2, 4, 8, 16)
_MAX_RETRY_AFTER_SECONDS = 600
_TRANSIENT_HTTP_STATUSES = (408, 425, 429, 500, 502, 503, 504)
# curl's exit codes.
_HTTP_ERROR = 22
_CANNOT_RESUME = 33
_TRANSIENT_EXIT_CODES = (5, 6, 7, 16, 18, 28, 35, 52, 55, 56, 92)
_CURL = (
    *("curl", "--fail", "--location", "--globoff", "--proto", "=http,https,ftp"),
    *("--connect-timeout", "30", "--speed-limit", "1000", "--speed-time", "120"),
)


@dataclass(frozen=True)
class _Response:
    """The status and headers of an HTTP response."""

    status: int  # 0 if there was no response
    headers: dict[str, str]  # by lower-case name
    http_version: str

    @classmethod
    def read(cls, path: Path) -> "_Response":
        """Return the last response in curl's dump of headers, which also has one per redirect."""
        dump = path.read_text("latin-1") if path.exists() else ""
        responses = re.findall(r"^HTTP/(\S+) (\d+).*\n((?:.+\n)*)", dump, re.MULTILINE)
        if not responses:
            return cls(status=0, headers={}, http_version="")
        http_version, status, header_lines = responses[-1]
        fields = re.findall(r"(?m)^([\w-]+):(.*)", header_lines)
        headers = {name.lower(): value.strip() for name, value in fields}
        return cls(int(status), headers, http_version)

    @property
    def total(self) -> int | None:
        """Return the whole file's size in bytes, or None if the server did not state it."""
        header = "content-range" if self.status == 206 else "content-length"
        size = self.headers.get(header, "").rpartition("/")[2]
        return int(size) if size.isdigit() else None

    @property
    def marks_end(self) -> bool:
        """Return whether the response marks where its body ends, so that curl notices a cut."""
        is_chunked = "chunked" in self.headers.get("transfer-encoding", "")
        return self.total is not None or is_chunked or not self.http_version.startswith("1")

    @property
    def is_web_page(self) -> bool:
        return "html" in self.headers.get("content-type", "")


class Download:
    """A resumable download, kept in the folder DESTINATION.download until it has been checked."""

    def __init__(self, destination: Path) -> None:
        self.folder = destination.with_name(f"{destination.name}.download")
        self.partial = self.folder / destination.name
        self._headers_path = self.folder / "headers"
        # This file holds the ETag or date that the server gave with the first bytes.
        self._version_path = self.folder / "version"

    @property
    def received(self) -> int:
        """Return the number of bytes downloaded so far."""
        return self.partial.stat().st_size if self.partial.exists() else 0

    @property
    def answer(self) -> _Response:
        """Return the server's response to the latest attempt."""
        return _Response.read(self._headers_path)

    def _attempt(self, url: str) -> int:
        """Run curl once, resuming after the bytes already received. Return its exit code."""
        options = ["--continue-at", "-", "--dump-header", str(self._headers_path)]
        if self.received and self._version_path.exists():
            # If the file has changed on the server, new bytes must not be joined to the old ones.
            options += ["--header", f"If-Range: {self._version_path.read_text()}"]
        elif not self.received:
            self._version_path.unlink(missing_ok=True)
        self._headers_path.unlink(missing_ok=True)
        return subprocess.run(
            [*_CURL, *options, "--output", str(self.partial), "--url", url], check=False
        ).returncode

    def _save_version(self) -> None:
        """Save the strong ETag, or else the date, of the file whose start has been received."""
        headers = self.answer.headers
        etag = headers.get("etag", "")
        version = etag if etag.startswith('"') else headers.get("last-modified")
        if version and self.received and not self._version_path.exists():
            self._version_path.write_text(version)

    def transfer(self, url: str) -> str | None:
        """Download the rest of the file, with retries. Return None, or the reason for failing."""
        stalls = 0  # attempts in a row that received nothing new
        most_received = self.received
        while True:
            self._save_version()
            exit_code = self._attempt(url)
            response = self.answer
            if response.status == 416:  # The partial file is as long as the server's, or longer.
                if response.headers.get("content-range") == f"bytes */{self.received}":
                    return None
                exit_code = _CANNOT_RESUME
            if exit_code == 0:
                return None

            if exit_code == _HTTP_ERROR:
                reason = f"HTTP {response.status}"
            else:
                reason = f"curl's exit code {exit_code}"
            is_transient = (
                exit_code in _TRANSIENT_EXIT_CODES or response.status in _TRANSIENT_HTTP_STATUSES
            )
            if exit_code == _CANNOT_RESUME:
                if response.is_web_page and response.status != 416:
                    return "the server sent a web page"
                self.partial.unlink(missing_ok=True)
            elif not is_transient:
                return reason

            if self.received > most_received:
                stalls = 0
                most_received = self.received
            else:
                stalls += 1
            if stalls > len(PAUSES):
                return reason
            retry_after = response.headers.get("retry-after", "")
            if retry_after.isdigit():
                pause = min(int(retry_after), _MAX_RETRY_AFTER_SECONDS)
            else:
                pause = PAUSES[max(0, stalls - 1)]
            print(f"{reason}. Trying again in {pause} s.", file=sys.stderr, flush=True)
            time.sleep(pause)


def download(located: Located) -> None:
    """Download `located.url`, check the file, and only then move it to `located.path`.

    The file must have its published checksum. If there is none, or the URL ends in UNCHECKED,
    the file must instead be readable to its end as the type that its name says.
    """
    assert located.url
    path = located.path
    url = located.url.removesuffix(UNCHECKED)
    needs_checksum = bool(located.file.checksum) and url == located.url
    shown_url = re.sub(r"(?<=://)[^/@]*@|\?.*", "", url)  # without a password or a token
    alternatives = (
        f"or get {shown_url} yourself and save it as {path}, or name another place in `mirrors`"
    )
    if not shutil.which("curl"):
        raise InputError(f"{path}: downloading needs curl. Install it, {alternatives}.")
    pending = Download(path)
    with lease(pending.folder):
        failure = pending.transfer(url)
        if failure:
            raise InputError(
                f"{path}: the download failed ({failure}). Run the same command to go on from "
                f"where it stopped, {alternatives}."
            )
        if not (needs_checksum and is_published(located.file, pending.partial)):
            damage = describe_damage(pending.partial, pending.answer.marks_end)
            if damage:
                pending.partial.unlink(missing_ok=True)
                raise InputError(
                    f"{path}: what the server sent is not the file: {damage}. Try later, "
                    f"{alternatives}."
                )
            if needs_checksum:
                raise InputError(
                    f"{path}: {shown_url} arrived complete, but does not have the published "
                    f"checksum ({located.file.checksum}). To use it anyway, end its entry in "
                    f"`mirrors` with {UNCHECKED}. To download it again, remove {pending.folder}."
                )
        write_record(path, pending.partial, shown_url)
        pending.partial.replace(path)
    shutil.rmtree(pending.folder, ignore_errors=True)
