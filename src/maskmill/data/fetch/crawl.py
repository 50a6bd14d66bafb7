"""Get the webdataset shards of a list of URLs: by crawling it, or as a copy from Hugging Face.

SOURCE-links/    holds the list, cut into one piece per shard, and the shards finished so far
                 For a ready-made copy, it has copy.json (its revision and files) and copy/.
SOURCE-shards/   appears only when the crawl is complete, with all shards and crawl.json
"""

import itertools
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.files import (
    atomic,
    checksum,
    lease,
    nearest_existing,
    read_json,
    remove_partials,
    write_json,
)
from maskmill.data.fetch.img2dataset import Crawler
from maskmill.data.readers.archives import Archive, is_image
from maskmill.data.readers.columns import Wanted
from maskmill.data.readers.delimited import UNQUOTED_COMMAS
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.rows import as_text

LIST_FILE = "links.json"
CRAWL_FILE = "crawl.json"
ROWS_PER_SHARD = 10_000
THREADS = 16  # the default, for a crawl that is started by hand
# A crawl stops once its coverage is under this fraction of min_coverage: it would not recover.
_GIVE_UP_FRACTION = 0.5
_PARALLEL_DOWNLOADS = 4


def _format_failures(failures: Mapping[str, int]) -> str:
    """Return a line for each of the five commonest reasons why links failed, with its count."""
    commonest = Counter(failures).most_common(5)
    return "".join(f"\n  {count:,} x {reason}" for reason, count in commonest)


def require_coverage(
    where: Path,
    images: int,
    listed: int,
    min_coverage: float,
    failures: Mapping[str, int] | None = None,
) -> None:
    """Raise InputError if `images` is 0, or under the fraction `min_coverage` of `listed`.

    where: the shards' folder, for the message.
    failures: the number of failed links for each reason, for the message.
    """
    if images < max(1, min_coverage * listed):
        raise InputError(
            f"{where}: {images:,} of the {listed:,} listed images are here "
            f"({images / listed:.1%}), and the study's min_coverage for them is {min_coverage:g}. "
            "If the network was down or shards are missing, fix that and run the same command. "
            "Otherwise lower min_coverage, or do without this data set, as docs/fetching.md shows."
            + _format_failures(failures or {})
        )


