"""Download one shard's images with img2dataset.

img2dataset's own retries follow at once, even when a host has asked it to slow down. So each call
of img2dataset tries a link once, and links that may work later get further calls.
"""

import os
import re
import subprocess
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from maskmill.core import limits
from maskmill.core.errors import MaskmillError

PAUSES = (30, 120, 480)  # seconds to wait before each retry of the links that were rate-limited
# A host is waited for only if it has refused at least this share of a shard's links.
_WORTH_WAITING = 0.02
_RATE_LIMITED = re.compile(r"HTTP Error (429|503)")
_TRANSIENT = re.compile(
    r"HTTP Error (408|429|5\d\d)|timed out|reset|closed connection", re.IGNORECASE
)
_OPTIONS: dict[str, Any] = {
    "url_list": "list.parquet",
    "output_folder": "out",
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
    """Runs img2dataset on one shard after another, slowing down for the hosts that ask for it.

    Such a host's links get calls of their own. Each refusal halves their threads, and each shard
    without one adds a thread. All other links keep the full number.
    """

    def __init__(self, program: str, threads: int) -> None:
        self._program = program
        self._threads = threads
        self._slowed: dict[str, int] = {}  # the threads of each host that has fewer
        self._down: set[str] = set()  # the hosts for which waiting has brought nothing

    def _run(self, links: list[dict[str, str]], threads: int, tar: Path) -> dict[int, str]:
        """Run img2dataset, and add the images to `tar`. Return each failed row's error."""
        with tempfile.TemporaryDirectory(dir=tar.parent) as scratch:
            pq.write_table(pa.Table.from_pylist(links), Path(scratch, "list.parquet"))
            options = _OPTIONS | {"number_sample_per_shard": len(links), "thread_count": threads}
            subprocess.run(
                [self._program, *(f"--{name}={value}" for name, value in options.items())],
                cwd=scratch,
                env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"},
                check=False,
            )
            out = Path(scratch, "out")
            # img2dataset exits with 0 even after an interrupt, but it writes its statistics last.
            if not (out / "00000_stats.json").exists():
                raise MaskmillError("img2dataset did not finish")
            with tarfile.open(out / "00000.tar") as source, tarfile.open(tar, "a") as target:
                for member in source:
                    target.addfile(member, source.extractfile(member))
            rows = pq.read_table(out / "00000.parquet").to_pylist()
        return {int(r["key"]): str(r["error_message"]) for r in rows if r["status"] != "success"}

    def fetch(self, links: list[dict[str, str]], tar: Path) -> Counter[str]:
        """Download the images of `links`, each with a `url` and a `caption`, to the file `tar`.

        Return the number of failed links for each reason.
        """
        hosts = [link["url"].split("/")[2].lower() for link in links]
        failures = dict.fromkeys(range(len(links)), "not tried")

        def attempt(rows: Collection[int]) -> None:
            slow = {row for row in rows if hosts[row] in self._slowed}
            for part in filter(None, (set(rows) - slow, slow)):
                threads = min(self._slowed.get(hosts[row], self._threads) for row in part)
                # A row's position in the list is its key in the shard, so every row stays in the
                # list. Those that are not tried get an empty URL, which fails at once.
                listed = [each if n in part else each | {"url": ""} for n, each in enumerate(links)]
                errors = self._run(listed, threads, tar)
                for row in part:
                    del failures[row]
                failures.update({row: errors[row] for row in part & errors.keys()})

        def limited(among: Collection[str]) -> list[int]:
            refused = (row for row, reason in failures.items() if _RATE_LIMITED.search(reason))
            return [row for row in refused if hosts[row] in among]

        attempt(list(failures))
        refusals = Counter(hosts[row] for row in limited(set(hosts) - self._down))
        busy = {host: n for host, n in refusals.items() if n >= _WORTH_WAITING * len(links)}
        grown = {host: n + (host not in busy) for host, n in self._slowed.items()}
        self._slowed = {host: n for host, n in grown.items() if n < self._threads}
        passing = (row for row, reason in failures.items() if _TRANSIENT.search(reason))
        attempt([row for row in passing if hosts[row] not in busy])
        for pause in PAUSES:
            if not (rows := limited(busy)):
                break
            for host in sorted({hosts[row] for row in rows}):
                threads = self._slowed[host] = max(1, self._slowed.get(host, self._threads) // 2)
                print(f"{host} is tried again in {pause} s, with {threads} thread(s).", flush=True)
            time.sleep(pause)
            attempt(rows)
        for host, refused in busy.items():
            # For a host with most of the links, there is nothing better to do than to wait again.
            if len(limited([host])) == refused and hosts.count(host) <= len(links) / 2:
                self._down.add(host)
                del self._slowed[host]
        return Counter(failures.values())
