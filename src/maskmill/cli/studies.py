"""Commands that look at a whole study, or steer it."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from maskmill.cli.options import (
    Cache,
    Data,
    Json,
    Mirrors,
    Results,
    Run,
    SiteFile,
    Study,
    open_study,
    run_folder,
)
from maskmill.core.errors import InputError, MaskmillError, warn

app = typer.Typer()
_PASSED_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command()
def plan(
    study: Study = None,
    gpu: Annotated[str | None, Option(help="Default: the site's GPU type, or a100.")] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Time real steps here.")] = False,
    pilot: Annotated[
        Path | None,
        Option(help="A study's results or a scores.csv, from which to tell each claim's power."),
    ] = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """Estimate a study's runs, FLOPs, GPU-hours and disk, by stage, and what is left of them."""
    from maskmill.api.console.summaries import plan_summary

    opened = open_study(study, site, data, results, cache)
    for note in opened.notes:
        warn(note)
    summary = plan_summary(opened, gpu, calibrate, pilot)
    print(json.dumps(summary) if as_json else summary)
    if summary["over_budget"]:
        raise InputError(f"{opened.name}: {summary['over_budget']}")


@app.command()
def status(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    cache: Cache = None,
    as_json: Json = False,
) -> None:
    """List a study's runs with their state, step, loss, time left and log, and the hours spent."""
    from maskmill.api.console.summaries import status_summary

    summary = status_summary(open_study(study, site, data, results, cache))
    print(json.dumps(summary) if as_json else summary)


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
    from maskmill.core.workspace import create_workspace

    create_workspace(folder)
    told = f"Made {folder}. In it, `snakemake --cores all` runs quickstart."
    print(json.dumps({"folder": str(folder)}) if as_json else told)


@app.command()
def record(
    study: Study = None,
    site: SiteFile = None,
    data: Data = None,
    results: Results = None,
    mirror: Mirrors = None,
    as_json: Json = False,
) -> None:
    """Copy a study's finished runs, without their weights, to the folder in its `record`."""
    from maskmill.planning.recording import record_runs

    opened = open_study(study, site, data, results, mirrors=mirror)
    names = record_runs(opened)
    told = f"Recorded {len(names)} run(s) in {opened.study.record}."
    print(json.dumps({"recorded": names}) if as_json else told)


@app.command()
def stop(run: Run, results: Results = None, as_json: Json = False) -> None:
    """Stop one run, here or on Slurm. It saves its work, and its study ends without it."""
    from maskmill.runs import steering

    folder = run_folder(run, results)
    steering.stop(folder)
    told = f"Stopping {folder.name}. `maskmill resume {shlex.quote(str(folder))}` brings it back."
    print(json.dumps({"stopped": str(folder)}) if as_json else told)


@app.command()
def resume(run: Run, results: Results = None, as_json: Json = False) -> None:
    """Bring a stopped run back into its study, which continues it from its checkpoint."""
    from maskmill.runs import steering

    folder = run_folder(run, results)
    steering.resume(folder)
    told = f"{folder.name} is due again. Start its study again, once that has ended."
    print(json.dumps({"resumed": str(folder)}) if as_json else told)


@app.command()
def redo(run: Run, results: Results = None, as_json: Json = False) -> None:
    """Set a run and its finetunes aside, so that the workflow trains them again."""
    from maskmill.runs.steering import set_aside

    moved = set_aside(run_folder(run, results))
    told = f"Moved {len(moved)} run(s) to {moved[0].parent}. Run the study to train them again."
    print(json.dumps({"set_aside": list(map(str, moved))}) if as_json else told)


def _with_study(arguments: list[str]) -> list[str]:
    """Return Snakemake's arguments for `maskmill submit STUDY ...`, which must name a study."""
    if any(word.removeprefix("--config=").startswith("study=") for word in arguments):
        return arguments
    if not arguments or arguments[0].startswith("-"):
        raise InputError("Name the study to submit, as in `maskmill submit mine.yaml`.")
    study = arguments[0]
    others: list[str] = []
    for word in arguments[1:]:
        others += word.split("=", 1) if word.startswith("--config=") else [word]
    # The study joins the user's --config, which a second one would replace.
    at = next((n for n, word in enumerate(others) if word in ("--config", "-C")), None)
    if at is None:
        return [*others, "--config", f"study={study}"]
    return [*others[: at + 1], f"study={study}", *others[at + 1 :]]


@app.command(context_settings=_PASSED_ON)
def submit(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="STUDY ...", help="A study's name or path, and Snakemake's arguments."),
    ] = None,
) -> None:
    """Run a study with `snakemake --profile slurm`, as a job that renews itself."""
    from maskmill.cluster.driver import SUBMIT_VARIABLE

    command = [sys.executable, "-m", "snakemake", "--profile=slurm", *_with_study(arguments or [])]
    os.environ[SUBMIT_VARIABLE] = "1"
    os.execv(sys.executable, command)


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
    arguments: Annotated[list[str], Argument(help="Snakemake's arguments.")],
    generation: Annotated[int, Option(help="This job's number in the chain of jobs.")] = 1,
    sbatch: Annotated[list[str] | None, Option(help="An option for the successor.")] = None,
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
