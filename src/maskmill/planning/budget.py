"""A study's cap on GPU-hours. The hours spent come from its ledger, so they stay spent."""

import os
from collections.abc import Iterable, Mapping

from maskmill.core.errors import warn
from maskmill.core.files import write_json
from maskmill.planning.plan import Plan, Run
from maskmill.planning.pricing.cost import data_sheet_timer, with_loading
from maskmill.planning.pricing.work import Cost, Timer
from maskmill.runs.ledger import (
    hours_in,
    read_ledger,
    save_ledger,
    stop_notice_path,
    used_up_message,
)
from maskmill.runs.meter import hours_spent

# This is set for a Snakemake that carries on a study which has started, with no user to answer it.
UNDER_WAY_VARIABLE = "MASKMILL_UNDER_WAY"


def unless_under_way(problems: list[str]) -> list[str]:
    """Return the problems that a forecast has found. A study under way is only warned of them."""
    if UNDER_WAY_VARIABLE not in os.environ:
        return problems
    for problem in problems:
        warn(f"the study goes on, but: {problem}")
    return []


def spent(plan: Plan) -> float:
    """Return the GPU-hours that the study has taken, failed attempts and former runs included."""
    return hours_in(read_ledger(plan.paths, plan.name, (run.name for run in plan.runs)))


def keep_account(plan: Plan, charged: Mapping[str, float] | None = None) -> None:
    """Save what the study has spent in its ledger. `charged` has Slurm's GPU-seconds, by job."""
    save_ledger(plan.paths, plan.name, (run.name for run in plan.runs), charged)


def used_up(plan: Plan) -> str | None:
    """Return a message for the user if the study has spent its budget, and otherwise None."""
    cap = plan.study.budget.gpu_hours
    return used_up_message(spent(plan), cap) if cap else None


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
        return used_up_message(hours, cap)
    problem = (
        f"budget.gpu_hours is {cap:,g}, but {hours:,.4g} GPU-hours are spent and about "
        f"{hours_needed:,.4g} more are needed. Raise it, or make the grid smaller. "
        "`maskmill plan` gives the hours by stage."
    )
    return problem if unless_under_way([problem]) else None


def publish(plan: Plan) -> None:
    """Write the cap to the file that the study's jobs poll, so that running jobs see it too."""
    keep_account(plan)
    if cap := plan.study.budget.gpu_hours:
        content = {"gpu_hours": cap, "runs": [run.name for run in plan.runs]}
        write_json(plan.budget_file, "budget", content)
    else:
        plan.budget_file.unlink(missing_ok=True)
    stop_notice_path(plan.budget_file).unlink(missing_ok=True)
