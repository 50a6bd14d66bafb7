"""A study's cost, with the assumptions behind it."""

import re
from typing import Any

from maskmill.planning import budget
from maskmill.planning.cost import (
    IMAGES_PER_CORE,
    SCORING_SHARE,
    TRAINING_SHARE,
    Cost,
    Timer,
    by_data_sheet,
    gpu_of,
    loader_workers,
    with_loading,
)
from maskmill.planning.plan import Plan
from maskmill.planning.recipes import EditsRecipe, FinetuneRecipe, Pretraining, Recipe, StoreRecipe
from maskmill.settings import GPUS


def _with_three_seeds(plan: Plan, timer: Timer) -> dict[str, float] | None:
    """Price a study of one pretraining seed with two more."""
    pretrained = any(isinstance(run, Pretraining) for run in plan.runs)
    if len(seeds := plan.study.grid.pretrain_seeds) > 1 or not pretrained:
        return None
    more = plan.with_pretrain_seeds((seeds[0], seeds[0] + 1, seeds[0] + 2))
    # A calibrated timer knows only this study's runs, so each new run is timed as its twin.
    twins = {_without_seed(plan, run): run for run in plan.runs}
    stages = Cost(more).stages(lambda run, work: timer(twins[_without_seed(more, run)], work))
    return _totals(stages)


def _without_seed(plan: Plan, run: Recipe) -> tuple[str, ...]:
    return plan.experiment_of(run).variant, plan.task_of(run), re.sub(r"-p\d+", "", run.label)


def _totals(by_stage: dict[str, dict[str, float]]) -> dict[str, float]:
    keys = next(iter(by_stage.values()))
    return {key: sum(row[key] for row in by_stage.values()) for key in keys}


def estimate(plan: Plan, gpu: str | None, calibrated: bool) -> dict[str, Any]:
    if calibrated:
        from maskmill.runs.calibrate import calibrate

        timer, device = calibrate(plan)
        speed = (
            f"Speeds were timed just now on one {device}, over a few seconds of each stage. "
            "Start-up is included. Time lost between devices is not."
        )
    else:
        timer = with_loading(plan, by_data_sheet(device := (gpu or gpu_of(plan)).lower()))
        speed = (
            f"One {device.upper()} is assumed to train at {TRAINING_SHARE:.0%} of its "
            f"{GPUS[device][0]:g} TFLOP/s, and to score in fp32 at {SCORING_SHARE:.0%} of "
            f"{GPUS[device][1]:g}. That has not been measured, and a small model gets nowhere near "
            "it: use --calibrate. Training takes as long as the slower of the GPU and its "
            f"{loader_workers(plan)} loader worker(s), at {IMAGES_PER_CORE} images of 384 pixels a "
            "second each. Start-up and the queue are left out."
        )
    cost = Cost(plan)
    by_stage = cost.stages(timer)
    stages = [{"stage": name, **row} for name, row in by_stage.items()]
    used = [r for r in plan.used() if isinstance(r, StoreRecipe)]
    assumptions = [speed, "FLOPs count no padding, and training costs three forward passes."]
    if guessed := [
        plan.data.of(store).name for store in used if not cost.size(None, store).measured
    ]:
        assumptions.append(
            f"Not prepared yet, so with published or counted sizes, 15 tokens a text and a usual "
            f"image shape: {', '.join(guessed)}."
        )
    if cost.measured:
        assumptions.append(
            f"FLOPs were measured, on blank inputs, for {', '.join(sorted(cost.measured))}."
        )
    if any(isinstance(run, Pretraining) and (run.plugins or run.keywords) for run in plan.runs):
        assumptions.append(
            "FLOPs count one more pass for an objective of your own, and none for a strategy. "
            "--calibrate times what they really take."
        )
    if edits := [recipe.store for recipe in plan.used() if isinstance(recipe, EditsRecipe)]:
        assumptions.append("The editor's one pass over the captions is left out, but for its disk.")
    finetunes = [run.seed for run in plan.runs if isinstance(run, FinetuneRecipe)]
    return {
        **_totals(by_stage),
        "with_three_seeds": _with_three_seeds(plan, timer),
        "study": plan.name,
        "device": device,
        "pretrain_runs": sum(isinstance(run, Pretraining) for run in plan.runs),
        "finetune_runs": sum(seed is not None for seed in finetunes),
        "zero_shot_runs": finetunes.count(None),
        "gpu_hours_spent": budget.spent(plan),
        "budget_gpu_hours": plan.study.budget.gpu_hours,
        "over_budget": budget.excess(plan, plan.runs, timer, cost),
        "stores_gb": sum([*map(cost.store_bytes, used), *map(cost.edits_bytes, edits)]) / 1e9,
        "checkpoints_gb_per_running_job": cost.checkpoint_bytes / 1e9,
        "stages": stages,
        "assumptions": assumptions,
    }
