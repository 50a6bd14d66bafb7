"""Showing a study's progress: redrawn on a terminal, in a few lines in a pipe, or in a file."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text
from tabulate import tabulate

from maskmill.core.files import write_text
from maskmill.planning.plan import Plan
from maskmill.planning.status import RunState, data_states, run_states

# `Study.run` names a file in this variable, and shows what the workflow writes to that file.
STATE_VARIABLE = "MASKMILL_STATE_FILE"
_BAR_WIDTH = 16
_MOST_ROWS = 12
_PIPED_LINES = 10


def _bar(done: int, total: int) -> str:
    filled = min(_BAR_WIDTH, _BAR_WIDTH * done // max(1, total))
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] {done}/{total}"


def _finished(runs: Sequence[RunState]) -> int:
    return sum(run.state == "done" for run in runs)


def heading(study: str, runs: Sequence[RunState]) -> str:
    return f"{study} {_bar(_finished(runs), len(runs))} runs done"


def state_table(states: Sequence[RunState], detailed: bool = False) -> str:
    """Return a line for each run. `detailed` adds its hours, its Slurm job and its log."""
    rows = []
    for run in states:
        progress = _bar(run.done, run.total) if run.total else ""
        if run.total and run.seconds_left is not None:
            progress += f" {timedelta(seconds=round(run.seconds_left))} left"
        name = f"{run.name} (+{run.variant})" if run.variant else run.name
        row = [name, run.state, progress]
        if detailed:
            row.append(f"{run.device_hours:.2f} h" if run.device_hours else "")
            reason = f" ({run.slurm_reason})" if run.slurm_reason else ""
            row.append(f"job {run.slurm_job}{reason}" if run.slurm_job else "")
            row.append(run.log or "")
        rows.append(row)
    return tabulate(rows, tablefmt="plain", disable_numparse=True) if rows else ""


class ProgressDisplay:
    """A thread that shows the runs' progress. `describe_jobs` says what Snakemake is running."""

    def __init__(self, plan: Plan, describe_jobs: Callable[[], str], may_redraw: bool) -> None:
        self._plan = plan
        self._describe_jobs = describe_jobs
        self._state_file = os.environ.get(STATE_VARIABLE)
        self._live: Live | None = None
        console = Console(stderr=True)
        is_terminal = console.is_terminal and not console.is_dumb_terminal
        if may_redraw and is_terminal and not self._state_file:
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=os.isatty(1))
        self._printed_share = -1  # in tenths of the study's runs
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def start(self) -> None:
        if self._live:
            self._live.start()
        self._thread.start()

    def stop(self) -> None:
        """Show the final state, and give the terminal back."""
        if self._thread.is_alive():
            self._stopping.set()
            self._thread.join()
            self._show()
        if self._live:
            self._live.stop()

    def _follow(self) -> None:
        self._show()
        # Each look reads a file for every run, which a cluster's file system feels.
        while not self._stopping.wait(10 if self._plan.on_slurm else 1):
            self._show()

    def _text(self, runs: list[RunState]) -> str:
        idle = ("done", "waiting", "stopped")
        active = [run for run in data_states(self._plan) + runs if run.state not in idle]
        lines = [heading(self._plan.name, runs), self._describe_jobs()]
        lines.append(state_table(active[:_MOST_ROWS]))
        if len(active) > _MOST_ROWS:
            lines.append(f"and {len(active) - _MOST_ROWS} more")
        return "\n".join(filter(None, lines))

    def _show(self) -> None:
        runs = run_states(self._plan)
        if self._state_file:
            write_text(Path(self._state_file), json.dumps(self._text(runs)))
        elif self._live:
            self._live.update(Text(self._text(runs)), refresh=True)
        else:
            share = _PIPED_LINES * _finished(runs) // max(1, len(runs))
            if share > self._printed_share:
                self._printed_share = share
                Console(stderr=True).print(Text(heading(self._plan.name, runs)), soft_wrap=True)