class Crawl:
    """The files of one source's crawl, which several jobs can share and resume.

    Call `split_list` once, then `fetch_shards` in each job, and then `finish` once. Or else call
    `fetch_copy`.
    """

    def __init__(self, shards: Path) -> None:
        self.shards = shards  # SOURCE-shards
        self.work = shards.with_name(shards.name.removesuffix("-shards") + "-links")
        self._finished_shards = self.work / "shards"

    def split_list(self, path: Path) -> None:
        """Cut the list of URLs and captions at `path` into one Parquet file per shard."""
        listed = 0
        shard_count = 0

        def training_links() -> Iterator[dict[str, str]]:
            nonlocal listed
            for place, row in open_table(path, wanted=Wanted(accept=(UNQUOTED_COMMAS,))).rows:
                if str(row.get("split") or "train").lower() != "train":
                    continue  # A folder of lists has the validation set too.
                url = as_text(row.get("image"), "image", place)
                caption = as_text(row.get("text"), "text", place)
                listed += 1
                # Only web URLs pass, because img2dataset would also open a file: URL.
                if caption and re.match("https?://", url, re.IGNORECASE):
                    yield {"url": url, "caption": caption}

        links = training_links()
        while piece := list(itertools.islice(links, ROWS_PER_SHARD)):
            with atomic(self.work / f"{shard_count:05d}.parquet") as partial:
                pq.write_table(pa.Table.from_pylist(piece), partial)
            shard_count += 1
        if not shard_count:
            raise InputError(
                f"{path}: the file holds no URL with a caption. Check that it is the list of URLs."
            )
        write_json(self.work / LIST_FILE, "crawl", {"listed": listed, "shards": shard_count})

    @property
    def listing(self) -> dict[str, Any]:
        """Return the numbers of training rows (`listed`) and `shards` that `split_list` wrote."""
        return read_json(self.work / LIST_FILE, "crawl")

    def _shard_record(self, shard: int) -> dict[str, Any] | None:
        """Return the counts that `_fetch_shard` wrote, or None if the shard is not finished."""
        path = self._finished_shards / f"{shard:05d}.json"
        is_finished = path.exists() and path.with_suffix(".tar").exists()
        return read_json(path, "crawl") if is_finished else None

    def fetch_shards(
        self,
        job: int,
        jobs: int,
        program: str,
        min_coverage: float,
        report: Callable,
        threads: int = THREADS,
    ) -> None:
        """Fetch those of a job's shards that are missing, empty or under `min_coverage`.

        job: from 1 to `jobs`. The job takes every `jobs`-th shard.
        program: the img2dataset executable.
        report: is called after each shard with (shards finished by all jobs, shards in total).
        """
        shard_count = self.listing["shards"]
        crawler = Crawler(program, threads)
        images = 0
        rows = 0
        failures = Counter[str]()
        for shard in range(job - 1, shard_count, jobs):
            earlier = self._shard_record(shard)
            if not earlier:
                self._fetch_shard(shard, crawler, images_to_beat=-1)
            elif earlier["images"] < max(1, min_coverage * earlier["rows"]):
                self._fetch_shard(shard, crawler, images_to_beat=earlier["images"])
            report(len(list(self._finished_shards.glob("*.json"))), shard_count)
            record = self._shard_record(shard) or {}
            images += record["images"]
            rows += record["rows"]
            failures.update(record["dead"])
            if images < _GIVE_UP_FRACTION * min_coverage * rows:
                raise InputError(
                    f"{self.shards}: the crawl stops early, as only {images:,} of its first "
                    f"{rows:,} links ({images / rows:.1%}) gave an image, and min_coverage is "
                    f"{min_coverage:g}. If many links gave HTTP 429, lower the data set's "
                    "`threads` and `jobs`. Or lower min_coverage, or do without this data set, as "
                    "docs/fetching.md shows. The same command resumes from here."
                    + _format_failures(failures)
                )

    def _fetch_shard(self, shard: int, crawler: Crawler, images_to_beat: int) -> None:
        """Crawl one shard's links, and keep the result if it has over `images_to_beat` images."""
        links = pq.read_table(self.work / f"{shard:05d}.parquet").to_pylist()
        with tempfile.TemporaryDirectory() as scratch:
            tar = Path(scratch, "shard.tar")
            try:
                failures = crawler.fetch(links, tar)
            except MaskmillError as error:
                raise MaskmillError(
                    f"{self.work}: {error} shard {shard}. Its message is above. Run the same "
                    "command to resume."
                ) from None
            images = len(links) - failures.total()
            print(f"Shard {shard}: {images} of {len(links)} images.", flush=True)
            if images > images_to_beat:
                shard_path = self._finished_shards / f"{shard:05d}.tar"
                record_path = shard_path.with_suffix(".json")
                record_path.unlink(missing_ok=True)
                remove_partials(self._finished_shards, f"{shard_path.stem}.*")
                with atomic(shard_path) as partial:
                    shutil.copyfile(tar, partial)
                counts = {
                    "rows": len(links),
                    "images": images,
                    "dead": dict(failures.most_common(100)),
                }
                content = {"bytes": tar.stat().st_size, "sha256": checksum(tar)}
                write_json(record_path, "crawl", counts | content)

    def finish(self, program: str, min_coverage: float, threads: int = THREADS) -> dict[str, Any]:
        """Retry missing and empty shards, and `_publish` them all."""
        self.fetch_shards(1, 1, program, 0, lambda *_: None, threads)
        listing = self.listing
        records = {f"{n:05d}.tar": self._shard_record(n) or {} for n in range(listing["shards"])}
        try:
            return self._publish(
                self._finished_shards, records, listing["listed"], min_coverage, {}
            )
        except InputError:
            # Without their receipts, the workflow runs the crawling jobs again.
            for receipt in self.work.glob("*-of-*"):
                receipt.unlink()
            raise

    def _publish(
        self, folder: Path, records: dict[str, Any], listed: int, min_coverage: float, origin: dict
    ) -> dict[str, Any]:
        """Check the coverage of the shards in `folder`, and rename it to SOURCE-shards.

        Return the numbers of `listed` rows and of `images`, and under `dead` the number of failed
        links for each of the ten commonest reasons.
        """
        failures = Counter[str]()
        for record in records.values():
            failures.update(record.pop("dead", ()))
        images = sum(record["images"] for record in records.values())
        require_coverage(self.shards, images, listed, min_coverage, failures)
        summary = {"listed": listed, "images": images, "dead": dict(failures.most_common(10))}
        write_json(folder / CRAWL_FILE, "crawl", summary | origin | {"shards": records})
        folder.replace(self.shards)
        return summary

    @contextmanager
    def _explain_hub_errors(self, dataset: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # huggingface_hub's errors and its HTTP client's share no base.
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self.shards}: cannot get {dataset} from Hugging Face ({reason}). Run the same "
                "command to resume. If the data set is gated, log in with `hf auth login`. You can "
                "also name a folder of shards, or another copy, as "
                f"`{self.shards.parent.name}/{self.shards.name}` in `mirrors`."
            ) from None

    def _list_copy(self, dataset: str) -> dict[str, Any]:
        """Return the data set's revision, and the size and checksum of each training shard.

        Only the first call asks Hugging Face, so that a resumed download keeps to one revision.
        """
        from huggingface_hub import HfApi

        path = self.work / "copy.json"
        if path.exists() and (saved := read_json(path, "crawl"))["asked"] == dataset:
            return saved
        name, _, revision = dataset.partition("@")
        with self._explain_hub_errors(dataset):
            info = HfApi().dataset_info(name, revision=revision or None, files_metadata=True)
        files = {
            file.rfilename: {"bytes": file.size, "sha256": file.lfs.sha256 if file.lfs else None}
            for file in info.siblings or ()
            if file.rfilename.endswith(".tar") and "validation" not in file.rfilename
        }
        if not files:
            raise InputError(
                f"{dataset}: it has no .tar file. Name a data set of webdataset shards."
            )
        shutil.rmtree(self.work / "copy", ignore_errors=True)
        listing = {"asked": dataset, "from": name, "revision": info.sha, "files": files}
        write_json(path, "crawl", listing)
        return listing

    def fetch_copy(
        self, dataset: str, listed: int, min_coverage: float, report: Callable[[int, int], None]
    ) -> dict[str, Any]:
        """Download ready-made shards in place of a crawl. Return a summary, as `finish` does.

        dataset: OWNER/NAME or OWNER/NAME@REVISION on Hugging Face.
        listed: the number of URLs in the published list, against which coverage is measured.
        """
        from huggingface_hub import hf_hub_download

        folder = self.work / "copy"

        def fetch(name: str) -> dict[str, Any]:
            with self._explain_hub_errors(dataset):  # The library resumes, and skips a whole file.
                where = {"repo_type": "dataset", "revision": copy["revision"], "local_dir": folder}
                hf_hub_download(copy["from"], name, **where)
            record = {"bytes": (folder / name).stat().st_size, "sha256": checksum(folder / name)}
            if files[name]["sha256"] not in (None, record["sha256"]):
                (folder / name).unlink()
                raise InputError(f"{folder / name}: the shard arrived damaged. Run this again.")
            return record | {"images": sum(map(is_image, Archive(folder / name)))}

        with lease(self.work), ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            copy = self._list_copy(dataset)
            files = copy["files"]
            needed = sum(
                files[name]["bytes"] or 0 for name in files if not (folder / name).exists()
            )
            if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
                raise InputError(
                    f"{folder}: the shards need {needed / 1e9:,.1f} GB more, and {free / 1e9:,.1f} "
                    "GB are free. Make room, or give data=DIR another folder."
                )
            records = {}
            for name, record in zip(files, pool.map(fetch, files), strict=True):
                records[name] = record
                report(len(records), len(files))
            origin = {key: copy[key] for key in ("from", "revision")}
            summary = self._publish(folder, records, listed, min_coverage, origin)
        shutil.rmtree(self.shards / ".cache", ignore_errors=True)
        return summary
