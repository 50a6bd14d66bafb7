"""Fetching ready-made webdataset shards from a Hugging Face data set, in place of a crawl.

SOURCE-links/copy.json   the revision and its files, as the first fetch found them
SOURCE-links/copy/       the shards so far. They take their place together, with crawl.json.
"""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskmill.data.fetch.crawl import CRAWL_FILE, Crawl, require_coverage
from maskmill.data.readers.archives import Archive, is_image
from maskmill.errors import InputError
from maskmill.files import checksum, lease, nearest_existing, read_json, write_json

_RECORD_FILE = "copy.json"
_AT_ONCE = 4


@contextmanager
def _asking(copy: str, shards: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors share no base class with those of its HTTP client.
        reason = str(error).strip().partition("\n")[0]
        key = f"{shards.parent.name}/{shards.name}"
        raise InputError(
            f"{shards}: cannot get {copy} from Hugging Face ({reason}). Run the same command to go "
            "on. If it is gated, log in with `hf auth login`. You can also name a folder of "
            f"shards, or another copy, as `{key}` in `mirrors`."
        ) from None


def _listing(crawl: Crawl, copy: str) -> dict[str, Any]:
    """Ask once. Later fetches keep to that revision, even if the data set has moved on."""
    from huggingface_hub import HfApi

    path = crawl.work / _RECORD_FILE
    if path.exists() and (known := read_json(path, "crawl"))["asked"] == copy:
        return known
    name, _, revision = copy.partition("@")
    with _asking(copy, crawl.shards):
        found = HfApi().dataset_info(name, revision=revision or None, files_metadata=True)
    files = {
        file.rfilename: {"bytes": file.size, "sha256": file.lfs.sha256 if file.lfs else None}
        for file in found.siblings or ()
        if file.rfilename.endswith(".tar") and "validation" not in file.rfilename
    }
    if not files:
        raise InputError(f"{copy}: this data set has no .tar file. Name one of webdataset shards.")
    shutil.rmtree(crawl.work / "copy", ignore_errors=True)
    known = {"asked": copy, "from": name, "revision": found.sha, "files": files}
    write_json(path, "crawl", known)
    return known


def _shard(crawl: Crawl, listing: dict[str, Any], name: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    folder, wanted = crawl.work / "copy", listing["files"][name]
    path, receipt = folder / name, folder / ".whole" / f"{name}.json"
    if not (path.exists() and receipt.exists()):
        with _asking(listing["asked"], crawl.shards):
            revision = listing["revision"]
            hf_hub_download(
                listing["from"], name, repo_type="dataset", revision=revision, local_dir=folder
            )
        sha256 = checksum(path)
        if wanted["sha256"] not in (None, sha256):
            path.unlink()
            raise InputError(f"{path}: it came damaged. Run the same command to get it again.")
        facts = {"images": sum(map(is_image, Archive(path))), "bytes": path.stat().st_size}
        write_json(receipt, "crawl", facts | {"sha256": sha256})
    return read_json(receipt, "crawl")


def _require_room(folder: Path, files: dict[str, Any]) -> None:
    lacking = sum(
        file["bytes"] or 0 for name, file in files.items() if not (folder / name).exists()
    )
    if lacking > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise InputError(
            f"{folder}: the shards need {lacking / 1e9:,.1f} GB more, and {free / 1e9:,.1f} are "
            "free. Make room, or give data=DIR another folder."
        )


def fetch_copy(
    crawl: Crawl, copy: str, listed: int, least: float, report: Callable[[int, int], None]
) -> dict[str, Any]:
    """`copy` is OWNER/NAME or OWNER/NAME@REVISION. `listed` is the published list's length."""
    with lease(crawl.work):
        listing, folder = _listing(crawl, copy), crawl.work / "copy"
        _require_room(folder, names := listing["files"])
        outcomes = {}
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            fetched = pool.map(lambda name: _shard(crawl, listing, name), names)
            for name, outcome in zip(names, fetched, strict=True):
                outcomes[name] = outcome
                report(len(outcomes), len(names))
        images = sum(outcome["images"] for outcome in outcomes.values())
        require_coverage(crawl.shards, images, listed, least)
        facts: dict[str, Any] = {"listed": listed, "images": images, "dead": {}}
        facts |= {"from": listing["from"], "revision": listing["revision"]}
        write_json(folder / CRAWL_FILE, "crawl", facts | {"shards": outcomes})
        folder.replace(crawl.shards)
    for spent in (".whole", ".cache"):
        shutil.rmtree(crawl.shards / spent, ignore_errors=True)
    return facts
