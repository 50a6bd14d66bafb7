"""Estimating a study's cost for `maskmill plan`, and listing the assumptions behind it."""

import re
from typing import Any

from maskmill.core.errors import warn
from maskmill.core.settings import GPUS
from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.planning.pricing.cost import (
    RECHECKED_SHARE,
    SCORING_SHARE,
    TRAINING_SHARE,
    cpus_needed,
    data_sheet_timer,
    gpu_of,
    loader_workers,
    with_loading,
)
from maskmill.planning.pricing.work import Cost, Timer
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import EditsRecipe, StoreRecipe
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining


def _totals_with_three_seeds(plan: Plan, timer: Timer) -> dict[str, float] | None:
    """Return the cost that a study with fewer pretraining seeds would have with three.

    Returns None if the study has three seeds already, or does not pretrain.
    """
    seeds = plan.study.grid.pretrain_seeds
    pretrains = any(isinstance(run, Pretraining) for run in plan.runs)
    if len(seeds) >= 3 or not pretrains:
        return None
    larger = plan.with_pretrain_seeds((*seeds, max(seeds) + 1, max(seeds) + 2)[:3])
    # A calibrated timer knows only this study's runs. So each added run is timed as the existing
    # run that differs from it only in its pretraining seed.
    existing = {_key_without_seed(plan, run): run for run in plan.runs}
    by_stage = Cost(larger).stages(
        lambda run, work: timer(existing[_key_without_seed(larger, run)], work)
    )
    return _totals(by_stage)


def _key_without_seed(plan: Plan, run: Recipe) -> tuple[str, ...]:
    return plan.experiment_of(run).variant, plan.task_of(run), re.sub(r"-p\d+", "", run.label)


def _cpus_by_stage(plan: Plan, cost: Cost, timer: Timer) -> dict[str, int]:
    """Return the CPUs per GPU that keep it busy, for each stage that spends time on loading."""
    cpus: dict[str, int] = {}
    for run in plan.runs:
        work = cost.work(run)
        if work.loading_seconds:
            stage = plan.task_of(run)
            cpus[stage] = max(cpus.get(stage, 0), cpus_needed(timer, run, work))
    return cpus


def _steps_in_budget(plan: Plan, cost: Cost) -> dict[str, int]:
    """Return the pretraining steps of each config whose length is set by `pretrain.flops`."""
    parents = {cell.config: cell.recipe.parent for cell in plan.cells}
    return {
        config: cost.work(run).steps
        for config, run in parents.items()
        if isinstance(run, Pretraining) and run.settings.flops
    }


def _totals(by_stage: dict[str, dict[str, float]]) -> dict[str, float]:
    """Add up each quantity over the stages."""
    keys = next(iter(by_stage.values()))
    return {key: sum(row[key] for row in by_stage.values()) for key in keys}


def estimate(plan: Plan, gpu: str | None, calibrated: bool) -> dict[str, Any]:
    """Return a study's time, FLOPs and disk space, as `maskmill plan --json` prints them.

    gpu: the key in `GPUS` of the GPU whose data sheet gives the speed. Default: the site's.
    calibrated: whether to time each stage on this machine instead.
    """
    if calibrated:
        from maskmill.planning.pricing.calibrate import calibrate

        timer, device = calibrate(plan)
        speed_assumption = (
            f"Speeds were timed just now on one {device}, over a few seconds of each stage. "
            "Start-up is included. Time lost between devices is not."
        )
    else:
        device = (gpu or gpu_of(plan)).lower()
        timer = with_loading(plan, data_sheet_timer(plan, device))
        training_tflops, fp32_tflops = GPUS[device]
        speed_assumption = (
            f"These hours are arithmetic, and no GPU has confirmed them. One {device.upper()} is "
            "assumed to train, and to score all pairs in half precision, "
            f"at {TRAINING_SHARE:.0%} of its {training_tflops:g} TFLOP/s. Other scoring, and the "
            f"{RECHECKED_SHARE:.1%} of pairs that are assumed to be rechecked, are in fp32 at "
            f"{SCORING_SHARE:.0%} of {fp32_tflops:g}. A small model gets nowhere near that: "
            "use --calibrate. Start-up and the queue are left out."
        )
    cost = Cost(plan)
    by_stage = cost.stages(timer)
    for problem in sorted(cost.problems):
        warn(problem)
    stages = [{"stage": name, **row} for name, row in by_stage.items()]
    stores = [recipe for recipe in plan.used() if isinstance(recipe, StoreRecipe)]
    assumptions = [
        speed_assumption,
        "FLOPs were counted on the real models and losses, with every strategy taken as uniform.",
    ]
    is_for_cpu = plan.study.compute.accelerator == "cpu"
    cpus = (
        {}
        if calibrated or is_for_cpu
        else _cpus_by_stage(plan, cost, data_sheet_timer(plan, device))
    )
    if cpus:
        needs = ", ".join(f"{count} for {stage}" for stage, count in cpus.items())
        assumptions.append(
            f"Training takes as long as the slower of a GPU and its {loader_workers(plan)} loader "
            f"worker(s). At the measured loader rates, RandAugment included, a GPU needs these "
            f"CPUs to stay busy: {needs}. The site's cpus_per_gpu is {plan.site.cpus_per_gpu}."
        )
    unprepared = [plan.data.of(store).name for store in stores if not cost.size(store).measured]
    if not cost.is_prepared:
        sized = f" The sizes of {', '.join(unprepared)} are published or counted, not measured."
        assumptions.append(
            "Until all the data is prepared, FLOPs are counted on made-up captions and images."
            + sized * bool(unprepared)
        )
    steps = _steps_in_budget(plan, cost)
    if steps:
        listed = ", ".join(f"{count:,} for {config}" for config, count in steps.items())
        doubt = "" if cost.is_prepared else " They may be off twofold until the data is prepared."
        assumptions.append(f"pretrain.flops gives about these steps: {listed}.{doubt}")
    edited_stores = [recipe.store for recipe in plan.used() if isinstance(recipe, EditsRecipe)]
    if edited_stores:
        assumptions.append("The editor's one pass over the captions is left out, but for its disk.")
    store_bytes = sum([*map(cost.store_bytes, stores), *map(cost.edits_bytes, edited_stores)])
    # A zero-shot run is a finetuning run whose seed is None.
    finetune_seeds = [run.seed for run in plan.runs if isinstance(run, FinetuneRecipe)]
    return {
        **_totals(by_stage),
        "with_three_seeds": _totals_with_three_seeds(plan, timer),
        "study": plan.name,
        "device": device,
        "cpus_per_gpu_needed": cpus,
        "steps_in_flops": steps,
        "pretrain_runs": sum(isinstance(run, Pretraining) for run in plan.runs),
        "finetune_runs": sum(seed is not None for seed in finetune_seeds),
        "zero_shot_runs": finetune_seeds.count(None),
        "gpu_hours_spent": budget.spent(plan),
        "budget_gpu_hours": plan.study.budget.gpu_hours,
        "over_budget": budget.excess(plan, plan.runs, timer, cost),
        "stores_gb": store_bytes / 1e9,
        "checkpoints_gb_per_running_job": cost.checkpoint_bytes / 1e9,
        "stages": stages,
        "assumptions": assumptions,
    }
