"""Commands that look at a whole study, or steer it."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from maskmill.cli.options import Cache, Data, Json, Mirrors, Results, SiteFile, Study, open_study
from maskmill.errors import InputError, MaskmillError, warn

app = typer.Typer()
_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or not value else f"{value:.3g}"


def _print_plan(found: dict[str, Any]) -> None:
    names = {"runs": "runs", "eflop": "EFLOP", "gpu_hours": "GPU-hours", "disk_gb": "GB kept"}
    table = Table("stage", box=None, pad_edge=False)
    for name in names.values():
        table.add_column(name, justify="right")
        table.add_column("left", justify="right", style="cyan")
    rows: list[Any] = [*found["stages"], found | {"stage": "all"}]
    for row in rows:
        cells = (_amount(row[key + part]) for key in names for part in ("", "_left"))
        table.add_row(Text(row["stage"]), *cells)
    print(f"{found['study']} on {found['device']}")
    Console(width=120).print(table)
    print(
        f"Spent so far: {_amount(found['gpu_hours_spent'])} GPU-hours. The cache takes "
        f"{_amount(found['stores_gb'])} GB of prepared data, and "
        f"{_amount(found['checkpoints_gb_per_running_job'])} GB per running job. The sources' own "
        "files take about as much as the prepared data."
    )
    print("Assumptions:", *found["assumptions"], sep="\n- ")
    if three := found["with_three_seeds"]:
        print(
            "Warning: this study has one pretraining seed, so its verdicts are about these "
            "pretrained models only. With three in grid.pretrain_seeds it has "
            f"{_amount(three['runs'])} runs, and takes {_amount(three['gpu_hours'])} GPU-hours "
            f"and {_amount(three['disk_gb'])} GB."
        )


@app.command()
def plan(
    study: Study = None,
    gpu: Annotated[str | None, Option(help="Default: the site's GPU type, or a100.")] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Time real steps here.")] = False,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Estimate a study's runs, FLOPs, GPU-hours and disk, by stage, and what is left of them."""
    from maskmill.runs.estimate import estimate

    opened = open_study(study, site, data, results, cache)
    for note in opened.notes:
        warn(note)
    found = estimate(opened, gpu, calibrate)
    print(json.dumps(found)) if as_json else _print_plan(found)
    if found["over_budget"]:
        raise InputError(f"{opened.name}: {found['over_budget']}")


@app.command()
def status(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """List a study's runs with their state, step, time left and log, and the hours spent."""
    from maskmill.cluster import slurm
    from maskmill.planning.progress import data_states, render, run_states

    opened = open_study(study, site, data, results, cache)
    on_slurm = any(opened.paths.results.glob("logs/*/launch-*.json"))
    jobs = slurm.jobs(slurm.tag(opened.paths.results)) if on_slurm else None
    alive = None if jobs is None else {j.comment: (j.id, j.state) for j in jobs if j.alive}
    states = run_states(opened, alive)
    hours = sum(state.device_hours for state in states)
    cap = opened.study.budget.gpu_hours
    if as_json:
        runs = [asdict(state) for state in states]
        print(json.dumps({"runs": runs, "device_hours": hours, "budget_gpu_hours": cap}))
        return
    Console(width=max(200, Console().width)).print(
        render(opened.name, states, data_states(opened), detailed=True), soft_wrap=True
    )
    budget = f" The budget is {cap:,g}, so {_amount(max(0, cap - hours))} are left." if cap else ""
    print(f"Spent: {_amount(hours)} device-hours.{budget}")


@app.command()
def doctor(
    study: Study = None,
    here: Annotated[bool, Option("--here", help="Check this machine, without Slurm.")] = False,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Check that a site can train: its GPUs, network, locks, disks and limits. It takes one job."""
    from maskmill.cluster.doctor import examine

    verdict = examine(open_study(study, site, data, results, cache), here)
    print(json.dumps(verdict.as_json()) if as_json else verdict)
    if not verdict.passed:
        raise MaskmillError("The site cannot train yet. Mend what failed, and run this again.")


@app.command()
def init(
    folder: Annotated[Path, Argument(help="It may exist, if it has no workflow in it.")],
    as_json: Json = False,
) -> None:
    """Make a workspace: a Snakefile, its profiles, the studies, notebooks and examples."""
    from maskmill.workspace import create_workspace

    create_workspace(folder)
    told = f"Made {folder}. In it, `snakemake --cores all` runs the demo."
    print(json.dumps({"folder": str(folder)}) if as_json else told)


@app.command()
def record(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    as_json: Json = False,
) -> None:
    """Copy a study's finished runs, without their weights, to the folder in its `record`."""
    from maskmill.runs.record import record_runs

    opened = open_study(study, site, data, results)
    names = record_runs(opened)
    told = f"Recorded {len(names)} run(s) in {opened.study.record}."
    print(json.dumps({"recorded": names}) if as_json else told)


@app.command()
def redo(
    run: Annotated[Path, Argument(help="A run's folder, under results/runs.")],
    as_json: Json = False,
) -> None:
    """Set a run and its finetunes aside, so that the workflow trains them again."""
    from maskmill.runs.redo import set_aside

    moved = set_aside(run)
    told = f"Moved {len(moved)} run(s) to {moved[0].parent}. Run the study to train them again."
    print(json.dumps({"set_aside": list(map(str, moved))}) if as_json else told)


@app.command(context_settings=_PASSED_ON)
def submit(context: typer.Context) -> None:
    """Run `snakemake --profile slurm`, with any further arguments, as a job that renews itself."""
    from maskmill.cluster.driver import SUBMIT_VARIABLE

    os.environ[SUBMIT_VARIABLE] = "1"
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", "--profile=slurm", *context.args])


@app.command()
def cancel(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    as_json: Json = False,
) -> None:
    """End a study's Slurm jobs, and the job that `maskmill submit` made. No run is lost."""
    from maskmill.cluster import driver

    opened = open_study(study, site, data, results)
    count = driver.cancel(opened, {recipe.name for recipe in opened.recipes.values()})
    print(json.dumps({"cancelled": count}) if as_json else f"Cancelled {count} job(s).")


@app.command(rich_help_panel="Workflow steps")
def drive(
    arguments: list[str], generation: int = 1, sbatch: Annotated[list[str] | None, Option()] = None
) -> None:
    """Queue a successor, and run Snakemake. This is the job that `submit` makes."""
    from maskmill.cluster import driver

    sys.exit(driver.drive(sbatch or (), generation, arguments))


@app.command(rich_help_panel="Workflow steps")
def partial(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    mirror: Mirrors = None,
) -> None:
    """Analyse the runs that have finished."""
    from maskmill.analysis.report.analyse import analyse_finished

    opened = open_study(study, site, data, results, cache, mirror)
    print(f"Wrote {analyse_finished(opened)}")
