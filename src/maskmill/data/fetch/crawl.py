"""Turn a list of URLs into webdataset shards, one shard at a time.

SOURCE-links/    holds the list, cut into one piece per shard, and the shards finished so far
SOURCE-shards/   appears only when the crawl is complete, with all shards and crawl.json
"""

import itertools
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.files import atomic, checksum, read_json, remove_partials, write_json
from maskmill.data.fetch.img2dataset import Crawler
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

    Call `split_list` once, then `fetch_shards` in each job, and then `finish` once.
    """

    def __init__(self, shards: Path) -> None:
        self.shards = shards  # SOURCE-shards
        self.work = shards.with_name(shards.name.removesuffix("-shards") + "-links")
        self._finished_shards = self.work / "shards"

    def split_list(self, path: Path) -> None:
        """Cut the list of URLs and captions at `path` into one Parquet file per shard."""
        import pyarrow as pa
        import pyarrow.parquet as pq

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
        crawler = Crawler(program, threads, ROWS_PER_SHARD)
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
        import pyarrow.parquet as pq

        links = pq.read_table(self.work / f"{shard:05d}.parquet").to_pylist()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                tar, failures = crawler.fetch(links, Path(scratch))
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
                record = {
                    "rows": len(links),
                    "images": images,
                    "bytes": tar.stat().st_size,
                    "sha256": checksum(tar),
                    "dead": dict(failures.most_common(100)),
                }
                write_json(record_path, "crawl", record)

    def finish(self, program: str, min_coverage: float, threads: int = THREADS) -> dict[str, Any]:
        """Retry missing and empty shards, check the coverage, and move all to SOURCE-shards.

        Returns the numbers of `listed` rows and of `images`, and under `dead` the number of
        failed links for each of the ten commonest reasons.
        """
        self.fetch_shards(
            job=1, jobs=1, program=program, min_coverage=0, report=lambda *_: None, threads=threads
        )
        listing = self.listing
        records = {f"{n:05d}.tar": self._shard_record(n) or {} for n in range(listing["shards"])}
        failures = Counter[str]()
        for record in records.values():
            failures.update(record.pop("dead"))
        images = sum(record["images"] for record in records.values())
        try:
            require_coverage(self.shards, images, listing["listed"], min_coverage, failures)
        except InputError:
            # Without their receipts, the workflow runs the crawling jobs again.
            for receipt in self.work.glob("*-of-*"):
                receipt.unlink()
            raise
        summary = {
            "listed": listing["listed"],
            "images": images,
            "dead": dict(failures.most_common(10)),
        }
        write_json(self._finished_shards / CRAWL_FILE, "crawl", summary | {"shards": records})
        self._finished_shards.replace(self.shards)
        return summary
