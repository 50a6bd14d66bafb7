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

from maskmill.data.images.build_features import build_features
from maskmill.data.store.build import build_store
from maskmill.data.store.screen import build_screen
from maskmill.data.text.build_pmi import build_study_table
from maskmill.errors import InputError
from maskmill.models.base import Model, TaskSetup
from maskmill.models.families import DEFAULT_FAMILY
from maskmill.planning.cost import Timer, Work
from maskmill.planning.datasets import missing_files
from maskmill.planning.plan import Plan, Run
from maskmill.planning.progress import Meter
from maskmill.planning.recipes import (
    CachedImages,
    EditsRecipe,
    FinetuneRecipe,
    PmiRecipe,
    Pretraining,
    Recipe,
    StoreRecipe,
)
from maskmill.plugins import user_errors
from maskmill.runs.attempt import Attempt
from maskmill.runs.finetune import Finetuner
from maskmill.runs.pretrain import Pretrainer
from maskmill.runs.result import Inputs
from maskmill.runs.starting import write_inputs
from maskmill.scoring.timing import seconds_per_pass
from maskmill.settings import TrainSettings
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.training.loop import train

_SECONDS, _LEAST_STEPS = 4.0, 4
T = TypeVar("T", bound=TrainSettings)


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class _Speed:
    setup: float = 0.0
    per_item: float = 0.0
    per_pass: float = 0.0


def _build(plan: Plan, recipe: Recipe) -> None:
    """Build whatever data this run reads, as the workflow would."""
    for part in (part for part in recipe.parts() if part.cache_folder and not plan.done(part)):
        _build(plan, part)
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


def _time_training(make: Callable[[], Job]) -> tuple[Job, _Speed]:
    started, stamps = time.monotonic(), list[float]()

    def report(*_: int) -> None:
        stamps.append(time.monotonic())
        if len(stamps) > _LEAST_STEPS and stamps[-1] - stamps[0] > _SECONDS:
            raise _Enough

    job = make()
    with suppress(_Enough):
        train(replace(job, report=report))
    steady = np.diff(stamps[len(stamps) // 3 :]).mean()
    setup = stamps[len(stamps) // 3] - started - steady * (len(stamps) // 3 + 1)
    return job, _Speed(max(0.0, setup), steady / job.settings.batch_size)


class _Calibration:
    """One device takes one micro-batch per step, for as many steps as there is time."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._speeds: dict[tuple[object, ...], _Speed] = {}

    def _attempt(self, run: Run) -> Attempt:
        compute = self._plan.compute(self._plan.paths.receipt(run))
        threads = max(1, compute.threads // compute.devices)
        self.compute = replace(compute, devices=1, nodes=1, threads=threads, loggers=())
        hardware.join_ranks(self.compute)
        _build(self._plan, run)
        write_inputs(self._plan, run, folder := Path(tempfile.mkdtemp(dir=self._folder)))
        return Attempt(folder, folder, self._plan.paths, self.compute, Meter(folder, 1))

    def _cut(self, run: Run, settings: T) -> T:
        compute = self._plan.compute(self._plan.paths.receipt(run))
        share = settings.batch_size // compute.devices
        return replace(settings, batch_size=min(share, compute.micro_batch or share), steps=10_000)

    def _pretraining_job(self, run: Pretraining) -> Job:
        cut = replace(run, settings=self._cut(run, run.settings), snapshots=())
        return Pretrainer(self._attempt(run), cut).job(pretrained=False)

    def _stand_in(self, run: FinetuneRecipe) -> Model:
        """Return the parent with random weights. An imported model is timed as the study's."""
        ours = (r for r in self._plan.runs if isinstance(r, Pretraining))
        alike = [r for r in ours if r.family_name == DEFAULT_FAMILY]
        parent = run.parent if isinstance(run.parent, Pretraining) else next(iter(alike), None)
        if parent is None:
            raise InputError("--calibrate needs a ViLT that is pretrained here. Add a strategy.")
        return self._pretraining_job(parent).learner.model.trained()

    def _finetuning(self, run: FinetuneRecipe) -> _Speed:
        model, speed = self._stand_in(run), _Speed()
        cut = replace(run, settings=self._cut(run, run.settings))
        if run.dual:
            cut = replace(run, dual=self._cut(run, run.dual))
        finetuner = Finetuner(self._attempt(run), cut)
        if run.seed is not None:
            job, speed = _time_training(lambda: finetuner.job(model, Inputs(data={})))
            model = job.learner.model.trained()
        model = model.for_task(TaskSetup(run.images)).to(hardware.device(self.compute)).eval()
        corpus = finetuner.corpus(run.settings.splits[:1])
        half = hardware.scores_in_half(self.compute) and not run.rerank
        per_pass = seconds_per_pass(model, corpus, run.used_scorer, _SECONDS / 2, half)
        return replace(speed, per_pass=per_pass)

    def speed(self, run: Run) -> _Speed:
        """Runs that differ only in their seed, rate or parent share one measurement."""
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
                self._speeds[key] = self._finetuning(run)
        return self._speeds[key]


def _start_up() -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import maskmill.runs.finetune"], check=True)
    return time.monotonic() - started


def calibrate(plan: Plan) -> tuple[Timer, str]:
    """Return a timer, and the name of the device that it was measured on."""
    if not any(isinstance(run, Pretraining) for run in plan.runs):
        raise InputError("--calibrate needs a study that pretrains. Add a strategy to its grid.")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr), user_errors():
        calibration = _Calibration(plan, Path(scratch))
        speeds = {run.name: calibration.speed(run) for run in plan.runs}
    start_up = _start_up()
    shares = {
        run.name: 1 / len(plan.runs_of(job)) for job in plan.jobs for run in plan.runs_of(job)
    }

    def seconds(run: Recipe, work: Work) -> float:
        speed, devices = speeds[run.name], plan.compute(plan.paths.receipt(run)).devices
        waiting = devices * (speed.setup + start_up * shares.get(run.name, 1))
        return waiting + work.items * speed.per_item + work.passes * speed.per_pass

    return seconds, hardware.device_name(calibration.compute)
