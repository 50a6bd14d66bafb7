"""A study's plan and status, as `maskmill plan`, `maskmill status` and `Study` show them."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from maskmill.api.console.messages import looked
from maskmill.api.console.progress import heading, state_table
from maskmill.core import slurm
from maskmill.core.errors import InputError
from maskmill.planning import budget
from maskmill.planning.decisions import Trial
from maskmill.planning.plan import Plan, Run
from maskmill.planning.pricing.cost import data_sheet_timer, with_loading
from maskmill.planning.pricing.estimate import estimate
from maskmill.planning.pricing.work import Cost
from maskmill.planning.replaced import replacements
from maskmill.planning.rounds import config_of
from maskmill.planning.status import data_states, run_states
from maskmill.study.analysis import Config
from maskmill.study.recipes.merging import merge
from maskmill.study.recipes.planner import Cell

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


def _least_and_most(plan: Plan) -> tuple[Plan, Plan]:
    """Return the plans of the cheapest and of the dearest way in which the rounds can go on."""
    from maskmill.analysis.deciding import claims_as_planned

    rounds = plan.rounds
    timer = with_loading(plan, data_sheet_timer(plan))
    cost = Cost(plan)

    def seconds(trial: Trial) -> float:
        scored = (rounds.tuning.cells[name].recipe for name in trial.runs)
        runs = [run for each in scored for run in (each.parent, each) if isinstance(run, Run)]
        return sum(timer(run, cost.work(run)) for run in runs)

    def cells(pick: Callable[..., Trial], growing: set[Config]) -> list[Cell]:
        grid = merge(rounds.tuning.grid(partial(pick, key=seconds))).cells
        return [cell for cell in grid if rounds.is_reached(cell) or config_of(cell) in growing]

    claims = [claim for claim in claims_as_planned(plan) if claim.name in rounds.open]
    growing = {config for claim in claims for config in claim.configs}
    return plan.again(cells(min, set())), plan.again(cells(max, growing))


def _totals(cost: dict[str, Any]) -> dict[str, float]:
    return {key: cost[key] for name in _COLUMNS for key in (name, f"{name}_left")}


def _round_lines(plan: Plan, cost: dict[str, Any]) -> list[str]:
    if not plan.rounds.is_pending:
        return []
    amounts = [
        f"{_amount(each['runs'])} runs and {_amount(each['gpu_hours'])} GPU-hours"
        for each in (cost["least"], cost["most"])
    ]
    lines = [
        plan.rounds.outlook(),
        f"The study takes at least {amounts[0]}, as in the table, and at most {amounts[1]}.",
    ]
    if cost["budget_gpu_hours"] and cost["most"]["gpu_hours"] > cost["budget_gpu_hours"]:
        lines.append("Its budget may end it before its last look.")
    return lines


def _power_lines(plan: Plan, pilot: Path | None, cost: dict[str, Any]) -> list[str]:
    """Add the claims' power to `cost`, if there is a pilot or a record, and return it in words."""
    cost["power"] = []
    claims = [claim for claim in plan.study.analysis.claims.values() if claim]
    if pilot and not claims:
        raise InputError(f"--pilot: {plan.name} has no claim. Add one to analysis.claims.")
    if not (pilot or (plan.record.names and claims)):
        advice = "Name a study with the same arms as --pilot, to learn which claims can be settled."
        return [advice] if any(not claim.optional for claim in claims) else []
    from maskmill.analysis.claims.power import claim_power

    cost["power"] = claim_power(plan, pilot)
    return [
        f"The claims, going by the {'pilot' if pilot else 'record'}:",
        *(f"- {row['sentence']}" for row in cost["power"]),
        "A few seeds measure an effect and its noise only roughly, so allow for more.",
    ]


def plan_summary(
    plan: Plan, gpu: str | None = None, calibrate: bool = False, pilot: Path | None = None
) -> Summary:
    least, most = _least_and_most(plan) if plan.rounds.is_pending else (plan, plan)
    cost = estimate(least, gpu, calibrate)
    cost["least"] = _totals(cost)
    cost["most"] = _totals(cost if most is least else estimate(most, gpu, calibrate))
    if plan.rounds.could_stop:  # It would end without that look, and not fail.
        cost["over_budget"] = None
    lines = [
        f"{cost['study']}, timed on {cost['device']}"
        if calibrate
        else f"{cost['study']}, priced for {cost['device']} GPUs. `calibrate` times this machine.",
        _cost_table(cost),
        f"Spent so far: {_amount(cost['gpu_hours_spent'])} GPU-hours. The cache takes "
        f"{_amount(cost['stores_gb'])} GB of prepared data, and "
        f"{_amount(cost['checkpoints_gb_per_running_job'])} GB per running job. The sources' own "
        "files take about as much as the prepared data.",
        *_round_lines(plan, cost),
        *_power_lines(plan, pilot, cost),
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
    lines = [heading(plan.name, runs), table, spent, plan.stop_notice()]
    lines += [*looked(plan), plan.rounds.outlook()]
    return Summary(values, "\n".join(filter(None, lines)))
