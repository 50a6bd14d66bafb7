"""One shard's images, through img2dataset.

Its own retries follow at once, whatever the host has said. So each call tries a link once, and
the links that are worth it get further calls, after a pause and with fewer threads.
"""

import os
import re
import subprocess
import tarfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from maskmill import limits
from maskmill.errors import MaskmillError

PAUSES = (30, 120, 480)  # seconds, before each further call for links that were told to slow down
_SLOW_DOWN = re.compile(r"HTTP Error (429|503)")
_PASSING = re.compile(r"HTTP Error (408|5\d\d)|timed out|reset|closed connection", re.IGNORECASE)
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
    "retries": 0,
}


class Crawler:
    """It keeps its pace from shard to shard: half the threads after a 429, and then up again."""

    def __init__(self, program: str, threads: int, rows_per_shard: int) -> None:
        self._program, self._rows = program, rows_per_shard
        self._most = self.threads = threads

    def _call(self, links: list[dict[str, str]], scratch: Path, number: int) -> dict[int, str]:
        """Write a tar in scratch/callNUMBER. Return why each row failed, for those that did."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(links), scratch / "list.parquet")
        options: dict[str, Any] = {"url_list": "list.parquet", "output_folder": f"call{number}"}
        options |= {"number_sample_per_shard": self._rows, "thread_count": self.threads}
        subprocess.run(
            [self._program, *(f"--{name}={value}" for name, value in (options | _OPTIONS).items())],
            cwd=scratch,
            env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"},
            check=False,  # It exits with 0 after an interrupt. Its statistics come last.
        )
        if not (scratch / f"call{number}/00000_stats.json").exists():
            raise MaskmillError("img2dataset did not finish")
        rows = pq.read_table(scratch / f"call{number}/00000.parquet").to_pylist()
        return {int(r["key"]): str(r["error_message"]) for r in rows if r["status"] != "success"}

    def fetch(self, links: list[dict[str, str]], scratch: Path) -> tuple[Path, Counter[str]]:
        """Return a tar of the images that came, in `scratch`, and the others' count by reason."""
        failures = self._call(links, scratch, 0)
        if not any(map(_SLOW_DOWN.search, failures.values())):
            self.threads = min(self._most, self.threads + 1)
        tar = scratch / "call0/00000.tar"
        for number, pause in enumerate(PAUSES, start=1):
            again = {row for row, why in failures.items() if _SLOW_DOWN.search(why)}
            if again:
                self.threads = max(1, self.threads // 2)
                print(
                    f"{len(again):,} links were told to slow down. They are tried again in {pause} "
                    f"s, with {self.threads} thread(s).",
                    flush=True,
                )
                time.sleep(pause)
            if number == 1:
                again |= {row for row, why in failures.items() if _PASSING.search(why)}
            if not again:
                break
            # A row keeps its place in the list, which is its key. With no URL it fails at once.
            some = [link if n in again else link | {"url": ""} for n, link in enumerate(links)]
            still = self._call(some, scratch, number)
            failures = {
                row: still[row] if row in again else why
                for row, why in failures.items()
                if row in still
            }
            _append(scratch / f"call{number}/00000.tar", tar)
        return tar, Counter(failures.values())


def _append(more: Path, to: Path) -> None:
    with tarfile.open(more) as source, tarfile.open(to, "a") as target:
        for member in source:
            target.addfile(member, source.extractfile(member))
