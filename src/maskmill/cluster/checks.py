"""Checks that run before any job is queued: downloads, Slurm's consent, and disk space."""

import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from maskmill.cluster.requests import cpu_request, sbatch_options, training_request
from maskmill.core import slurm
from maskmill.core.errors import suggest
from maskmill.core.files import nearest_existing
from maskmill.planning.plan import Plan
from maskmill.planning.work import Cost
from maskmill.study.hardware import layout_problem
from maskmill.study.recipes.caches import EditsRecipe, StoreRecipe

# The disk estimate assumes that at most this many runs hold a checkpoint at the same time.
_CONCURRENT_RUNS = 20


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


def _request_problems(plan: Plan, receipts: list[Path]) -> Iterator[str]:
    """Yield the reasons why the jobs with these receipts could not be submitted.

    Each distinct request is tried once with `sbatch --test-only`, which queues nothing.
    """
    site = plan.site
    hardware_requests = dict.fromkeys(plan.request(receipt) for receipt in receipts)
    layout_problems = {request: layout_problem(request, site) for request in hardware_requests}
    yield from filter(None, layout_problems.values())

    sinfo = slurm.run_command("sinfo", "--noheader", "--format=%R")
    if sinfo.returncode:
        yield f"Slurm does not answer ({sinfo.stderr.strip()}). Run this on a login node."
        return
    partitions = list(dict.fromkeys(sinfo.stdout.split()))
    if partition_problems := list(_partition_problems(plan, partitions)):
        yield from partition_problems
        return

    kind_by_options = {tuple(sbatch_options(cpu_request(site, 4), site.exclude)): "CPU jobs"}
    for receipt in receipts:
        if not layout_problems[plan.request(receipt)]:
            request = training_request(site, plan.compute(receipt))
            kind_by_options[tuple(sbatch_options(request, site.exclude))] = "training jobs"
    for options, kind in kind_by_options.items():
        trial = slurm.run_command("sbatch", "--test-only", *options, "--wrap=true")
        if trial.returncode and not slurm.is_transient(trial.stderr):
            shown = " ".join(o for o in options if not o.startswith(("--signal", "--nice")))
            reason = " ".join(trial.stderr.split())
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


def cluster_problems(plan: Plan, outputs: set[Path], queues: bool) -> Iterator[str]:
    """Yield a message for each problem that would stop the study's jobs on the cluster.

    outputs: the files that Snakemake is about to make.
    queues: whether any of those jobs would go to Slurm. If none would, nothing is checked.
    """
    if not queues:
        return
    receipts = [path for path in sorted(outputs) if plan.runs_of(path)]
    yield from _download_problems(plan, outputs)
    yield from _request_problems(plan, receipts)
    if plan.site.check_disk:
        yield from _disk_problems(plan, outputs, receipts)
