"""Timing a few real steps of each kind of run on the device at hand."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from maskmill.data.squares import Squares
from maskmill.errors import InputError
from maskmill.evaluation.all_pairs import PairScorer
from maskmill.evaluation.classify import predict_classes
from maskmill.evaluation.contrasts import joint_contrasts
from maskmill.stages import finetune, pretrain
from maskmill.stages.features import build_features
from maskmill.stages.fit import Run
from maskmill.stages.pmi import build_study_table
from maskmill.stages.screen import build_screen
from maskmill.stages.store import build_store
from maskmill.study.cost import Timer, Work
from maskmill.study.datasets import missing_files
from maskmill.study.plan import Plan
from maskmill.study.progress import Meter
from maskmill.study.recipes import (
    RUN_RECIPES,
    EditsRecipe,
    FeaturesRecipe,
    FinetuneRecipe,
    PmiRecipe,
    Pretraining,
    PretrainRecipe,
    Recipe,
    StatesRecipe,
    StoreRecipe,
    VilemRecipe,
    parts_of,
    states_of,
    write_spec,
)
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.training.loop import train

_SECONDS, _LEAST_STEPS = 4.0, 4
_SCORED_EXAMPLES, _SCORED_CAPTIONS = 256, 1000


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class _Speed:
    setup: float
    per_item: float
    per_pass: float = 0.0


def _build(plan: Plan, recipe: Recipe) -> None:
    """Whatever data this run reads, as the workflow would make it."""
    for part in (p for p in parts_of(recipe) if not isinstance(p, RUN_RECIPES)):
        if plan.done(part):
            continue
        _build(plan, part)
        write_spec(folder := plan.places.folder(part), part)
        data = plan.data.of(part) if isinstance(part, StoreRecipe) else None
        if plan.to_fetch(part) or (data and (missing_files(data) or data.jobs > 1)):
            raise InputError(
                f"--calibrate times real data, and {part.label} is not ready. First run "
                f"`snakemake fetch prepare --cores all --config study={plan.name}`."
            )
        if data:
            data.write_whereabouts(folder)
            build_store(folder, plan.places)
        elif isinstance(part, EditsRecipe):
            raise InputError(
                "--calibrate needs the editor's candidates. First run "
                f"`snakemake {plan.output(part)} --cores all --config study={plan.name}`."
            )
        elif isinstance(part, FeaturesRecipe | StatesRecipe):
            build_features(folder, plan.places, plan.study.compute.threads)
        else:
            (build_study_table if isinstance(part, PmiRecipe) else build_screen)(
                folder, plan.places
            )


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
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder, self._speeds = plan, folder, dict[Any, _Speed]()

    def _stand_in(self, parent: Any) -> PretrainRecipe:
        """With random weights. An imported model is timed as the study's first."""
        first = next((r for r in (parent, *self._plan.runs) if isinstance(r, PretrainRecipe)), None)
        if first is None:
            raise InputError("--calibrate needs a ViLT that is pretrained here. Add a strategy.")
        return replace(first, model=replace(first.model, init=None))

    def _run(self, recipe: Any) -> tuple[Run, Any]:
        """One device takes one micro-batch per step, for as many steps as there is time."""
        compute = self._plan.compute(self._plan.places.receipt(recipe))
        threads = max(1, compute.threads // compute.devices)
        alone = replace(compute, devices=1, nodes=1, threads=threads, loggers=())
        hardware.join_ranks(alone)
        self.compute = alone
        key = "dual" if getattr(recipe, "dual", None) else "settings"
        size = min(
            getattr(recipe, key).batch_size // compute.devices, compute.micro_batch or 1 << 30
        )
        settings = replace(getattr(recipe, key), batch_size=size, steps=10_000)
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        run = Run(folder, folder, self._plan.places, alone, Meter(folder, 1))
        return run, replace(recipe, **{key: settings})

    def _pretraining(self, recipe: PretrainRecipe) -> _Speed:
        run, cut = self._run(recipe)
        return _time_training(lambda: self._job(run, self._stand_in(cut)))[1]

    def _job(self, run: Run, recipe: PretrainRecipe) -> Job:
        return pretrain.job_of(run, recipe, self._plan.study.own.get(recipe.strategy))

    def _finetuning(self, recipe: FinetuneRecipe) -> _Speed:
        run, cut = self._run(recipe)
        _build(self._plan, parent := self._stand_in(recipe.parent))
        model = self._job(run, parent).model
        speed = _Speed(0, 0)
        if recipe.seed is not None:
            job, speed = _time_training(lambda: finetune.job_of(run, cut, model, {})[0])
            model = job.model
        corpus = finetune.corpus_of(run, cut, cut.settings.splits[:1])
        model.to(hardware.device(run.compute)).eval()
        started, passes = time.monotonic(), 0
        if recipe.store.source.kind == "captions":
            captions = np.arange(min(len(corpus), _SCORED_CAPTIONS))
            scorer, images = PairScorer(model, *corpus.texts(captions)), corpus.image_rows[:, 0]
            while time.monotonic() - started < _SECONDS / 2:
                passes += scorer.scores(
                    corpus.patches(images[: 1 + passes // len(captions)][-8:])
                ).size
        elif recipe.store.source.kind == "contrasts":
            passes = joint_contrasts(model, corpus).size
        else:
            ranks = max(1, len(corpus) // _SCORED_EXAMPLES)
            corpus.rows, corpus.image_rows = corpus.rows[::ranks], corpus.image_rows[::ranks]
            passes = len(predict_classes(model, corpus)) * recipe.store.source.pictures
        return replace(speed, per_pass=(time.monotonic() - started) / passes)

    def _dual(self, recipe: Any) -> _Speed:
        from maskmill.evaluation.embedding import BATCH, embed_images
        from maskmill.stages import vilem

        run, cut = self._run(recipe)
        if isinstance(recipe, VilemRecipe):
            return _time_training(lambda: vilem.pretraining_job(run, cut)[0])[1]
        job, sources = vilem.pretraining_job(run, recipe.parent)
        model, speed = job.model.trained().at_size(recipe.images.size), _Speed(0, 0)
        squares = Squares(sources[0].corpus.store, recipe.images.size)
        if recipe.seed is not None:
            job, speed = _time_training(lambda: vilem.finetuning_job(run, cut, model, {})[0])
            job.model.trained()
        started, images = time.monotonic(), sources[0].corpus.image_rows[:BATCH, 0]
        cached = states_of(recipe.store, model.blueprint.model)
        taken = (sources[0].squares if cached else squares).take(images)
        embed_images(model.to(hardware.device(run.compute)), [taken])
        return replace(speed, per_pass=(time.monotonic() - started) / len(images))

    def speed(self, run: Any) -> _Speed:
        """Runs that differ only in their seed, rate or parent share one measurement."""
        arm = getattr(run, "parent", run)
        dual = isinstance(arm, VilemRecipe)
        if isinstance(run, Pretraining):
            key: Any = run.arm
        else:
            key = (
                run.store.name,
                repr(run.training),
                run.seed is None,
                dual and bool(arm.editor),
                dual,
            )
        if (key := (key, id(self._plan.study_of(run)))) not in self._speeds:
            _build(self._plan, run)
            timed: Any = self._pretraining if isinstance(run, PretrainRecipe) else self._finetuning
            self._speeds[key] = (self._dual if dual else timed)(run)
        return self._speeds[key]


def _start_up() -> float:
    started = time.monotonic()
    subprocess.run([sys.executable, "-c", "import maskmill.stages.finetune"], check=True)
    return time.monotonic() - started


def calibrate(plan: Plan) -> tuple[Timer, str]:
    """A timer, and the name of the device that it was measured on."""
    if not any(isinstance(run, Pretraining) for run in plan.runs):
        raise InputError("--calibrate needs a study that pretrains. Add a strategy to its grid.")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        calibration = _Calibration(plan, Path(scratch))
        speeds = {run.name: calibration.speed(run) for run in plan.runs}
    start_up = _start_up()
    shares = {
        run.name: 1 / len(plan.runs_of(job)) for job in plan.jobs for run in plan.runs_of(job)
    }

    def seconds(run: Any, work: Work) -> float:
        speed, devices = speeds[run.name], plan.compute(plan.places.receipt(run)).devices
        waiting = devices * (speed.setup + start_up * shares.get(run.name, 1))
        return waiting + work.items * speed.per_item + work.passes * speed.per_pass

    return seconds, hardware.device_name(calibration.compute)
