"""What a cluster must offer before anything is queued."""

import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from maskmill.cluster import slurm
from maskmill.cluster.requests import cpu_request, sbatch_options, training_request
from maskmill.errors import suggest
from maskmill.files import nearest_existing
from maskmill.planning.cost import Cost
from maskmill.planning.hardware import layout_problem
from maskmill.planning.plan import Plan
from maskmill.planning.recipes import EditsRecipe, StoreRecipe

_RUNS_AT_ONCE = 20  # assumed, for the room that their checkpoints take


def _unfetched(plan: Plan, outputs: set[Path]) -> Iterator[str]:
    if wanted := [path for path in plan.downloads() if Path(path) in outputs]:
        listed = "".join(f"\n  {path.removesuffix('/crawl.json')}" for path in wanted)
        yield (
            f"These are not fetched yet, and compute nodes may have no network:{listed}\n"
            "On a machine that has one, run this command again with the target `fetch` first, as "
            f"in `snakemake fetch --cores 8 --config study={plan.name}`."
        )


def _refusals(plan: Plan, receipts: list[Path]) -> Iterator[str]:
    site, wanted = plan.site, dict.fromkeys(plan.request(receipt) for receipt in receipts)
    problems = {each: layout_problem(each, site) for each in wanted}
    yield from filter(None, problems.values())
    if (listed := slurm.ask("sinfo", "--noheader", "--format=%R")).returncode:
        yield f"Slurm does not answer ({listed.stderr.strip()}). Run this on a login node."
        return
    partitions = list(dict.fromkeys(listed.stdout.split()))
    named = [
        (k, n) for k in ("partition", "cpu_partition") for n in (getattr(site, k) or "").split(",")
    ]
    if unknown := [(key, name) for key, name in named if name and name not in partitions]:
        for key, name in unknown:
            yield f"{plan.site_file}: {key}: there is no {name!r}. {suggest(name, partitions)}"
        return
    requests = {tuple(sbatch_options(cpu_request(site, 4), site.exclude)): "CPU jobs"} | {
        tuple(
            sbatch_options(training_request(site, plan.compute(receipt)), site.exclude)
        ): "training jobs"
        for receipt in receipts
        if not problems[plan.request(receipt)]
    }
    for options, what in requests.items():
        trial = slurm.ask("sbatch", "--test-only", *options, "--wrap=true")
        if trial.returncode and not slurm.is_passing(trial.stderr):
            asked = " ".join(o for o in options if not o.startswith(("--signal", "--nice")))
            told = " ".join(trial.stderr.split())
            yield f"Slurm would refuse the {what} ({asked}): {told}. Change {plan.site_file}."


def _room(plan: Plan, outputs: set[Path], receipts: list[Path]) -> Iterator[str]:
    cost, paths = Cost(plan, counting=False), plan.paths
    runs = [run for receipt in receipts for run in plan.runs_of(receipt) if not plan.done(run)]
    stores = [r for r in plan.recipes.values() if isinstance(r, StoreRecipe)]
    prepared = sum(
        max(0, cost.store_bytes(s) - sum(p.stat().st_size for p in paths.folder(s).glob("parts/*")))
        for s in stores
        if plan.output(s) in outputs
    )
    edits = [r for r in plan.recipes.values() if isinstance(r, EditsRecipe)]
    prepared += sum(cost.edits_bytes(r.store) for r in edits if plan.output(r) in outputs)
    needs = {
        paths.results: sum(cost.work(run).kept_bytes for run in runs),
        paths.cache: prepared + min(_RUNS_AT_ONCE, len(receipts)) * cost.checkpoint_bytes,
    }
    by_disk, folders = Counter[int](), dict[int, list[Path]]()
    for folder, size in needs.items():
        by_disk[disk := nearest_existing(folder).stat().st_dev] += int(size)
        folders.setdefault(disk, []).append(folder)
    for disk, size in by_disk.items():
        if size > (free := shutil.disk_usage(nearest_existing(folders[disk][0])).free):
            yield (
                f"{' and '.join(map(str, folders[disk]))}: about {size / 1e9:,.1f} GB are needed "
                f"and {free / 1e9:,.1f} are free. In {plan.site_file}, name another place, or set "
                "keep_finetuned_weights to false. `check_disk: false` skips this estimate."
            )


def cluster_problems(plan: Plan, outputs: set[Path], queues: bool) -> Iterator[str]:
    """queues: some of the jobs with these `outputs` would go to Slurm."""
    if queues:
        receipts = [path for path in sorted(outputs) if plan.runs_of(path)]
        yield from _unfetched(plan, outputs)
        yield from _refusals(plan, receipts)
        yield from _room(plan, outputs, receipts) if plan.site.check_disk else ()
