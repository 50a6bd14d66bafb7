"""Turning a run's work into device time, by a GPU's data sheet."""

import math
import re
from dataclasses import replace
from functools import cache

from maskmill.core.errors import InputError, suggest, warn
from maskmill.core.settings import GPUS
from maskmill.planning.plan import Plan, Run
from maskmill.planning.pricing.work import Timer, Work
from maskmill.study.hardware import cluster_workers

TRAINING_SHARE = 0.4  # of the half-precision peak; assumed
SCORING_SHARE = 0.7  # of the fp32 peak; assumed
RECHECKED_SHARE = 0.002  # of the pairs that are scored in half precision; assumed


def by_data_sheet(gpu: str, half_scoring: bool = True) -> Timer:
    """Return a timer that prices a run's FLOPs at an assumed share of this GPU's peak."""
    if gpu not in GPUS:
        raise InputError(f"--gpu {gpu}: not known. {suggest(gpu, GPUS)} Or use --calibrate.")
    half_tflops, full_tflops = GPUS[gpu][:2]
    half = 1e12 * half_tflops * TRAINING_SHARE  # FLOP/s
    full = 1e12 * full_tflops * SCORING_SHARE

    def seconds(_: Run, work: Work) -> float:
        scoring = work.scoring_flop / full
        if half_scoring and work.may_halve:
            scoring = min(scoring, work.scoring_flop / half + RECHECKED_SHARE * scoring)
        return work.training_flop / half + scoring

    return seconds


def gpu_of(plan: Plan) -> str:
    """Return the known GPU that the site's `gpu_type` names, or else a100."""
    return _known_gpu(plan.site.gpu_type or "a100")


@cache  # so that it warns once
def _known_gpu(gpu_type: str) -> str:
    named = re.sub(r"[^a-z0-9]", "", gpu_type.lower())
    matches = [gpu for gpu in GPUS if gpu in named]
    if not matches:
        warn(
            f"The site's gpu_type, {gpu_type}, is none of {', '.join(GPUS)}, so estimates and the "
            "budget's check assume an A100. `maskmill plan --calibrate` times your own GPU."
        )
    return max(matches, key=len, default="a100")


def loader_workers(plan: Plan) -> int:
    compute = plan.study.compute
    return cluster_workers(compute.workers, plan.site, compute.accelerator != "cpu")


def _training_seconds(timer: Timer, run: Run, work: Work) -> float:
    return timer(run, replace(work, scoring_flop=0))


def cpus_needed(timer: Timer, run: Run, work: Work) -> int:
    """Return the CPUs that keep one device busy: its loader's workers, and one for the rank."""
    training = _training_seconds(timer, run, work)
    return 1 + (math.ceil(work.loading_seconds / training) if training else 0)


def data_sheet_timer(plan: Plan, gpu: str | None = None) -> Timer:
    """Return the study's timer for a GPU that never waits for its loader."""
    compute = plan.study.compute
    is_auto = compute.half_scoring == "auto" and compute.precision != "32-true"
    return by_data_sheet(gpu or gpu_of(plan), is_auto or compute.half_scoring == "on")


def with_loading(plan: Plan, timer: Timer) -> Timer:
    """Have training take as long as the slower of the device and its loader."""

    def seconds(run: Run, work: Work) -> float:
        waiting = work.loading_seconds
        workers = loader_workers(plan)
        if workers:
            waiting = max(0, waiting / workers - _training_seconds(timer, run, work))
        return timer(run, work) + waiting

    return seconds
