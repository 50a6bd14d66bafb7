"""The rows of many small runs: what each costs outside its steps, and how many an hour makes."""

import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from maskmill.core.settings import ComputeSettings, PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.models.api import Heads
from maskmill.scoring.joint import PairScorer
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.training.loop import train

from ..batching import pretraining_batches, pretraining_learner
from . import models
from .timing import Setup

ROOT = Path(__file__).resolve().parents[2]
# A small run is as large as one of flickr8k-findings: it takes these steps of 64 examples, and
# then scores all pairs of this many images and captions.
_STEPS = 1500
_GALLERY = 1000
_RUNS = 16


def has_workflow() -> bool:
    """Return whether studies can run here. A bare GPU machine has only the training libraries."""
    return bool(importlib.util.find_spec("snakemake"))


def _study(folder: Path, runs: int, **keys: Any) -> Path:
    """Write a study of two rates, whose models are scored without finetuning."""
    task = {"data": "scenes", "finetune": False, "captions_per_image": 1}
    grid = {"strategies": ["uniform"], "pretrain_seeds": list(range(runs // 2))}
    base = {
        "extends": "demo",
        "datasets": {"questions": None, "pairs": None},
        "tasks": {"retrieval": None, "questions": None, "pairs": None, "found": task},
        "grid": grid | {"finetune_seeds": [0], "shuffled_control": False},
    }
    (folder / "base.yaml").write_text(json.dumps(base))
    (folder / "study.yaml").write_text(json.dumps({"extends": "base", **keys}))
    return folder / "study.yaml"


def _snakemake(study: Path, target: str | Path) -> None:
    config = f"study={study}", f"results={study.parent / 'results'}"
    command = [
        sys.executable,
        "-m",
        "snakemake",
        str(target),
        "--cores",
        "all",
        "--config",
        *config,
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Error: the study failed.\n{done.stdout}{done.stderr}")


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def overhead(setup: Setup) -> dict[str, Any]:
    """The CPU time of runs of two steps, in the workflow's jobs and with a process for each."""
    from maskmill.planning.plan import Plan
    from maskmill.planning.starting import write_specs

    runs = 4 if setup.small else 5 * len(os.sched_getaffinity(0)) // 2 * 2
    seconds = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        study = _study(folder, runs, pretrain={"steps": 2, "objectives": {"contrastive": 1}})
        for side in ("ours", "peer"):
            config = {"study": study, "results": folder / side, "cache": folder / "cache"}
            plan = Plan.from_config(config, ROOT / "config/studies")
            write_specs(plan)
            maskmill = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
            for store in plan.data.stores.values():
                maskmill([sys.executable, "-m", "maskmill", "store", plan.paths.folder(store)])
            jobs = [plan.runs_of(receipt) for receipt in plan.jobs]
            if side == "peer":
                jobs = [job[first : first + 2] for job in jobs for first in range(0, len(job), 2)]
            started = _children_seconds()
            for job in jobs:
                flags = "--accelerator=cpu", f"--cache={plan.paths.cache}"
                folders = map(plan.paths.folder, job)
                maskmill([sys.executable, "-m", "maskmill", "train", *folders, *flags])
            seconds[side] = (_children_seconds() - started) / runs
    return seconds | {"ratio": seconds["peer"] / seconds["ours"], "unit": "CPU-s a run"}


def _workflow_seconds(setup: Setup, runs: int, shared: bool) -> float:
    """Time a real study from its prepared data to its scores."""
    gallery = 8 if setup.small else _GALLERY
    keys = {
        "datasets": {"scenes": {"sizes": {"train": 6 * gallery, "test": gallery}}},
        "model": {"width": 128, "heads": 2, "mlp_ratio": 4},
        "pretrain": {"steps": 2 if setup.small else _STEPS, "batch_size": 64, "lr": 1e-3},
        "compute": {"accelerator": setup.device.type, "runs_per_gpu": "auto" if shared else 1},
    }
    with tempfile.TemporaryDirectory() as name:
        study = _study(Path(name), runs, **keys)
        _snakemake(study, "prepare")
        started = perf_counter()
        _snakemake(study, study.parent / "results/study/scores.csv")
        return perf_counter() - started


def _bare_run(store: Store, setup: Setup) -> None:
    """Train and score as a small run does, with no study and no files of results."""
    compute = ComputeSettings(accelerator="cuda" if setup.on_gpu else "cpu")
    hardware.join_ranks(compute)
    corpus = Corpus(store, ["train"], models.SMALL.images)
    settings = PretrainSettings(64, 2 if setup.small else _STEPS)
    batches = pretraining_batches([corpus], "uniform", 0.15, settings)
    model = models.new_model(store, models.SMALL, Heads(mlm=True, itm=True))
    with tempfile.TemporaryDirectory() as name:
        train(Job(Path(name), Path(name), pretraining_learner(model), batches, settings, compute))
    examples = np.arange(8 if setup.small else _GALLERY) % len(corpus)
    scorer = PairScorer(model.to(setup.device), *corpus.texts(examples), half=setup.on_gpu)
    scorer.scores(corpus.images(corpus.image_rows[examples, 0]))


def _bare_seconds(store: Store, setup: Setup, runs: int, shared: bool) -> float:
    """Time the runs in new processes: one at a time, or one for every two CPUs as `auto` has."""
    at_once = max(1, len(os.sched_getaffinity(0)) // 2) if shared else 1
    started = perf_counter()
    with ProcessPoolExecutor(at_once, get_context("spawn")) as pool:
        list(pool.map(_bare_run, [store] * runs, [setup] * runs))
    return perf_counter() - started


def runs_an_hour(store: Store, setup: Setup) -> dict[str, Any]:
    """Small runs that share the GPU, against the same runs with `runs_per_gpu: 1`."""
    runs = 2 if setup.small else _RUNS
    seconds = _workflow_seconds if has_workflow() else partial(_bare_seconds, store)
    shared, alone = (3600 * runs / seconds(setup, runs, each) for each in (True, False))
    how = "through the workflow" if has_workflow() else "without the workflow, which is not here"
    return {"ours": shared, "peer": alone, "ratio": shared / alone, "unit": "runs/hour", "how": how}
