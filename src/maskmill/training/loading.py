"""The data loader. One item is one micro-batch, so memory does not grow with the batch size."""

import multiprocessing
import os
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from maskmill.core.errors import MaskmillError, warn
from maskmill.models.base import Model
from maskmill.models.packing import Batch, to_device
from maskmill.training import hardware, stopping
from maskmill.training.batches import Batches, StepBatches
from maskmill.training.job import Job

# Prefetched micro-batches may fill this share of a rank's memory. Pinning doubles that briefly.
_MEMORY_SHARE = 0.25
_OTHER_FILES = 256  # file descriptors that are left for stores, sockets and libraries
_IN_USE = 2  # the micro-batch in training, and the one before it until that is freed


class _Request(NamedTuple):
    step: int
    rows: slice  # of the global batch
    with_pairs: bool  # False for a pass that only embeds


class _MicroBatches(Dataset[Batch | MaskmillError]):
    """Builds micro-batches. Each worker draws and masks a step once, for all that it builds."""

    def __init__(self, batches: Batches, model: Model | None) -> None:
        self._batches = batches
        self._model = model
        self._latest: StepBatches | None = None

    def __getitem__(self, request: _Request) -> Batch | MaskmillError:
        try:
            if self._latest is None or self._latest.step.step != request.step:
                self._latest = StepBatches(self._batches, request.step, self._model)
            return self._latest.micro_batch(request.rows, request.with_pairs)
        except MaskmillError as error:  # If a worker raised it, torch would add a traceback.
            return error


def _unchanged(loaded: object) -> object:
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
    """Yield the tensors in any nesting of dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _max_prefetched(job: Job, rows: slice, step: int) -> int:
    """Return how many micro-batches may wait, within the limits on memory and on open files.

    Each tensor that comes from a worker is a shared-memory file.
    """
    compute = job.compute
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if compute.memory_gb:
        rank_bytes = 1e9 * compute.memory_gb
    else:
        rank_bytes = machine_bytes * compute.nodes / compute.devices
    tensors = list(_tensors(job.batches.step(step, [rows], alone=True)))
    by_memory = _MEMORY_SHARE * rank_bytes / sum(tensor.nbytes for tensor in tensors)
    by_files = (raise_open_files_limit() - _OTHER_FILES) / len(tensors)
    return max(0, int(min(max(1, by_memory), by_files - _IN_USE)))


def _requested_workers(job: Job) -> int:
    if job.batches.in_process:
        return 0
    if job.is_custom and multiprocessing.get_start_method() != "fork":
        return 0  # A worker that starts afresh could not import a plug-in's stored code.
    return job.compute.workers


class Loader:
    """This rank's micro-batches, on its device, for the steps from `first_step` on.

    Each iteration over it is one pass over a step's `parts`. A step takes the learner's
    `look_aheads` passes, and then the one that trains. A step of several micro-batches is loaded
    again for each pass, since keeping them would take the memory of the whole batch.

    waited: the seconds spent waiting for data since the step began.
    """

    def __init__(self, job: Job, parts: list[slice], first_step: int) -> None:
        requested = _requested_workers(job) if first_step < job.steps else 0
        max_prefetched = _max_prefetched(job, parts[0], first_step) if requested else 0
        workers = min(requested, max_prefetched)
        if workers < requested:
            warn(
                f"{job.folder}: {workers} of {requested} loader workers are used, as more loaded "
                "micro-batches would not fit in memory or under `ulimit -Hn`. Lower `micro_batch`."
            )
        passes = [False] * job.learner.look_aheads + [True] if len(parts) > 1 else [True]
        requests = (
            _Request(step, rows, with_pairs)
            for step in range(first_step, job.steps)
            for with_pairs in passes
            for rows in parts
        )
        loader = DataLoader(
            _MicroBatches(job.batches, None if workers else job.learner.model),
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=min(2, max_prefetched // workers) if workers else None,
            worker_init_fn=stopping.delay_worker_exit,
            pin_memory=hardware.accelerator(job.compute) == "cuda",
        )
        self._loaded = iter(loader)
        self._device = hardware.device(job.compute)
        self._count = len(parts)
        self._first: Batch | None = None
        self.waited = 0.0

    def _next(self) -> Batch:
        started = time.monotonic()
        loaded = next(self._loaded)
        if isinstance(loaded, MaskmillError):
            raise loaded
        batch = to_device(loaded, self._device)
        self.waited += time.monotonic() - started
        return batch

    def begin_step(self) -> None:
        """Load the next step's first micro-batch.

        A strategy that looks at the model runs now, and so outside the passes' autocast.
        """
        self.waited = 0.0
        self._first = self._next()

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(self._count):
            batch = self._first or self._next()
            if self._count > 1:
                self._first = None
            yield batch

    def close(self) -> None:
        """End the workers."""
        del self._loaded
