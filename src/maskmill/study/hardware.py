"""How many processes a run gets, and on how many nodes."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cache

from maskmill.data.stream import Layout
from maskmill.errors import InputError
from maskmill.settings import ComputeSettings
from maskmill.study.site import Site

SCORING_STAGE = "scoring"  # that one device does alone, whatever the site offers


@cache
def _listed_gpus() -> tuple[str, ...]:
    if not shutil.which("nvidia-smi"):
        return ()
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return () if done.returncode else tuple(done.stdout.split())


def visible_gpus() -> tuple[str, ...]:
    """This machine's GPUs, as CUDA_VISIBLE_DEVICES names them, found without loading torch."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return _listed_gpus()
    return tuple(name for name in named.split(",") if name.strip() not in ("", "-1"))


@dataclass(frozen=True)
class Demand:
    """What a study asks for one run. `stage` is its place in the study, for messages."""

    stage: str
    batch_size: int
    devices: int
    micro_batch: int | None


def _divides(demand: Demand, devices: int) -> bool:
    try:
        Layout(demand.batch_size, devices, demand.micro_batch)
    except InputError:
        return False
    return True


def on_this_machine(demand: Demand, compute: ComputeSettings) -> ComputeSettings:
    """With fewer GPUs than the study asks for, accumulation makes up the batch."""
    devices = demand.devices
    if compute.accelerator != "cpu" and (present := len(visible_gpus())):
        fitting = (n for n in range(min(devices, present), 0, -1) if _divides(demand, n))
        devices = next(fitting, 1)
    return replace(compute, devices=devices, micro_batch=demand.micro_batch)


def _site_key(demand: Demand) -> str:
    return "pretrain_gpus" if demand.stage.endswith("pretrain") else "finetune_gpus"


def _devices(demand: Demand, site: Site) -> int:
    return (
        1 if demand.stage == SCORING_STAGE else getattr(site, _site_key(demand)) or demand.devices
    )


def on_the_cluster(demand: Demand, compute: ComputeSettings, site: Site) -> ComputeSettings:
    devices = _devices(demand, site)
    threads = min(site.cpus_per_gpu, max(1, compute.threads // demand.devices))
    return replace(
        compute,
        devices=devices,
        nodes=-(-devices // site.gpus_per_node),
        threads=threads * devices,
        workers=min(compute.workers, site.cpus_per_gpu - 1),
        micro_batch=demand.micro_batch,
    )


def layout_problem(demand: Demand, site: Site) -> str | None:
    def fits(devices: int) -> bool:
        return _divides(demand, devices) and not devices % -(-devices // site.gpus_per_node)

    devices = _devices(demand, site)
    if fits(devices):
        return None
    fitting = [n for n in range(1, demand.batch_size + 1) if fits(n)]
    near = [n for n in fitting if n < devices][-1:] + [n for n in fitting if n > devices][:1]
    at_a_time = f", {demand.micro_batch} at a time," if demand.micro_batch else ""
    return (
        f"{demand.stage}: a batch of {demand.batch_size}{at_a_time} does not divide evenly among "
        f"{devices} GPUs on nodes of {site.gpus_per_node}. Set {_site_key(demand)} in the site "
        f"file to {' or '.join(map(str, near)) or 1}."
    )
