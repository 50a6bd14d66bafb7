"""Download ready-made webdataset shards from a Hugging Face data set, in place of a crawl.

SOURCE-links/copy.json   holds the data set's revision and files, as the first attempt found them
SOURCE-links/copy/       holds the shards so far. Once complete, it is renamed to SOURCE-shards.
"""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.files import checksum, lease, nearest_existing, read_json, write_json
from maskmill.data.fetch.crawl import CRAWL_FILE, Crawl, require_coverage
from maskmill.data.readers.archives import Archive, is_image

_LISTING_FILE = "copy.json"
_PARALLEL_DOWNLOADS = 4


@contextmanager
def _explain_hub_errors(dataset: str, shards: Path) -> Iterator[None]:
    """Turn any error of a request to Hugging Face into an InputError that says what to do."""
    try:
        yield
    except Exception as error:  # huggingface_hub's errors and its HTTP client's share no base.
        reason = str(error).strip().partition("\n")[0]
        key = f"{shards.parent.name}/{shards.name}"
        raise InputError(
            f"{shards}: cannot get {dataset} from Hugging Face ({reason}). Run the same command to "
            "resume. If the data set is gated, log in with `hf auth login`. You can also name a "
            f"folder of shards, or another copy, as `{key}` in `mirrors`."
        ) from None


def _list_shards(crawl: Crawl, dataset: str) -> dict[str, Any]:
    """Return the data set's revision, and the size and checksum of each training shard.

    Only the first call asks Hugging Face, so that a resumed download keeps to one revision even
    if the data set has been updated.
    """
    from huggingface_hub import HfApi

    path = crawl.work / _LISTING_FILE
    if path.exists():
        saved = read_json(path, "crawl")
        if saved["asked"] == dataset:
            return saved
    name, _, revision = dataset.partition("@")
    with _explain_hub_errors(dataset, crawl.shards):
        info = HfApi().dataset_info(name, revision=revision or None, files_metadata=True)
    files = {
        file.rfilename: {"bytes": file.size, "sha256": file.lfs.sha256 if file.lfs else None}
        for file in info.siblings or ()
        if file.rfilename.endswith(".tar") and "validation" not in file.rfilename
    }
    if not files:
        raise InputError(
            f"{dataset}: this data set has no .tar file. Name one that holds webdataset shards."
        )
    shutil.rmtree(crawl.work / "copy", ignore_errors=True)
    listing = {"asked": dataset, "from": name, "revision": info.sha, "files": files}
    write_json(path, "crawl", listing)
    return listing


def _fetch_shard(crawl: Crawl, listing: dict[str, Any], name: str) -> dict[str, Any]:
    """Download and check a shard unless that is done. Return its `images`, `bytes` and `sha256`."""
    from huggingface_hub import hf_hub_download

    folder = crawl.work / "copy"
    expected = listing["files"][name]
    path = folder / name
    receipt = folder / ".whole" / f"{name}.json"
    if not (path.exists() and receipt.exists()):
        with _explain_hub_errors(listing["asked"], crawl.shards):
            revision = listing["revision"]
            hf_hub_download(
                listing["from"], name, repo_type="dataset", revision=revision, local_dir=folder
            )
        sha256 = checksum(path)
        if expected["sha256"] not in (None, sha256):
            path.unlink()
            raise InputError(
                f"{path}: the shard arrived damaged. Run the same command to get it again."
            )
        images = sum(map(is_image, Archive(path)))
        record = {"images": images, "bytes": path.stat().st_size, "sha256": sha256}
        write_json(receipt, "crawl", record)
    return read_json(receipt, "crawl")


def _require_disk_space(folder: Path, files: dict[str, Any]) -> None:
    """Raise InputError if the files that are not yet in `folder` would not fit on its disk."""
    needed_bytes = sum(
        file["bytes"] or 0 for name, file in files.items() if not (folder / name).exists()
    )
    free_bytes = shutil.disk_usage(nearest_existing(folder)).free
    if needed_bytes > free_bytes:
        raise InputError(
            f"{folder}: the shards need {needed_bytes / 1e9:,.1f} GB more, and "
            f"{free_bytes / 1e9:,.1f} GB are free. Make room, or give data=DIR another folder."
        )


def fetch_copy(
    crawl: Crawl, dataset: str, listed: int, min_coverage: float, report: Callable[[int, int], None]
) -> dict[str, Any]:
    """Download a data set's shards, check the coverage, and move them to `crawl.shards`.

    dataset: OWNER/NAME or OWNER/NAME@REVISION on Hugging Face.
    listed: the number of URLs in the published list, against which coverage is measured.
    report: is called after each shard with (shards finished, shards in total).
    Returns a summary like that of `Crawl.finish`, plus the data set's name and revision.
    """
    with lease(crawl.work):
        listing = _list_shards(crawl, dataset)
        files = listing["files"]
        folder = crawl.work / "copy"
        _require_disk_space(folder, files)
        records = {}
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            fetched = pool.map(lambda name: _fetch_shard(crawl, listing, name), files)
            for name, record in zip(files, fetched, strict=True):
                records[name] = record
                report(len(records), len(files))
        images = sum(record["images"] for record in records.values())
        require_coverage(crawl.shards, images, listed, min_coverage)
        summary: dict[str, Any] = {
            "listed": listed,
            "images": images,
            "dead": {},
            "from": listing["from"],
            "revision": listing["revision"],
        }
        write_json(folder / CRAWL_FILE, "crawl", summary | {"shards": records})
        folder.replace(crawl.shards)
    for leftover in (".whole", ".cache"):
        shutil.rmtree(crawl.shards / leftover, ignore_errors=True)
    return summary
