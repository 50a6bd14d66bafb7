"""Timing a few real steps of each kind of run on the device at hand."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from maskmill.core.errors import InputError
from maskmill.core.plugins import user_errors
from maskmill.core.settings import ComputeSettings, TrainSettings
from maskmill.planning.plan import Plan, Run
from maskmill.planning.pricing.rehearsal import rehearsing
from maskmill.planning.pricing.work import Timer, Work
from maskmill.planning.starting import write_inputs
from maskmill.runs.prepare import build_features, build_screen, build_store, build_study_table
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import CachedImages, EditsRecipe, PmiRecipe, StoreRecipe
from maskmill.study.recipes.datasets import missing_files
from maskmill.study.recipes.runs import Pretraining
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.training.loop import train

# Training is timed until it has passed both of these.
_SECONDS = 4.0
_MIN_STEPS = 4
_TIMED_TEXTS = 1000
T = TypeVar("T", bound=TrainSettings)


class _TimedEnough(Exception):
    """Raised by the progress callback, to end the training that is being timed."""


@dataclass(frozen=True)
class _Speed:
    """Measured times, in seconds."""

    setup: float = 0.0  # before the first step
    per_item: float = 0.0  # per training example
    per_pass: float = 0.0  # per scoring pass, as `scoring_passes` defines it


def _build_data(plan: Plan, recipe: Recipe) -> None:
    """Build whatever data this run reads, as the workflow would."""
    for part in recipe.parts():
        if not part.cache_folder or plan.done(part):
            continue
        _build_data(plan, part)
        write_inputs(plan, part)
        folder = plan.paths.folder(part)
        data = plan.data.of(part) if isinstance(part, StoreRecipe) else None
        if plan.to_fetch(part) or (data and (missing_files(data) or data.jobs > 1)):
            raise InputError(
                f"--calibrate times real data, and {part.label} is not ready. First run "
                f"`snakemake fetch prepare --cores all --config study={plan.name}`."
            )
        if isinstance(part, EditsRecipe) or plan.output(part) in plan.incomplete:
            raise InputError(
                f"--calibrate needs {folder}. First run "
                f"`snakemake {plan.output(part)} --cores all --config study={plan.name}`."
            )
        if data:
            build_store(folder, plan.paths)
        elif isinstance(part, CachedImages):
            build_features(folder, plan.paths, plan.study.compute.threads)
        elif isinstance(part, PmiRecipe):
            build_study_table(folder, plan.paths)
        else:
            build_screen(folder, plan.paths)


def _time_training(make_job: Callable[[], Job]) -> tuple[Job, _Speed]:
    """Make a job and train it for a few steps. Return the job and its speed."""
    started = time.monotonic()
    step_ends: list[float] = []

    def report(*_: int) -> None:
        step_ends.append(time.monotonic())
        if len(step_ends) > _MIN_STEPS and step_ends[-1] - step_ends[0] > _SECONDS:
            raise _TimedEnough

    job = make_job()
    with suppress(_TimedEnough):
        train(replace(job, report=report))
    # The first third of the steps warm up. Any time that they take extra counts as set-up.
    warm = len(step_ends) // 3
    step_seconds = np.diff(step_ends[warm:]).mean()
    setup = step_ends[warm] - started - step_seconds * (warm + 1)
    return job, _Speed(max(0.0, setup), step_seconds / job.settings.batch_size)


def _seconds_per_pass(score: Callable[[], int]) -> float:
    started = time.monotonic()
    passes = 0
    while not passes or time.monotonic() - started < _SECONDS / 2:
        passes += score()
    return (time.monotonic() - started) / passes


def _one_device(plan: Plan, run: Run) -> ComputeSettings:
    compute = plan.compute(plan.paths.receipt(run))
    threads = max(1, compute.threads // compute.devices)
    return replace(compute, devices=1, nodes=1, threads=threads, loggers=())


def _measure(plan: Plan, run: Run) -> _Speed:
    """Time a run on one of its devices, with one micro-batch in each step."""
    compute = _one_device(plan, run)
    hardware.join_ranks(compute)
    devices = plan.compute(plan.paths.receipt(run)).devices

    def reduced(settings: T) -> T:
        share = settings.batch_size // devices
        return replace(settings, batch_size=min(share, compute.micro_batch or share), steps=10_000)

    with rehearsing(plan, run, compute) as rehearsal:
        if isinstance(run, Pretraining):
            pretraining = replace(run, settings=reduced(run.settings))
            return _time_training(lambda: rehearsal.pretraining(pretraining))[1]
        task = replace(run, settings=reduced(run.settings), dual=run.dual and reduced(run.dual))
        model = rehearsal.parent(run)
        speed = _Speed()
        if run.seed is not None:
            job, speed = _time_training(lambda: rehearsal.finetuning(task, model))
            model = job.learner.model.trained()
        score = rehearsal.scoring(task, model, _TIMED_TEXTS)
        return replace(speed, per_pass=_seconds_per_pass(score))


def _kind(plan: Plan, run: Run) -> tuple[object, ...]:
    """Return what runs share if they differ only in their seed, their rate or their parent."""
    experiment = plan.experiment_of(run)
    kind = (experiment.variant, experiment.family_name)
    if isinstance(run, Pretraining):
        return *kind, run.arm
    edits = run.parent.task_edits(run.store)
    return *kind, run.store.name, run.training, run.seed is None, run.used_scorer, bool(edits)


def _start_up() -> float:
    """Return the seconds that a new process takes to import the training code."""
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import maskmill.runs.finetune"], check=True)
    return time.monotonic() - started


def calibrate(plan: Plan) -> tuple[Timer, str]:
    """Return a function that predicts a run's device-seconds, and the measured device's name."""
    with redirect_stdout(sys.stderr), user_errors():
        for run in plan.runs:
            _build_data(plan, run)
    firsts = {_kind(plan, run): run for run in reversed(plan.runs)}
    speeds = {kind: _measure(plan, run) for kind, run in firsts.items()}
    start_up = _start_up()
    # Runs that are grouped in one job share its start-up time.
    start_up_shares = {
        run.name: 1 / len(plan.runs_of(job)) for job in plan.jobs for run in plan.runs_of(job)
    }

    def seconds(run: Run, work: Work) -> float:
        speed = speeds[_kind(plan, run)]
        devices = plan.compute(plan.paths.receipt(run)).devices
        overhead = devices * (speed.setup + start_up * start_up_shares.get(run.name, 1))
        return overhead + work.items * speed.per_item + work.passes * speed.per_pass

    return seconds, hardware.device_name(_one_device(plan, plan.runs[0]))
