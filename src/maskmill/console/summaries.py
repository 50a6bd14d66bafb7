"""A study's plan and status, as `maskmill plan`, `maskmill status` and `Study` show them."""

from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from maskmill.console.messages import looked
from maskmill.console.progress import heading, state_table
from maskmill.core import slurm
from maskmill.planning import budget
from maskmill.planning.estimate import estimate
from maskmill.planning.plan import Plan
from maskmill.planning.replaced import replacements
from maskmill.planning.status import data_states, run_states

_COLUMNS = {"runs": "runs", "eflop": "EFLOP", "gpu_hours": "GPU-hours", "disk_gb": "GB kept"}


class Summary(dict[str, Any]):
    """A dict of what the command's `--json` prints. It is shown as the command's text."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _amount(value: float) -> str:
    if 0 < value < 0.001:
        return "<0.001"
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.3g}"


def _cost_table(cost: dict[str, Any]) -> str:
    headers = ["stage"]
    for name in _COLUMNS.values():
        headers += [name, "left"]
    rows = []
    stages: list[dict[str, Any]] = [*cost["stages"], cost | {"stage": "all"}]
    for stage in stages:
        amounts = [stage[key + suffix] for key in _COLUMNS for suffix in ("", "_left")]
        rows.append([stage["stage"], *map(_amount, amounts)])
    alignment = ["left", *["right"] * (len(headers) - 1)]
    return tabulate(rows, headers, "plain", disable_numparse=True, colalign=alignment)


def plan_summary(plan: Plan, gpu: str | None = None, calibrate: bool = False) -> Summary:
    cost = estimate(plan, gpu, calibrate)
    lines = [
        f"{cost['study']} on {cost['device']}",
        _cost_table(cost),
        f"Spent so far: {_amount(cost['gpu_hours_spent'])} GPU-hours. The cache takes "
        f"{_amount(cost['stores_gb'])} GB of prepared data, and "
        f"{_amount(cost['checkpoints_gb_per_running_job'])} GB per running job. The sources' own "
        "files take about as much as the prepared data.",
        "Assumptions:",
        *(f"- {assumption}" for assumption in cost["assumptions"]),
    ]
    cost["due_again"] = list(map(str, replacements(plan)))
    lines += [f"Warning: {notice}" for notice in cost["due_again"]]
    three_seeds = cost["with_three_seeds"]
    if three_seeds:
        lines.append(
            "Warning: this study has under three pretraining seeds, so its verdicts are about "
            "these pretrained models only. With three in grid.pretrain_seeds it has "
            f"{_amount(three_seeds['runs'])} runs, and takes {_amount(three_seeds['gpu_hours'])} "
            f"GPU-hours and {_amount(three_seeds['disk_gb'])} GB."
        )
    return Summary(cost, "\n".join(lines))


def status_summary(plan: Plan) -> Summary:
    jobs = slurm.jobs_for(plan.paths.results)
    alive = None if jobs is None else [job for job in jobs if job.alive]
    runs = run_states(plan, alive)
    hours = budget.spent(plan)
    cap = plan.study.budget.gpu_hours
    spent = f"Spent: {_amount(hours)} device-hours."
    if cap:
        spent += f" The budget is {cap:,g}, so {_amount(max(0, cap - hours))} are left."
    table = state_table(data_states(plan) + runs, detailed=True)
    # Jobs that are no run's, such as that of `maskmill submit`. Its successor always waits for it.
    shown = {run.slurm_job for run in runs}
    others = {job.id: job.reason for job in alive or () if job.id not in shown}
    for job_id, reason in others.items():
        if reason not in ("", "Dependency"):
            table += f"\nSlurm job {job_id} waits ({reason})."
    values = {"runs": list(map(asdict, runs)), "device_hours": hours, "budget_gpu_hours": cap}
    values["round"] = plan.rounds.outlook() or None
    lines = [heading(plan.name, runs), table, spent, *looked(plan), plan.rounds.outlook()]
    return Summary(values, "\n".join(filter(None, lines)))
