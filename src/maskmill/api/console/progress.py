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
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}]"


def _finished(runs: Sequence[RunState]) -> int:
    return sum(run.state in ("done", "diverged") for run in runs)


def heading(study: str, runs: Sequence[RunState]) -> str:
    """Return a line such as "demo [#...] 3 of 6 models pretrained, 1 of 18 task runs scored"."""
    counts = []
    for stage, words in (("pretraining", "models pretrained"), ("scored", "task runs scored")):
        if of_stage := [run for run in runs if run.stage == stage]:
            counts.append(f"{_finished(of_stage)} of {len(of_stage)} {words}")
    return f"{study} {_bar(_finished(runs), len(runs))} {', '.join(counts)}"


def state_table(states: Sequence[RunState], detailed: bool = False) -> str:
    """Return a line for each run. `detailed` adds its hours, its Slurm job and its log."""
    rows = []
    for run in states:
        progress = f"{_bar(run.done, run.total)} {run.done}/{run.total}" if run.total else ""
        if run.total and run.seconds_left is not None:
            progress += f" {timedelta(seconds=round(run.seconds_left))} left"
        name = f"{run.name} (+{run.variant})" if run.variant else run.name
        loss = "" if run.loss is None else f"loss {run.loss:.3g}, from {run.first_loss:.3g}"
        row = [name, run.state, progress, loss]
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
        self._printed: set[object] = set()  # the stages of which a pipe has been told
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

    def _show(self) -> None:
        runs = run_states(self._plan)
        data = data_states(self._plan)
        if self._state_file:
            write_text(Path(self._state_file), json.dumps(self._text(runs, data)))
        elif self._live:
            self._live.update(Text(self._text(runs, data)), refresh=True)
        else:
            self._print_new_stages(runs, data)

    def _text(self, runs: list[RunState], data: list[RunState]) -> str:
        idle = ("done", "diverged", "waiting", "stopped")
        active = [run for run in data + runs if run.state not in idle]
        lines = [heading(self._plan.name, runs), self._describe_jobs()]
        lines.append(state_table(active[:_MOST_ROWS]))
        if len(active) > _MOST_ROWS:
            lines.append(f"and {len(active) - _MOST_ROWS} more")
        return "\n".join(filter(None, lines))

    def _print_new_stages(self, runs: list[RunState], data: list[RunState]) -> None:
        """Give a pipe a line for each tenth of the runs, activity, and quarter of a cache."""
        share = _PIPED_LINES * _finished(runs) // max(1, len(runs))
        stages: dict[object, str] = {share: heading(self._plan.name, runs)}
        stages |= {each.partition(" (")[0]: each for each in self._describe_jobs().split(", ")}
        stages |= {
            (each.name, 4 * each.done // max(1, each.total)): state_table([each]) for each in data
        }
        for stage, line in stages.items():
            if line and stage not in self._printed:
                self._printed.add(stage)
                Console(stderr=True).print(Text(line), soft_wrap=True)
