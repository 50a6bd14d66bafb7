"""Download one shard's images with img2dataset.

img2dataset's own retries follow at once, even when the host has asked it to slow down. So each
call of img2dataset tries a link once, and links that may work later get further calls. If a host
asked to slow down, those calls come after a pause and use fewer threads.
"""

import os
import re
import subprocess
import tarfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from maskmill.core import limits
from maskmill.core.errors import MaskmillError

PAUSES = (30, 120, 480)  # seconds to wait before each retry of the links that were rate-limited
_RATE_LIMITED = re.compile(r"HTTP Error (429|503)")
_TRANSIENT = re.compile(r"HTTP Error (408|5\d\d)|timed out|reset|closed connection", re.IGNORECASE)
_OPTIONS = {
    "input_format": "parquet",
    "caption_col": "caption",
    "output_format": "webdataset",
    # By default img2dataset pads every image to a white square. ViLT scales the short side to 384.
    "resize_mode": "keep_ratio",
    "image_size": 384,
    "resize_only_if_bigger": True,
    "max_image_area": limits.PIXELS,
    "extract_exif": False,
    "retries": 0,
}


class Crawler:
    """Runs img2dataset on one shard after another, adapting the number of threads.

    Rate limiting halves the threads. Each shard without it adds one, up to the initial number.
    """

    def __init__(self, program: str, threads: int, rows_per_shard: int) -> None:
        self._program = program
        self._rows_per_shard = rows_per_shard
        self._max_threads = threads
        self.threads = threads

    def _run(self, links: list[dict[str, str]], scratch: Path, attempt: int) -> dict[int, str]:
        """Run img2dataset, writing a tar in scratch/callATTEMPT. Return each failed row's error."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.Table.from_pylist(links), scratch / "list.parquet")
        options: dict[str, Any] = {
            "url_list": "list.parquet",
            "output_folder": f"call{attempt}",
            "number_sample_per_shard": self._rows_per_shard,
            "thread_count": self.threads,
            **_OPTIONS,
        }
        subprocess.run(
            [self._program, *(f"--{name}={value}" for name, value in options.items())],
            cwd=scratch,
            env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"},
            check=False,
        )
        # img2dataset exits with 0 even after an interrupt, but it writes its statistics last.
        if not (scratch / f"call{attempt}/00000_stats.json").exists():
            raise MaskmillError("img2dataset did not finish")
        rows = pq.read_table(scratch / f"call{attempt}/00000.parquet").to_pylist()
        failed = (row for row in rows if row["status"] != "success")
        return {int(row["key"]): str(row["error_message"]) for row in failed}

    def fetch(self, links: list[dict[str, str]], scratch: Path) -> tuple[Path, Counter[str]]:
        """Download the images of `links`, each of which has a `url` and a `caption`.

        Returns a tar of the images, in `scratch`, and the number of failed links for each reason.
        """
        failures = self._run(links, scratch, 0)
        if not any(map(_RATE_LIMITED.search, failures.values())):
            self.threads = min(self._max_threads, self.threads + 1)
        tar = scratch / "call0/00000.tar"
        for attempt, pause in enumerate(PAUSES, start=1):
            to_retry = {row for row, reason in failures.items() if _RATE_LIMITED.search(reason)}
            if to_retry:
                self.threads = max(1, self.threads // 2)
                print(
                    f"{len(to_retry):,} links were rate-limited. They are tried again in {pause} "
                    f"s, with {self.threads} thread(s).",
                    flush=True,
                )
                time.sleep(pause)
            if attempt == 1:  # Other transient errors get only this one retry.
                to_retry |= {row for row, reason in failures.items() if _TRANSIENT.search(reason)}
            if not to_retry:
                break
            # A row's position in the list is its key in the shard, so every row stays in the list.
            # Those that are not retried get an empty URL, which fails at once.
            retry_links = [
                link if row in to_retry else link | {"url": ""} for row, link in enumerate(links)
            ]
            new_failures = self._run(retry_links, scratch, attempt)
            failures = {
                row: new_failures[row] if row in to_retry else reason
                for row, reason in failures.items()
                if row in new_failures
            }
            _append_tar(scratch / f"call{attempt}/00000.tar", tar)
        return tar, Counter(failures.values())


def _append_tar(source_path: Path, target_path: Path) -> None:
    with tarfile.open(source_path) as source, tarfile.open(target_path, "a") as target:
        for member in source:
            target.addfile(member, source.extractfile(member))
