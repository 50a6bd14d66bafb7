"""How many processes a run gets, and on how many nodes."""

import math
import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cache

from maskmill.core.errors import InputError
from maskmill.core.settings import ComputeSettings
from maskmill.data.stream import BatchSplit
from maskmill.study.site import Site

SCORING_STAGE = "scoring"  # This stage runs on one device, whatever the site offers.
CPU_RANK_GB = 4  # the host memory of a small run's process


@cache
def _listed_gpus() -> tuple[str, ...]:
    if not shutil.which("nvidia-smi"):
        return ()
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, check=False)
    return () if done.returncode else tuple(done.stdout.split())


def visible_gpus() -> tuple[str, ...]:
    """Return this machine's GPUs as CUDA_VISIBLE_DEVICES names them, without loading torch."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        return _listed_gpus()
    return tuple(name for name in named.split(",") if name.strip() not in ("", "-1"))


@dataclass(frozen=True)
class HardwareRequest:
    """What a study asks for one run. `stage` is its place in the study, for messages."""

    stage: str
    batch_size: int
    devices: int
    micro_batch: int | None


SCORING_ALONE = HardwareRequest(SCORING_STAGE, 1, 1, None)


def _batch_divides(request: HardwareRequest, devices: int) -> bool:
    try:
        BatchSplit(request.batch_size, devices, request.micro_batch)
    except InputError:
        return False
    return True


def loader_workers(asked: int | None, cpus: int, on_gpu: bool) -> int:
    """Return the loader's workers for a device that has `cpus`, of which its rank takes one.

    asked: the study's `compute.workers`. A run on a CPU needs its cores for training.
    """
    if asked is None:
        return max(0, cpus - 1) if on_gpu else 0
    return asked


def usable_cpus() -> int:
    """Return how many CPUs this process may use, which inside a Slurm job are the job's."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none.
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def host_per_gpu(compute: ComputeSettings) -> tuple[int, int]:
    """Return the CPUs, and the GB of memory, that go with each GPU that this process may use."""
    gpus = max(1, len(visible_gpus()))
    if compute.memory_gb and "SLURM_CPUS_PER_TASK" in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"]), compute.memory_gb
    machine_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10**9
    return usable_cpus() // gpus, compute.memory_gb or machine_gb // gpus


def cluster_workers(asked: int | None, site: Site, on_gpu: bool = True) -> int:
    """Return the loader's workers for each device of a job on the cluster."""
    return min(loader_workers(asked, site.cpus_per_gpu, on_gpu), site.cpus_per_gpu - 1)


def on_this_machine(request: HardwareRequest, compute: ComputeSettings) -> ComputeSettings:
    """Fit a request to this machine's GPUs.

    With fewer GPUs than the study asks for, gradient accumulation keeps the batch size.
    """
    devices = request.devices
    available = 0 if compute.accelerator == "cpu" else len(visible_gpus())
    if available:
        candidates = range(min(devices, available), 0, -1)
        devices = next((count for count in candidates if _batch_divides(request, count)), 1)
    workers = loader_workers(compute.workers, usable_cpus() // max(1, available), bool(available))
    return replace(compute, devices=devices, workers=workers, micro_batch=request.micro_batch)


def _site_key(request: HardwareRequest) -> str:
    return "pretrain_gpus" if request.stage.endswith("pretrain") else "finetune_gpus"


def _cluster_devices(request: HardwareRequest, site: Site) -> int:
    if request.stage == SCORING_STAGE:
        return 1
    return getattr(site, _site_key(request)) or request.devices


def _nodes_needed(devices: int, site: Site) -> int:
    return math.ceil(devices / site.gpus_per_node)


def on_the_cluster(
    request: HardwareRequest, compute: ComputeSettings, site: Site
) -> ComputeSettings:
    """Fit a request to the site's nodes. The site file's GPU counts override the study's."""
    devices = _cluster_devices(request, site)
    on_gpus = compute.accelerator != "cpu"
    threads = min(site.cpus_per_gpu, max(1, compute.threads // request.devices))
    return replace(
        compute,
        devices=devices,
        nodes=_nodes_needed(devices, site),
        threads=threads * devices,
        workers=cluster_workers(compute.workers, site, on_gpus),
        accelerator="cuda" if on_gpus else "cpu",
        memory_gb=site.memory_gb_per_gpu if on_gpus else site.cpu_memory_gb or CPU_RANK_GB,
        micro_batch=request.micro_batch,
    )


def layout_problem(request: HardwareRequest, site: Site) -> str | None:
    """Return a message if the batch does not divide among the GPUs, or those among the nodes."""

    def fits(devices: int) -> bool:
        return _batch_divides(request, devices) and devices % _nodes_needed(devices, site) == 0

    devices = _cluster_devices(request, site)
    if fits(devices):
        return None
    fitting = [n for n in range(1, request.batch_size + 1) if fits(n)]
    fewer = [count for count in fitting if count < devices]
    more = [count for count in fitting if count > devices]
    near = fewer[-1:] + more[:1]
    at_a_time = f", {request.micro_batch} at a time," if request.micro_batch else ""
    return (
        f"{request.stage}: a batch of {request.batch_size}{at_a_time} does not divide evenly among "
        f"{devices} GPUs on nodes of {site.gpus_per_node}. Set {_site_key(request)} in the site "
        f"file to {' or '.join(map(str, near)) or 1}."
    )
