"""Downloading a source's files with curl, which resumes and retries."""

import shutil
import subprocess
import zipfile
from pathlib import Path

from maskmill.data.sources.base import File
from maskmill.errors import InputError
from maskmill.files import checksum


def download(file: File, place: Path) -> None:
    """Put `file` at `place`, only once it is whole and its checksum is the published one."""
    assert file.url
    by_hand = f"or download {file.url} yourself and save it as {place}"
    if not shutil.which("curl"):
        raise InputError(f"{place}: downloading needs curl. Install it, {by_hand}.")
    place.parent.mkdir(parents=True, exist_ok=True)
    partial = place.with_name(place.name + ".download")
    if not (partial.exists() and matches(file, partial)):
        options = ["--fail", "--location", "--retry", "3", "--connect-timeout", "30"]
        done = subprocess.run(
            ["curl", *options, "--continue-at", "-", "--output", str(partial), "--url", file.url],
            check=False,
        )
        if done.returncode:
            raise InputError(
                f"{place}: the download failed (curl's exit code {done.returncode}). "
                f"Run the same command to go on from where it stopped, {by_hand}."
            )
        if not matches(file, partial):
            what = "another version" if zipfile.is_zipfile(partial) else "not the archive"
            partial.unlink()
            raise InputError(
                f"{place}: what the server sent is {what} (its MD5 is not {file.md5}). "
                f"Try again later, {by_hand}."
            )
    partial.replace(place)


def matches(file: File, path: Path) -> bool:
    return checksum(path, "md5") == file.md5
