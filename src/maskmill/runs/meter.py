"""What a job writes as it runs: its progress, and the device time that it has spent."""

import itertools
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from maskmill.core.files import write_text

PROGRESS_FILE = "progress.json"
LOG_FILE = "log.txt"
_SPENT_FILE = "device-seconds.json"
_TICK_SECONDS = 10
_COUNTS_PER_TICK = 20  # of the jobs that share the GPU
_COUNTS_PER_CHECK = 4


class Reporter:
    """Writes a job's progress, at most once a second. No result depends on this file."""

    def __init__(self, folder: Path, phase: str) -> None:
        self._path = folder / PROGRESS_FILE
        self._phase = phase
        self._first_report: tuple[float, int] | None = None  # its time, and its `done`
        self._last_written = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.time()
        self._first_report = self._first_report or (now, done)
        if now - self._last_written < 1:
            return
        first_time, first_done = self._first_report
        seconds_left = None
        if done > first_done:
            seconds_left = (now - first_time) * (total - done) / (done - first_done)
        state = {"state": self._phase, "done": done, "total": total, "seconds_left": seconds_left}
        with suppress(OSError):
            self._path.write_text(json.dumps(state))
        self._last_written = now


def read_or_empty(folder: Path, name: str = PROGRESS_FILE) -> dict[str, Any]:
    try:
        return json.loads((folder / name).read_text())
    except (OSError, ValueError):  # Not started, or being written at this moment.
        return {}


def mark(folder: Path, state: str) -> None:
    """Set the state in a run's progress file, keeping its count of steps."""
    known = read_or_empty(folder) | {"state": state, "seconds_left": None}
    with suppress(OSError):
        (folder / PROGRESS_FILE).write_text(json.dumps(known))


class Meter:
    """Counts the device time of one attempt at a run, saving it as it goes.

    An attempt that is killed is thus counted too. Nothing is saved until `writes` is set.
    sharers: returns how many jobs share the device now. Each counts its part of the time.
    """

    def __init__(self, folder: Path, devices: int, sharers: Callable[[], int] = lambda: 1) -> None:
        self._folder = folder
        self._devices = devices
        self.writes = False
        self.scoring_seconds = 0.0
        self.on_progress: Callable[[], None] = lambda: None
        self._sharers = sharers
        # The ledger finds a Slurm job's attempts by this prefix.
        self._attempt = f"{os.environ.get('SLURM_JOB_ID', '')}.{uuid.uuid4().hex[:8]}"
        self._seconds = 0.0
        self._counted_at = time.monotonic()

    def _count(self) -> None:
        now = time.monotonic()
        self._seconds += self._devices * (now - self._counted_at) / self._sharers()
        self._counted_at = now

    def tick(self) -> None:
        """Save this attempt's device-seconds so far."""
        self._count()
        if self.writes:
            spent = seconds_by_attempt(self._folder) | {self._attempt: round(self._seconds, 1)}
            with suppress(OSError):
                write_text(self._folder / _SPENT_FILE, json.dumps(spent))

    @contextmanager
    def running(self, check: Callable[[], None]) -> Iterator[None]:
        """Tick and `check` in a thread, so that the time of a job that hangs is counted too."""
        ended = threading.Event()

        def count() -> None:
            for number in itertools.count(1):
                if ended.wait(_TICK_SECONDS / _COUNTS_PER_TICK):
                    return
                self._count()
                if number % _COUNTS_PER_TICK == 0:
                    self.tick()
                if number % _COUNTS_PER_CHECK == 0:
                    check()

        thread = threading.Thread(target=count, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.tick()

    def total(self) -> float:
        """Return the saved device-seconds of all attempts at this run."""
        return sum(seconds_by_attempt(self._folder).values())

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Add the time spent in this block to `scoring_seconds`."""
        started = time.monotonic()
        yield
        self.scoring_seconds += time.monotonic() - started

    def reporter(self, phase: str) -> Callable[[int, int], None]:
        """Return a function of (done, total) that reports the progress of `phase`."""
        reporter = Reporter(self._folder, phase)

        def report(done: int, total: int) -> None:
            self.on_progress()
            if self.writes:
                reporter(done, total)

        return report


def seconds_by_attempt(folder: Path) -> dict[str, float]:
    """Return the device-seconds of each attempt at the run in `folder`."""
    return read_or_empty(folder, _SPENT_FILE)


def hours_spent(folder: Path) -> float:
    """Return the device-hours of all attempts at the run in `folder`."""
    return sum(seconds_by_attempt(folder).values()) / 3600
