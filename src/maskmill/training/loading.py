"""The data loader. One item is a rank's whole share of a step, so an item may be large."""

import multiprocessing
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from maskmill.core.errors import MaskmillError, warn
from maskmill.training import hardware, stopping
from maskmill.training.batches import Batches, StepBatches
from maskmill.training.job import Job

Loaded = StepBatches | MaskmillError | None

# Prefetched steps may fill this share of a rank's memory. Pinning doubles that for a moment.
_MEMORY_SHARE = 0.25
_OTHER_FILES = 256  # file descriptors that are left for stores, sockets and libraries
_STEPS_IN_USE = 2  # the one in training, and the one before it until that is freed


class _StepDataset(Dataset[Loaded]):
    """Item n holds this rank's micro-batches for step n.

    Without `batches` every item is None, and the training step builds its own micro-batches.
    """

    def __init__(self, batches: Batches | None, parts: list[slice]) -> None:
        self._batches = batches
        self._parts = parts

    def __getitem__(self, step: int) -> Loaded:
        try:
            return self._batches.step(step, self._parts) if self._batches else None
        except MaskmillError as error:  # If a worker raised it, torch would add a traceback.
            return error


def _unchanged(loaded: Loaded) -> Loaded:
    return loaded


def raise_open_files_limit() -> int:
    """Raise the soft limit on open files to the hard limit, and return the new soft limit.

    A Slurm job would otherwise inherit the login shell's soft limit.
    """
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS refuses "unlimited".
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in any nesting of dataclasses, dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        yield from _tensors([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _tensors(item)


def _max_prefetched_steps(job: Job, parts: list[slice], step: int) -> int:
    """Return how many loaded steps may wait, within the limits on memory and on open files.

    Each tensor that comes from a worker is a shared-memory file.
    """
    compute = job.compute
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if compute.memory_gb:
        rank_bytes = 1e9 * compute.memory_gb
    else:
        rank_bytes = machine_bytes * compute.nodes / compute.devices
    # One micro-batch stands for each of the step's.
    sample = list(_tensors(job.batches.step(step, parts[:1], alone=True)[0]))
    step_bytes = len(parts) * sum(tensor.nbytes for tensor in sample)
    by_memory = _MEMORY_SHARE * rank_bytes / step_bytes
    by_files = (raise_open_files_limit() - _OTHER_FILES) / (len(parts) * len(sample))
    return int(min(max(1, by_memory), by_files - _STEPS_IN_USE))


def _requested_workers(job: Job) -> int:
    if job.batches.needs_model:
        return 0
    if job.is_custom and multiprocessing.get_start_method() != "fork":
        return 0  # A worker that starts afresh could not import a plug-in's stored code.
    return job.compute.workers


def make_loader(job: Job, parts: list[slice], first_step: int) -> DataLoader[Loaded]:
    """Return a loader of the steps from `first_step` on. `parts` are this rank's micro-batches."""
    requested = _requested_workers(job) if first_step < job.steps else 0
    max_prefetched = max(0, _max_prefetched_steps(job, parts, first_step)) if requested else 0
    workers = min(requested, max_prefetched)
    if workers < requested:
        warn(
            f"{job.folder}: {workers} of {requested} loader workers are used, as more loaded steps "
            "would not fit in memory or under `ulimit -Hn`. More devices make each step smaller."
        )
    return DataLoader(
        _StepDataset(None if job.batches.needs_model else job.batches, parts),
        batch_size=None,
        sampler=range(first_step, job.steps),
        collate_fn=_unchanged,  # type: ignore[arg-type]
        num_workers=workers,
        prefetch_factor=min(2, max_prefetched // workers) if workers else None,
        worker_init_fn=stopping.delay_worker_exit,
        pin_memory=hardware.accelerator(job.compute) == "cuda",
    )
