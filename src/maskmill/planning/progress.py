"""How far each run has come: written by its job, read by the display."""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskmill.data.fetch.download import Download
from maskmill.files import STEP_FILE, TRAINED_FILE, write_text
from maskmill.planning.paths import OWNER_FILE, RECEIPT_FILE, RESULT_FILE
from maskmill.planning.plan import Plan

PROGRESS_FILE = "progress.json"
LOG_FILE = "log.txt"
_SPENT_FILE = "device-seconds.json"
# A job that has written nothing for this long is taken to be gone.
_SILENT_SECONDS = 600
_TICK_SECONDS = 10


class Reporter:
    """Writes a job's progress, at most once a second. Nothing depends on this file."""

    def __init__(self, folder: Path, phase: str) -> None:
        self._path, self._phase = folder / PROGRESS_FILE, phase
        self._first: tuple[float, int] | None = None
        self._written = 0.0

    def __call__(self, done: int, total: int) -> None:
        now = time.time()
        self._first = self._first or (now, done)
        if now - self._written >= 1:
            since, start = self._first
            left = (now - since) * (total - done) / (done - start) if done > start else None
            state = {"state": self._phase, "done": done, "total": total, "seconds_left": left}
            with suppress(OSError):
                self._path.write_text(json.dumps(state))
            self._written = now


def _known(folder: Path, name: str = PROGRESS_FILE) -> dict[str, Any]:
    try:
        return json.loads((folder / name).read_text())
    except (OSError, ValueError):  # Not started, or being written at this moment.
        return {}


def mark(folder: Path, state: str) -> None:
    known = _known(folder) | {"state": state, "seconds_left": None}
    with suppress(OSError):
        (folder / PROGRESS_FILE).write_text(json.dumps(known))


class Meter:
    """Counts the device time of one attempt at a run, so that a killed one counts too."""

    def __init__(self, folder: Path, devices: int) -> None:
        self._folder, self._devices, self.writes = folder, devices, False
        self.scoring_seconds = 0.0
        self._attempt = uuid.uuid4().hex[:8]
        self._started = time.monotonic()

    def tick(self) -> None:
        if self.writes:
            seconds = {self._attempt: round(self._devices * (time.monotonic() - self._started), 1)}
            with suppress(OSError):
                write_text(self._folder / _SPENT_FILE, json.dumps(self._spent() | seconds))

    @contextmanager
    def running(self, after_tick: Callable[[], None]) -> Iterator[None]:
        """Tick in a thread, so that the time of a job that hangs is counted too."""
        ended = threading.Event()

        def count() -> None:
            while not ended.wait(_TICK_SECONDS):
                self.tick()
                after_tick()

        (thread := threading.Thread(target=count, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.tick()

    def _spent(self) -> dict[str, float]:
        return _known(self._folder, _SPENT_FILE)

    def total(self) -> float:
        return sum(self._spent().values())

    @contextmanager
    def scoring(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.scoring_seconds += time.monotonic() - started

    def reporter(self, phase: str) -> Callable[[int, int], None]:
        reporter = Reporter(self._folder, phase)

        def report(done: int, total: int) -> None:
            if self.writes:
                reporter(done, total)

        return report


def hours_spent(folder: Path) -> float:
    return sum(_known(folder, _SPENT_FILE).values()) / 3600


def progress_mark(plan: Plan, output: Path) -> list[Any]:
    """What the job with this output has saved so far. It changes only with real progress."""
    marks: list[Any] = []
    for run in plan.runs_of(output):
        folder = plan.paths.folder(run)
        marks += [plan.done(run), (folder / TRAINED_FILE).exists()]
        if scratch := plan.paths.scratch(folder):
            scored = 0
            for shard in scratch.glob("scoring/*/*/*.npy"):
                with suppress(FileNotFoundError):  # A begun shard goes once it is whole.
                    scored += shard.stat().st_size
            marks += [_known(scratch, STEP_FILE), scored]
    store = output.parent.parent if output.parent.name == "jobs" else output.parent
    return marks or [len(list(store.glob("parts/*.arrow")))]


@dataclass(frozen=True)
class RunState:
    name: str
    state: str  # waiting, queued, starting, training, scoring, stopped, failed or done
    done: int = 0  # steps, or shards while scoring
    total: int = 0
    seconds_left: float | None = None
    device_hours: float = 0.0
    log: str | None = None
    slurm_job: str | None = None


def _state(folder: Path, job: tuple[str, str] | None, slurm_knows: bool) -> dict[str, Any]:
    known = _known(folder) or {"state": "waiting"}
    at_work = known["state"] in ("training", "scoring")
    if job and job[1] == "PENDING":
        return known | {"state": "queued", "seconds_left": None}
    if job:
        return known if at_work else known | {"state": "starting"}
    with suppress(OSError):
        silent = time.time() - (folder / PROGRESS_FILE).stat().st_mtime > _SILENT_SECONDS
        if at_work and (silent or (slurm_knows and (folder / OWNER_FILE).exists())):
            return known | {"state": "stopped", "seconds_left": None}
    return known


def run_states(plan: Plan, alive: dict[str, tuple[str, str]] | None = None) -> list[RunState]:
    """alive: the id and state of Slurm's unfinished jobs by their comment, if Slurm was asked."""
    job_of = {run.name: receipt for receipt in plan.jobs for run in plan.runs_of(receipt)}
    states = []
    for run in plan.runs:
        folder, receipt = plan.paths.folder(run), job_of.get(run.name)
        group = receipt if receipt and receipt.name != RECEIPT_FILE else None
        label = f"{group.parent.name}_{group.name.rpartition('-')[2]}" if group else run.name
        job = next((j for c, j in (alive or {}).items() if c.endswith((label, run.name))), None)
        known = {"state": "done"} if plan.done(run) else _state(folder, job, alive is not None)
        if plan.done(run):
            known["done"] = known["total"] = (
                _known(folder, RESULT_FILE).get("training", {}).get("steps", 0)
            )
        log = str(folder / LOG_FILE) if (folder / LOG_FILE).exists() else None
        more: dict[str, Any] = {
            "device_hours": hours_spent(folder),
            "log": log,
            "slurm_job": job and job[0],
        }
        states.append(RunState(run.name, **known, **more))
    return states


def data_states(plan: Plan) -> list[RunState]:
    """The downloads, crawls and stores that are under way."""
    states = []
    for data in (data for data in plan.data.sets.values() if not plan.done(data.store)):
        for file in data.downloads():
            with suppress(OSError):  # It may be finishing at this moment.
                if received := (coming := Download(file.path)).received:
                    total = coming.answer.total or file.file.size or received
                    states.append(
                        RunState(file.key, "downloading (MB)", received >> 20, max(1, total >> 20))
                    )
        for folder in filter(
            None, (data.crawl.work if data.crawl else None, plan.paths.folder(data.store))
        ):
            with suppress(OSError, ValueError):
                known = json.loads((folder / PROGRESS_FILE).read_text())
                states.append(RunState(folder.name, **known))
    return list({state.name: state for state in states}.values())
