"""Download one file with curl.

This module does the retrying, because curl's --retry throws away what a failed attempt received.
"""

import re
import shutil
import subprocess
import sys
import time
from email import message_from_string
from email.message import Message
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

    def _response(self) -> tuple[int, Message]:
        """Return the status (or 0) and headers of the latest response, after any redirects."""
        dump = self._headers_path.read_text("latin-1") if self._headers_path.exists() else ""
        *_, status, headers = "0", "", *re.split(r"(?m)^HTTP/\S+ (\d+).*\n", dump)[1:]
        return int(status), message_from_string(headers)

    @property
    def total(self) -> int | None:
        """Return the whole file's size in bytes, or None if the server did not state it."""
        status, headers = self._response()
        size = headers.get("content-range" if status == 206 else "content-length", "")
        return int(match[0]) if (match := re.search(r"\d+$", size)) else None

    @property
    def notices_cuts(self) -> bool:
        """Return whether the response marked where its body ends, so that curl noticed any cut."""
        if not self._response()[0]:
            return False
        marks = r"(?mi)^(HTTP/[23]|transfer-encoding:.*chunked)"
        last = self._headers_path.read_text("latin-1").rstrip().rpartition("\n\n")[2]
        return self.total is not None or bool(re.search(marks, last))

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
        _, headers = self._response()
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
            status, headers = self._response()
            if status == 416:  # The partial file is as long as the server's, or longer.
                if headers.get("content-range") == f"bytes */{self.received}":
                    return None
                exit_code = _CANNOT_RESUME
            if exit_code == 0:
                return None

            reason = (
                f"HTTP {status}" if exit_code == _HTTP_ERROR else f"curl's exit code {exit_code}"
            )
            is_transient = exit_code in _TRANSIENT_EXIT_CODES or status in _TRANSIENT_HTTP_STATUSES
            if exit_code == _CANNOT_RESUME:
                if "html" in headers.get_content_type() and status != 416:
                    return "the server sent a web page"
                self.partial.unlink(missing_ok=True)
            elif not is_transient:
                return reason

            stalls = 0 if self.received > most_received else stalls + 1
            most_received = max(most_received, self.received)
            if stalls > len(PAUSES):
                return reason
            retry_after = headers.get("retry-after", "")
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
            damage = describe_damage(pending.partial, pending.notices_cuts)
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
