"""Timing a few real steps of each kind of run on the device at hand."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from maskmill.core.errors import InputError
from maskmill.core.plugins import user_errors
from maskmill.core.result import RunInputs
from maskmill.core.settings import TrainSettings
from maskmill.models.base import Model, TaskSetup
from maskmill.models.families import DEFAULT_FAMILY
from maskmill.planning.plan import Plan, Run
from maskmill.planning.starting import write_inputs
from maskmill.planning.work import Timer, Work
from maskmill.runs.attempt import Attempt
from maskmill.runs.finetune import Finetuner
from maskmill.runs.meter import Meter
from maskmill.runs.prepare import build_features, build_screen, build_store, build_study_table
from maskmill.runs.pretrain import Pretrainer
from maskmill.scoring.timing import seconds_per_pass
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import CachedImages, EditsRecipe, PmiRecipe, StoreRecipe
from maskmill.study.recipes.datasets import missing_files
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.training.loop import train

# Training is timed until it has passed both of these.
_SECONDS = 4.0
_MIN_STEPS = 4
T = TypeVar("T", bound=TrainSettings)


class _TimedEnough(Exception):
    """Raised by the progress callback, to end the training that is being timed."""


@dataclass(frozen=True)
class _Speed:
    """Measured times, in seconds."""

    setup: float = 0.0  # before the first step
    per_item: float = 0.0  # per training example
    per_pass: float = 0.0  # per scoring pass, as `seconds_per_pass` defines it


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


class _Calibration:
    """Measures runs on one device, with one micro-batch per step. It writes under `folder`."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._folder = folder
        self._speeds: dict[tuple[object, ...], _Speed] = {}

    def _attempt(self, run: Run) -> Attempt:
        compute = self._plan.compute(self._plan.paths.receipt(run))
        threads = max(1, compute.threads // compute.devices)
        self.compute = replace(compute, devices=1, nodes=1, threads=threads, loggers=())
        hardware.join_ranks(self.compute)
        _build_data(self._plan, run)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        write_inputs(self._plan, run, folder)
        return Attempt(folder, folder, self._plan.paths, self.compute, Meter(folder, 1))

    def _for_timing(self, run: Run, settings: T) -> T:
        """Return `settings` with a batch of one micro-batch, and more steps than will be timed."""
        compute = self._plan.compute(self._plan.paths.receipt(run))
        share = settings.batch_size // compute.devices
        return replace(settings, batch_size=min(share, compute.micro_batch or share), steps=10_000)

    def _pretraining_job(self, run: Pretraining) -> Job:
        reduced = replace(run, settings=self._for_timing(run, run.settings), snapshots=())
        return Pretrainer(self._attempt(run), reduced).job(pretrained=False)

    def _stand_in(self, run: FinetuneRecipe) -> Model:
        """Return the run's parent model with random weights.

        An imported parent is replaced by the first ViLT that the study pretrains.
        """
        pretrainings = (other for other in self._plan.runs if isinstance(other, Pretraining))
        vilts = [other for other in pretrainings if other.family_name == DEFAULT_FAMILY]
        parent = run.parent if isinstance(run.parent, Pretraining) else next(iter(vilts), None)
        if parent is None:
            raise InputError("--calibrate needs a ViLT that is pretrained here. Add a strategy.")
        return self._pretraining_job(parent).learner.model.trained()

    def _time_finetuning(self, run: FinetuneRecipe) -> _Speed:
        model = self._stand_in(run)
        speed = _Speed()
        reduced = replace(run, settings=self._for_timing(run, run.settings))
        if run.dual:
            reduced = replace(run, dual=self._for_timing(run, run.dual))
        finetuner = Finetuner(self._attempt(run), reduced)
        if run.seed is not None:
            job, speed = _time_training(lambda: finetuner.job(model, RunInputs(data={})))
            model = job.learner.model.trained()
        model = model.for_task(TaskSetup(run.images)).to(hardware.device(self.compute)).eval()
        corpus = finetuner.corpus(run.settings.splits[:1])
        half = hardware.scores_in_half(self.compute) and not run.rerank
        per_pass = seconds_per_pass(model, corpus, run.used_scorer, _SECONDS / 2, half)
        return replace(speed, per_pass=per_pass)

    def speed(self, run: Run) -> _Speed:
        """Return a run's speed. Runs that differ only in seed, rate or parent are measured once."""
        experiment = self._plan.experiment_of(run)
        key: tuple[object, ...] = (experiment.variant, experiment.family_name)
        if isinstance(run, Pretraining):
            key += (run.arm,)
        else:
            edits = run.parent.task_edits(run.store)
            key += (run.store.name, run.training, run.seed is None, run.used_scorer, bool(edits))
        if key not in self._speeds:
            if isinstance(run, Pretraining):
                self._speeds[key] = _time_training(lambda: self._pretraining_job(run))[1]
            else:
                self._speeds[key] = self._time_finetuning(run)
        return self._speeds[key]


def _start_up() -> float:
    """Return the seconds that a new process takes to import the training code."""
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import maskmill.runs.finetune"], check=True)
    return time.monotonic() - started


def calibrate(plan: Plan) -> tuple[Timer, str]:
    """Return a function that predicts a run's device-seconds, and the measured device's name."""
    if not any(isinstance(run, Pretraining) for run in plan.runs):
        raise InputError("--calibrate needs a study that pretrains. Add a strategy to its grid.")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr), user_errors():
        calibration = _Calibration(plan, Path(scratch))
        speeds = {run.name: calibration.speed(run) for run in plan.runs}
    start_up = _start_up()
    # Runs that are grouped in one job share its start-up time.
    start_up_shares = {
        run.name: 1 / len(plan.runs_of(job)) for job in plan.jobs for run in plan.runs_of(job)
    }

    def seconds(run: Recipe, work: Work) -> float:
        speed = speeds[run.name]
        devices = plan.compute(plan.paths.receipt(run)).devices
        overhead = devices * (speed.setup + start_up * start_up_shares.get(run.name, 1))
        return overhead + work.items * speed.per_item + work.passes * speed.per_pass

    return seconds, hardware.device_name(calibration.compute)
