"""Checks that run before any job is queued: downloads, Slurm's consent, and disk space."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from maskmill.cluster.requests import cpu_request, sbatch_options, training_request
from maskmill.core import slurm
from maskmill.core.errors import suggest, warn
from maskmill.core.files import nearest_existing
from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.planning.pricing.work import Cost
from maskmill.study.hardware import layout_problem
from maskmill.study.recipes.caches import EditsRecipe, PmiRecipe, ScreenRecipe, StoreRecipe

# The disk estimate assumes that at most this many runs hold a checkpoint at the same time.
_CONCURRENT_RUNS = 20
_ON_CPUS = StoreRecipe | ScreenRecipe | PmiRecipe
_TRIAL = ("--job-name=maskmill-trial", "--output=/dev/null")


def _download_problems(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    missing = [path for path in plan.downloads() if Path(path) in outputs]
    if missing:
        listing = "".join(f"\n  {path.removesuffix('/crawl.json')}" for path in missing)
        yield (
            f"These are not fetched yet, and compute nodes may have no network:{listing}\n"
            "On a machine that has one, run this command again with the target `fetch` first, as "
            f"in `snakemake fetch --cores 8 --config study={plan.name}`."
        )


def _partition_problems(plan: Plan, partitions: list[str]) -> Iterator[str]:
    """Yield a message for each partition in the site file that is not among `partitions`."""
    for key in ("partition", "cpu_partition"):
        for name in (getattr(plan.site, key) or "").split(","):
            if name and name not in partitions:
                yield f"{plan.site_file}: {key}: there is no {name!r}. {suggest(name, partitions)}"


def _refusal(options: Sequence[str]) -> slurm.Refused | None:
    """Return why Slurm would never take a job with these options, or None if it may."""
    trial = slurm.run_command("sbatch", "--test-only", *options, "--wrap=true")
    refusal = slurm.Refused(trial.stderr) if trial.returncode else None
    if refusal and "node configuration is not available" in str(refusal):
        # The trial leaves out nodes that are down or drained, for which a real job would wait.
        try:
            slurm.run_command("scancel", slurm.submit([*options, *_TRIAL], "true"))
        except slurm.Refused as real:
            return None if real.is_transient else real
        warn("some nodes that the jobs need are down or drained. The jobs will wait for them.")
        return None
    return None if not refusal or refusal.is_transient else refusal


def _request_problems(plan: Plan, outputs: set[Path], receipts: list[Path]) -> Iterator[str]:
    """Yield the reasons why the jobs could not be submitted. Each request is tried once."""
    site = plan.site
    layout_problems = {receipt: layout_problem(plan.request(receipt), site) for receipt in receipts}
    yield from filter(None, layout_problems.values())
    try:
        partitions = [name for (name,) in slurm.listing("sinfo", "--all", fields="%R")]
    except slurm.Refused as refusal:
        if refusal.is_transient:
            warn(f"Slurm is slow to answer ({refusal}), so the jobs' requests are not tried first.")
        else:
            yield f"Slurm does not answer ({refusal}). Run this on a login node."
        return
    if partition_problems := list(_partition_problems(plan, partitions)):
        yield from partition_problems
        return

    fitting = (receipt for receipt, problem in layout_problems.items() if not problem)
    requests = [("training jobs", training_request(site, plan.compute(each))) for each in fitting]
    if any(isinstance(r, _ON_CPUS) and plan.output(r) in outputs for r in plan.recipes.values()):
        requests.append(("CPU jobs", cpu_request(site)))
    kinds = {tuple(sbatch_options(request, site.exclude)): kind for kind, request in requests}
    for options, kind in kinds.items():
        if reason := _refusal(options):
            shown = " ".join(o for o in options if not o.startswith(("--signal", "--nice")))
            yield f"Slurm would refuse the {kind} ({shown}): {reason}. Change {plan.site_file}."


def _bytes_to_prepare(plan: Plan, cost: Cost, outputs: set[Path]) -> float:
    """Estimate the bytes that the stores and edits among `outputs` will add to the cache."""
    total: float = 0
    for recipe in plan.recipes.values():
        if isinstance(recipe, StoreRecipe) and plan.output(recipe) in outputs:
            parts = plan.paths.folder(recipe).glob("parts/*")
            written = sum(part.stat().st_size for part in parts)
            total += max(0, cost.store_bytes(recipe) - written)
        elif isinstance(recipe, EditsRecipe) and plan.output(recipe) in outputs:
            total += cost.edits_bytes(recipe.store)
    return total


def _disk_problems(plan: Plan, outputs: set[Path], receipts: list[Path]) -> Iterator[str]:
    cost = Cost(plan, counting=False)
    runs = [run for receipt in receipts for run in plan.runs_of(receipt) if not plan.done(run)]
    prepared_bytes = _bytes_to_prepare(plan, cost, outputs)
    concurrent_runs = min(_CONCURRENT_RUNS, len(receipts))
    bytes_by_folder = {
        plan.paths.results: sum(cost.work(run).kept_bytes for run in runs),
        plan.paths.cache: prepared_bytes + concurrent_runs * cost.checkpoint_bytes,
    }

    # The results and the cache may be on one disk, and then their needs add up.
    bytes_by_disk = Counter[int]()
    folders_by_disk: dict[int, list[Path]] = {}
    for folder, size in bytes_by_folder.items():
        disk = nearest_existing(folder).stat().st_dev
        bytes_by_disk[disk] += int(size)
        folders_by_disk.setdefault(disk, []).append(folder)

    for disk, size in bytes_by_disk.items():
        folders = folders_by_disk[disk]
        free = shutil.disk_usage(nearest_existing(folders[0])).free
        if size > free:
            yield (
                f"{' and '.join(map(str, folders))}: about {size / 1e9:,.1f} GB are needed "
                f"and {free / 1e9:,.1f} are free. In {plan.site_file}, name another place, or set "
                "keep_finetuned_weights to false. `check_disk: false` skips this estimate."
            )


def cluster_problems(plan: Plan, outputs: set[Path], queues: bool) -> list[str]:
    """Return a message for each problem that would stop the study's jobs on the cluster.

    A study that is under way has passed these checks, and is only warned: nobody is there to start
    it again, and the nodes or the disk may well recover.
    outputs: the files that Snakemake is about to make.
    queues: whether any of those jobs would go to Slurm. If none would, nothing is checked.
    """
    if not queues:
        return []
    receipts = [path for path in sorted(outputs) if plan.runs_of(path)]
    problems = [*_download_problems(plan, outputs), *_request_problems(plan, outputs, receipts)]
    if plan.site.check_disk:
        problems += _disk_problems(plan, outputs, receipts)
    return budget.unless_under_way(problems)
