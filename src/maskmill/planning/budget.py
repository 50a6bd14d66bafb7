"""A study's cap on GPU-hours. The hours spent come from its ledger, so they stay spent."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from maskmill.errors import InputError
from maskmill.files import read_json, write_json
from maskmill.planning.cost import Cost, Timer, data_sheet_timer, with_loading
from maskmill.planning.ledger import hours_in, read_ledger, save_ledger
from maskmill.planning.paths import Paths
from maskmill.planning.plan import Plan, Run
from maskmill.planning.progress import hours_spent

# A job adds up the spending of all the study's runs at least this often.
_CHECK_SECONDS = 60


def spent(plan: Plan) -> float:
    """Return the GPU-hours that the study has taken, failed attempts and former runs included."""
    return hours_in(read_ledger(plan.paths, plan.name, (run.name for run in plan.runs)))


def keep_account(plan: Plan) -> None:
    """Save what the study's runs have spent so far in its ledger."""
    save_ledger(plan.paths, plan.name, (run.name for run in plan.runs))


def _used_up_message(hours: float, cap: float) -> str | None:
    if hours < cap:
        return None
    return (
        f"The study has spent {hours:,.6g} GPU-hours, and its budget.gpu_hours is {cap:,g}. Raise "
        "that, and the same command goes on from what was saved."
    )


def used_up(plan: Plan) -> str | None:
    """Return a message for the user if the study has spent its budget, and otherwise None."""
    cap = plan.study.budget.gpu_hours
    return _used_up_message(spent(plan), cap) if cap else None


def excess(
    plan: Plan, runs: Iterable[Run], timer: Timer | None = None, cost: Cost | None = None
) -> str | None:
    """Return a message for the user if finishing `runs` is estimated to exceed the budget."""
    cap = plan.study.budget.gpu_hours
    unfinished = [run for run in runs if not plan.done(run)]
    if not cap or not unfinished:
        return None
    timer = timer or with_loading(plan, data_sheet_timer(plan))
    cost = cost or Cost(plan)
    hours_needed = sum(
        max(0, timer(run, cost.work(run)) / 3600 - hours_spent(plan.paths.folder(run)))
        for run in unfinished
    )
    hours = spent(plan)
    if hours >= cap or hours + hours_needed <= cap:
        return _used_up_message(hours, cap)
    return (
        f"budget.gpu_hours is {cap:,g}, but {hours:,.4g} GPU-hours are spent and about "
        f"{hours_needed:,.4g} more are needed. Raise it, or make the grid smaller. "
        "`maskmill plan` gives the hours by stage."
    )


def publish(plan: Plan) -> None:
    """Write the cap to the file that the study's jobs poll, so that running jobs see it too."""
    keep_account(plan)
    if cap := plan.study.budget.gpu_hours:
        content = {"gpu_hours": cap, "runs": [run.name for run in plan.runs]}
        write_json(plan.budget_file, "budget", content)
    else:
        plan.budget_file.unlink(missing_ok=True)
    _stop_notice_path(plan.budget_file).unlink(missing_ok=True)


def _stop_notice_path(budget_file: Path) -> Path:
    return budget_file.with_name("budget-used-up.txt")


class Watch:
    """Tells a running job when the study's budget is used up.

    Rank 0 (the `leader`) adds up the spending, and writes a notice that every rank reads.
    """

    def __init__(self, budget_file: Path | None, paths: Paths, devices: int, leader: bool) -> None:
        self._budget_file = budget_file
        self._paths = paths
        self._devices = devices
        self._is_leader = leader
        self._next_check = 0.0

    def used_up(self) -> str | None:
        """Return a message for the user if the job must stop, and otherwise None."""
        if not self._budget_file:
            return None
        # A missing budget file means that there is no cap. A missing notice means "go on".
        with suppress(OSError, InputError):
            if self._is_leader and time.monotonic() >= self._next_check:
                self._check_spending(self._budget_file)
            return _stop_notice_path(self._budget_file).read_text() or None
        return None

    def _check_spending(self, budget_file: Path) -> None:
        budget = read_json(budget_file, "budget")
        hours = hours_in(read_ledger(self._paths, budget_file.parent.name, budget["runs"]))
        cap = budget["gpu_hours"]
        seconds_left = 3600 * (cap - hours) / self._devices
        self._next_check = time.monotonic() + min(_CHECK_SECONDS, seconds_left)
        if message := _used_up_message(hours, cap):
            _stop_notice_path(budget_file).write_text(message)
