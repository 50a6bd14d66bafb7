"""The checks of a site that need its compute nodes. Each rank writes its findings to a file."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from filelock import Timeout

from maskmill.cluster.doctor import Finding, Verdict
from maskmill.core import distributed, watchdog
from maskmill.core.errors import MaskmillError
from maskmill.core.files import locked, write_json, write_text
from maskmill.core.settings import ComputeSettings
from maskmill.runs.launch import start_local_ranks, take_slurm_rank
from maskmill.training import gpus, hardware
from maskmill.training.loading import raise_open_files_limit

_MINUTES = 2  # for the ranks to connect and finish an all-reduce
_ENOUGH_FILES = 4096
_ALL_REDUCE_SIZE = 1 << 22  # floats
_NO_ALL_REDUCE = (
    "the ranks did not finish one. Export NCCL_DEBUG=INFO in the site's `setup` to see why, and "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to name the network that the nodes share."
)


def _check_gpu(compute: ComputeSettings) -> Iterator[Finding]:
    if compute.accelerator == "cpu":
        yield Finding("driver", "warning", "no GPU was checked, as this job has none.")
        return
    problem = gpus.driver_problem()
    if problem:
        yield Finding("driver", "failed", f"{platform.node()}: {problem}")
        return
    yield Finding("driver", "ok", f"{gpus.driver_version()} runs torch {torch.__version__}.")
    try:
        ones = torch.ones(8, 8, device=hardware.device(compute))
        (ones @ ones).sum().item()
    except (MaskmillError, RuntimeError) as error:
        yield Finding("architecture", "failed", str(error).strip().partition("\n")[0])
        return
    precision = "bf16" if hardware.is_half(compute) else "fp32, as it has no bf16"
    yield Finding("architecture", "ok", f"{hardware.device_name(compute)} trains in {precision}.")


def _check_open_files() -> Finding:
    limit = raise_open_files_limit()
    if limit >= _ENOUGH_FILES:
        return Finding("open files", "ok", f"a rank may open {limit:,}.")
    problem = f"a rank may open only {limit:,}, so runs on few GPUs get fewer loader workers."
    return Finding(
        "open files", "warning", f"{problem} Ask for a `ulimit -Hn` of {_ENOUGH_FILES:,}."
    )


def _check_writing(folder: Path) -> Finding:
    trial = folder / f".probe-{platform.node()}-{os.getpid()}"
    try:
        write_text(trial, "x" * 4096)
        trial.unlink()
    except OSError as error:
        problem = f"{platform.node()} cannot write to {folder} ({error.strerror})."
        return Finding("disk", "failed", f"{problem} Name another folder in the site file.")
    return Finding("disk", "ok", f"jobs can write to {folder}.")


def _check_all_reduce(compute: ComputeSettings) -> Finding:
    world_size = distributed.world_size()
    if world_size == 1:
        return Finding("all-reduce", "ok", "one rank needs none.")
    values = torch.full(
        (_ALL_REDUCE_SIZE,), distributed.rank() + 1.0, device=hardware.device(compute)
    )
    distributed.all_reduce_sum(values.clone()).sum().item()  # The first one opens the connections.
    started = time.monotonic()
    expected = world_size * (world_size + 1) / 2
    is_right = bool((distributed.all_reduce_sum(values) == expected).all())
    rate = distributed.broadcast_from_rank0(values.nbytes / (time.monotonic() - started) / 1e9)
    if not is_right:
        return Finding("all-reduce", "failed", "its sums are wrong. Tell the cluster's staff.")
    layout = f"{world_size} ranks on {compute.nodes} node(s)"
    return Finding("all-reduce", "ok", f"{layout} add up, at {rate:.2g} GB/s.")


def _check_locks(path: Path) -> Finding:
    """Check that a lock which rank 0 holds is refused to every rank."""
    with ExitStack() as held:
        has_locks = distributed.broadcast_from_rank0(
            distributed.rank() == 0 and held.enter_context(locked(path))
        )
        try:
            with locked(path, 0):
                is_refused = False
        except Timeout:
            is_refused = True
        all_refused = all(distributed.all_gather_objects(is_refused))
    if all_refused:
        return Finding("file locks", "ok", "a lock keeps every rank out.")
    problem = "they do not reach other nodes" if has_locks else "this file system has none"
    return Finding(
        "file locks",
        "warning",
        f"{problem}. Slurm still keeps two jobs out of one run. Start one Snakemake per study, and "
        "do not prepare one data set from two studies at once.",
    )


def probe(out: Path, folders: Sequence[Path], compute: ComputeSettings, srun: bool) -> None:
    """Check this job's GPUs, limits, disks and network, and write `out`/rank-N.json on each rank.

    folders: those that jobs must be able to write to.
    srun: this process is one of the ranks that srun started.
    """
    if srun:
        take_slurm_rank(compute)
    if compute.devices > 1 and "RANK" not in os.environ:
        start_local_ranks(compute.devices)
        return

    def write(*findings: Finding) -> None:
        path = out / f"rank-{os.environ.get('RANK', '0')}.json"
        write_json(path, "doctor", Verdict(findings).as_json())

    local_findings = (*_check_gpu(compute), _check_open_files(), *map(_check_writing, folders))
    if not Verdict(local_findings).passed:
        write(*local_findings)
        raise MaskmillError(str(Verdict(local_findings)))
    # Record a failure first, in case the all-reduce never returns.
    write(*local_findings, Finding("all-reduce", "failed", _NO_ALL_REDUCE))
    watchdog.set_limit(_MINUTES)
    with watchdog.watching():
        hardware.join_ranks(replace(compute, hang_minutes=_MINUTES))
        write(*local_findings, _check_all_reduce(compute), _check_locks(out / ".lock"))
        distributed.barrier()
