"""From a list of URLs to webdataset shards, one call of img2dataset per shard.

SOURCE-links/    the list in pieces, and the finished shards until all are there
SOURCE-shards/   appears whole, with crawl.json
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from maskmill import limits
from maskmill.data.readers.detection import open_table
from maskmill.data.readers.rows import as_text
from maskmill.errors import InputError, MaskmillError
from maskmill.files import atomic, checksum, read_json, remove_partials, write_json

LIST_FILE = "links.json"
CRAWL_FILE = "crawl.json"
ROWS_PER_SHARD = 10_000
_OPTIONS = {
    "input_format": "parquet",
    "caption_col": "caption",
    "output_format": "webdataset",
    # Its default pads every image to a white square. ViLT scales the short side to 384.
    "resize_mode": "keep_ratio",
    "image_size": 384,
    "resize_only_if_bigger": True,
    "max_image_area": limits.PIXELS,
    "extract_exif": False,
    "thread_count": 64,
    "retries": 1,
}


def require_coverage(where: Path, images: int, listed: int, least: float) -> None:
    if images < max(1, least * listed):
        raise InputError(
            f"{where}: {images:,} of the {listed:,} listed images are here "
            f"({images / listed:.1%}), and the study's min_coverage for them is {least:g}. If the "
            "network was down or shards are missing, mend that and run the same command. "
            "Otherwise lower min_coverage."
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

    def gather(self, job: int, jobs: int, program: str, least: float, report: Callable) -> None:
        """This job's shards: the new ones, and again those that came back poor."""
        count = self.listing["shards"]
        for shard in range(job - 1, count, jobs):
            before = self._outcome(shard)
            if not before or before["images"] < max(1, least * before["rows"]):
                self._fetch(shard, program, before["images"] if before else -1)
            report(len(list(self._done.glob("*.json"))), count)

    def _fetch(self, shard: int, program: str, to_beat: int) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(self.work / f"{shard:05d}.parquet", Path(scratch, "list.parquet"))
            options = {"url_list": "list.parquet", "output_folder": "out", **_OPTIONS}
            options["number_sample_per_shard"] = ROWS_PER_SHARD
            subprocess.run(
                [program, *(f"--{name}={value}" for name, value in options.items())],
                cwd=scratch,
                env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"},
                check=False,  # It exits with 0 after an interrupt. Its statistics come last.
            )
            tar, stats = Path(scratch, "out/00000.tar"), Path(scratch, "out/00000_stats.json")
            if not stats.exists():
                raise MaskmillError(
                    f"{self.work}: img2dataset did not finish shard {shard}. Its message is above. "
                    "Run the same command to go on."
                )
            told = json.loads(stats.read_text())
            outcome = {"rows": told["count"], "images": told["successes"]}
            print(f"Shard {shard}: {outcome['images']} of {outcome['rows']} images.", flush=True)
            if outcome["images"] > to_beat:
                place = self._done / f"{shard:05d}.tar"
                place.with_suffix(".json").unlink(missing_ok=True)
                remove_partials(self._done, f"{place.stem}.*")
                with atomic(place) as partial:
                    shutil.copyfile(tar, partial)
                failures = {why: n for why, n in told["status_dict"].items() if why != "success"}
                outcome |= {"bytes": tar.stat().st_size, "sha256": checksum(tar), "dead": failures}
                write_json(place.with_suffix(".json"), "crawl", outcome)

    def close(self, program: str, least: float) -> dict[str, Any]:
        """Try missing and empty shards once more. If enough came, put the shards in place."""
        self.gather(1, 1, program, 0, lambda *_: None)
        listing, dead = self.listing, Counter[str]()
        outcomes = {f"{n:05d}.tar": self._outcome(n) or {} for n in range(listing["shards"])}
        for outcome in outcomes.values():
            dead.update(outcome.pop("dead"))
        images = sum(outcome["images"] for outcome in outcomes.values())
        try:
            require_coverage(self.shards, images, listing["listed"], least)
        except InputError:
            for receipt in self.work.glob("*-of-*"):  # So that the jobs run again.
                receipt.unlink()
            raise
        facts = {"listed": listing["listed"], "images": images, "dead": dict(dead.most_common(10))}
        write_json(self._done / CRAWL_FILE, "crawl", facts | {"shards": outcomes})
        self._done.replace(self.shards)
        return facts
