"""The data loader. Its item is one rank's share of a step, so it may be large."""

import multiprocessing
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from maskmill.errors import MaskmillError, warn
from maskmill.training import hardware, stopping
from maskmill.training.batches import Batches, StepBatches
from maskmill.training.job import Job

Loaded = StepBatches | MaskmillError | None

_MEMORY_SHARE = 0.25  # of a rank's; pinning doubles it for a moment
_OTHER_FILES = 256  # stores, sockets and libraries
_STEPS_IN_USE = 2  # the one in training, and the one that Lightning has fetched


class _Steps(Dataset[Loaded]):
    """With no `batches` it yields None, and each step makes its own batch."""

    def __init__(self, batches: Batches | None, parts: list[slice]) -> None:
        self._batches, self._parts = batches, parts

    def __getitem__(self, step: int) -> Loaded:
        try:
            return self._batches.step(step, self._parts) if self._batches else None
        except MaskmillError as error:  # If a worker raised it, torch would add a traceback.
            return error


def _in_a_list(loaded: Loaded) -> list[Loaded]:
    return [loaded]  # Lightning would skip a step whose batch is None.


def raise_open_files_limit() -> int:
    """Go up to the hard limit, and return the limit. Slurm passes on the login shell's soft one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS refuses "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from _tensors([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _steps_ahead(job: Job, parts: list[slice], step: int) -> int:
    """Return how many loaded steps may wait. Each tensor from a worker is a shared-memory file."""
    compute = job.compute
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = 1e9 * (compute.memory_gb or 0) or machine * compute.nodes / compute.devices
    sample = list(_tensors(job.batches.step(step, parts[:1], alone=True)[0]))
    by_memory = _MEMORY_SHARE * memory / (len(parts) * sum(each.nbytes for each in sample))
    by_files = (raise_open_files_limit() - _OTHER_FILES) / (len(parts) * len(sample))
    return int(min(max(1, by_memory), by_files - _STEPS_IN_USE))


def _workers(job: Job) -> int:
    if job.batches.needs_model:
        return 0
    if job.is_custom and multiprocessing.get_start_method() != "fork":
        return 0  # A worker that starts afresh could not import a plug-in's stored code.
    return job.compute.workers


def make_loader(job: Job, parts: list[slice], first_step: int) -> DataLoader[Loaded]:
    wanted = _workers(job) if first_step < job.steps else 0
    ahead = max(0, _steps_ahead(job, parts, first_step)) if wanted else 0
    if (workers := min(wanted, ahead)) < wanted:
        warn(
            f"{job.folder}: {workers} of {wanted} loader workers are used, as more loaded steps "
            "would not fit in memory or under `ulimit -Hn`. More devices make each step smaller."
        )
    return DataLoader(
        _Steps(None if job.batches.needs_model else job.batches, parts),
        batch_size=None,
        sampler=range(first_step, job.steps),
        collate_fn=_in_a_list,  # type: ignore[arg-type]
        num_workers=workers,
        prefetch_factor=min(2, ahead // workers) if workers else None,
        worker_init_fn=stopping.outlast_signals,
        pin_memory=hardware.accelerator(job.compute) == "cuda",
    )
