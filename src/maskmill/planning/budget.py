"""A study's cap on device time. What is spent is read from its runs, so it outlasts restarts."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from maskmill.errors import InputError
from maskmill.files import read_json, write_json
from maskmill.planning.cost import Cost, Timer, data_sheet_timer, with_loading
from maskmill.planning.plan import Plan, Run
from maskmill.planning.progress import hours_spent

_CHECK_SECONDS = 60  # at most, between a job's looks at what all the study's runs have spent


def spent(plan: Plan) -> float:
    return sum(hours_spent(plan.paths.folder(run)) for run in plan.runs)


def _used_up(hours: float, cap: float) -> str | None:
    if hours < cap:
        return None
    return (
        f"The study has spent {hours:,.6g} GPU-hours, and its budget.gpu_hours is {cap:,g}. Raise "
        "that, and the same command goes on from what was saved."
    )


def used_up(plan: Plan) -> str | None:
    """Return what to tell the user, if nothing is left."""
    return _used_up(spent(plan), cap) if (cap := plan.study.budget.gpu_hours) else None


def excess(
    plan: Plan, runs: Iterable[Run], timer: Timer | None = None, cost: Cost | None = None
) -> str | None:
    """Return what to tell the user, if finishing `runs` is estimated to pass the cap."""
    cap, unfinished = plan.study.budget.gpu_hours, [run for run in runs if not plan.done(run)]
    if not cap or not unfinished:
        return None
    timer, cost = timer or with_loading(plan, data_sheet_timer(plan)), cost or Cost(plan)
    left = sum(
        max(0, timer(run, cost.work(run)) / 3600 - hours_spent(plan.paths.folder(run)))
        for run in unfinished
    )
    if (hours := spent(plan)) >= cap or hours + left <= cap:
        return _used_up(hours, cap)
    return (
        f"budget.gpu_hours is {cap:,g}, but {hours:,.4g} GPU-hours are spent and about "
        f"{left:,.4g} more are needed. Raise it, or make the grid smaller. `maskmill plan` gives "
        "the hours by stage."
    )


def publish(plan: Plan) -> None:
    """Write the cap where the study's jobs look for it, those that already run too."""
    if cap := plan.study.budget.gpu_hours:
        content = {"gpu_hours": cap, "runs": [run.name for run in plan.runs]}
        write_json(plan.budget_file, "budget", content)
    else:
        plan.budget_file.unlink(missing_ok=True)
    _notice(plan.budget_file).unlink(missing_ok=True)


def _notice(budget_file: Path) -> Path:
    return budget_file.with_name("budget-used-up.txt")


class Watch:
    """A job's view of the budget. Its first rank adds up the spending, and tells the others."""

    def __init__(self, budget_file: Path | None, runs: Path, devices: int, leader: bool) -> None:
        self._file, self._runs, self._devices, self._leader = budget_file, runs, devices, leader
        self._next_check = 0.0

    def used_up(self) -> str | None:
        if not self._file:
            return None
        with suppress(OSError, InputError):  # No file is no cap, and no notice is no stop.
            if self._leader and time.monotonic() >= self._next_check:
                self._check(self._file)
            return _notice(self._file).read_text() or None
        return None

    def _check(self, file: Path) -> None:
        known = read_json(file, "budget")
        hours, cap = (
            sum(hours_spent(self._runs / name) for name in known["runs"]),
            known["gpu_hours"],
        )
        lasts = 3600 * (cap - hours) / self._devices
        self._next_check = time.monotonic() + min(_CHECK_SECONDS, lasts)
        if told := _used_up(hours, cap):
            _notice(file).write_text(told)
