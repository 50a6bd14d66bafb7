"""From a list of URLs to webdataset shards, one shard at a time.

SOURCE-links/    the list in pieces, and the finished shards until all are there
SOURCE-shards/   appears whole, with crawl.json
"""

import itertools
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from maskmill.data.fetch.img2dataset import Crawler
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.rows import as_text
from maskmill.errors import InputError, MaskmillError
from maskmill.files import atomic, checksum, read_json, remove_partials, write_json

LIST_FILE = "links.json"
CRAWL_FILE = "crawl.json"
ROWS_PER_SHARD = 10_000
THREADS = 16  # of a crawl that is started by hand
_FAR_UNDER = 0.5  # of min_coverage; a crawl under this would not recover


def _reasons(dead: Mapping[str, int]) -> str:
    return "".join(f"\n  {count:,} x {why}" for why, count in Counter(dead).most_common(5))


def require_coverage(
    where: Path, images: int, listed: int, least: float, dead: Mapping[str, int] | None = None
) -> None:
    if images < max(1, least * listed):
        raise InputError(
            f"{where}: {images:,} of the {listed:,} listed images are here "
            f"({images / listed:.1%}), and the study's min_coverage for them is {least:g}. If the "
            "network was down or shards are missing, mend that and run the same command. "
            "Otherwise lower min_coverage, or do without this data set, as docs/fetching.md shows."
            + _reasons(dead or {})
        )


class Crawl:
    def __init__(self, shards: Path) -> None:
        self.shards = shards
        self.work = shards.with_name(shards.name.removesuffix("-shards") + "-links")
        self._done = self.work / "shards"

    def split_list(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        listed = shards = 0

        def links() -> Iterator[dict[str, str]]:
            nonlocal listed
            for place, row in open_table(path).rows:
                if str(row.get("split") or "train").lower() != "train":
                    continue  # A folder of lists has the validation set too.
                url, caption = (as_text(row.get(role), role, place) for role in ("image", "text"))
                listed += 1
                # img2dataset would also open a file: URL.
                if caption and re.match("https?://", url, re.IGNORECASE):
                    yield {"url": url, "caption": caption}

        rows = links()
        while piece := list(itertools.islice(rows, ROWS_PER_SHARD)):
            with atomic(self.work / f"{shards:05d}.parquet") as partial:
                pq.write_table(pa.Table.from_pylist(piece), partial)
            shards += 1
        if not shards:
            raise InputError(f"{path}: holds no URL with a caption. Check that it is the list.")
        write_json(self.work / LIST_FILE, "crawl", {"listed": listed, "shards": shards})

    @property
    def listing(self) -> dict[str, Any]:
        return read_json(self.work / LIST_FILE, "crawl")

    def _outcome(self, shard: int) -> dict[str, Any] | None:
        path = self._done / f"{shard:05d}.json"
        whole = path.exists() and path.with_suffix(".tar").exists()
        return read_json(path, "crawl") if whole else None

    def gather(
        self,
        job: int,
        jobs: int,
        program: str,
        least: float,
        report: Callable,
        threads: int = THREADS,
    ) -> None:
        """This job's shards: the new ones, and again those that came back poor."""
        count, crawler = self.listing["shards"], Crawler(program, threads, ROWS_PER_SHARD)
        images, rows, dead = 0, 0, Counter[str]()
        for shard in range(job - 1, count, jobs):
            before = self._outcome(shard)
            if not before or before["images"] < max(1, least * before["rows"]):
                self._fetch(shard, crawler, before["images"] if before else -1)
            report(len(list(self._done.glob("*.json"))), count)
            outcome = self._outcome(shard) or {}
            images, rows = images + outcome["images"], rows + outcome["rows"]
            dead.update(outcome["dead"])
            if images < _FAR_UNDER * least * rows:
                raise InputError(
                    f"{self.shards}: the crawl stops early, as only {images:,} of its first "
                    f"{rows:,} links ({images / rows:.1%}) gave an image, and min_coverage is "
                    f"{least:g}. After many 429s, lower the data set's `threads` and `jobs`. Or "
                    "lower min_coverage, or do without this data set, as docs/fetching.md shows. "
                    f"The same command goes on from here.{_reasons(dead)}"
                )

    def _fetch(self, shard: int, crawler: Crawler, to_beat: int) -> None:
        import pyarrow.parquet as pq

        links = pq.read_table(self.work / f"{shard:05d}.parquet").to_pylist()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                tar, failures = crawler.fetch(links, Path(scratch))
            except MaskmillError as error:
                raise MaskmillError(
                    f"{self.work}: {error} shard {shard}. Its message is above. Run the same "
                    "command to go on."
                ) from None
            images = len(links) - failures.total()
            print(f"Shard {shard}: {images} of {len(links)} images.", flush=True)
            if images > to_beat:
                place = self._done / f"{shard:05d}.tar"
                place.with_suffix(".json").unlink(missing_ok=True)
                remove_partials(self._done, f"{place.stem}.*")
                with atomic(place) as partial:
                    shutil.copyfile(tar, partial)
                outcome = {"rows": len(links), "images": images, "bytes": tar.stat().st_size}
                more = {"sha256": checksum(tar), "dead": dict(failures.most_common(100))}
                write_json(place.with_suffix(".json"), "crawl", outcome | more)

    def close(self, program: str, least: float, threads: int = THREADS) -> dict[str, Any]:
        """Try missing and empty shards once more. If enough came, put the shards in place."""
        self.gather(1, 1, program, 0, lambda *_: None, threads)
        listing, dead = self.listing, Counter[str]()
        outcomes = {f"{n:05d}.tar": self._outcome(n) or {} for n in range(listing["shards"])}
        for outcome in outcomes.values():
            dead.update(outcome.pop("dead"))
        images = sum(outcome["images"] for outcome in outcomes.values())
        try:
            require_coverage(self.shards, images, listing["listed"], least, dead)
        except InputError:
            for receipt in self.work.glob("*-of-*"):  # So that the jobs run again.
                receipt.unlink()
            raise
        facts = {"listed": listing["listed"], "images": images, "dead": dict(dead.most_common(10))}
        write_json(self._done / CRAWL_FILE, "crawl", facts | {"shards": outcomes})
        self._done.replace(self.shards)
        return facts
