"""How far each run has come: written by its job, read by the display."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from maskmill.data.fetching.download import Download
from maskmill.study.plan import Plan

PROGRESS_FILE = "progress.json"
# A job that has written nothing for this long is taken to be gone.
_SILENT_SECONDS = 600


class Reporter:
    """Writes a run's progress, at most once a second. Nothing depends on this file."""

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
            self._path.write_text(json.dumps(state))
            self._written = now


def mark_failed(folder: Path) -> None:
    (folder / PROGRESS_FILE).write_text(json.dumps({"state": "failed"}))


@dataclass(frozen=True)
class RunState:
    name: str
    state: str  # waiting, training, scoring, stopped, failed or done
    done: int = 0
    total: int = 0
    seconds_left: float | None = None


def run_states(plan: Plan) -> list[RunState]:
    states = []
    for recipe in plan.runs:
        path = plan.places.folder(recipe) / PROGRESS_FILE
        try:
            known = json.loads(path.read_text())
            if known["state"] != "failed" and time.time() - path.stat().st_mtime > _SILENT_SECONDS:
                known |= {"state": "stopped", "seconds_left": None}
        except (OSError, ValueError):  # Not started, or being written at this moment.
            known = {"state": "waiting"}
        states.append(RunState(recipe.name, **({"state": "done"} if plan.done(recipe) else known)))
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
            None, (data.crawl and data.crawl.work, plan.places.folder(data.store))
        ):
            with suppress(OSError, ValueError):
                known = json.loads((folder / PROGRESS_FILE).read_text())
                states.append(RunState(folder.name, **known))
    return list({state.name: state for state in states}.values())


def _bar(done: int, total: int) -> str:
    filled = min(16, 16 * done // total)
    return f"[{'#' * filled}{'.' * (16 - filled)}] {done}/{total}"


def render(
    name: str, states: list[RunState], data: list[RunState], hide: tuple[str, ...] = ()
) -> Group:
    finished = sum(run.state == "done" for run in states)
    table = Table(box=None, show_header=False)
    table.add_column(overflow="fold")
    for run in (run for run in data + states if run.state not in hide):
        left = (
            ""
            if run.seconds_left is None
            else f" {timedelta(seconds=round(run.seconds_left))} left"
        )
        bar = _bar(run.done, run.total) + left if run.total else ""
        table.add_row(Text(run.name), run.state, Text(bar))
    heading = Text(f"{name} {_bar(finished, len(states))} runs done", style="bold cyan")
    return Group(heading, table) if table.row_count else Group(heading)


def show_progress(plan: Plan) -> None:
    """Print progress between Snakemake's own messages, less often as the hours pass."""

    def watch() -> None:
        console, started, shown = Console(stderr=True), time.monotonic(), None
        console.width = console.width if console.is_terminal else 120
        while True:
            time.sleep(min(600, max(10, (time.monotonic() - started) / 40)))
            if (states := (run_states(plan), data_states(plan))) != shown:
                console.print(render(plan.name, *(shown := states), ("done", "waiting", "stopped")))

    threading.Thread(target=watch, daemon=True).start()
