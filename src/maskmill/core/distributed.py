"""Communication between the ranks of one job. Each function also works in a single process."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from maskmill.core import watchdog

T = TypeVar("T")

# One rank may wait hours for another's share of the scoring. Such waits use a separate process
# group with a long timeout, so that the collectives of training can give up after minutes. They
# pause the watchdog too: a rank that hangs is ended by its own, and that ends the others.
_LONG_TIMEOUT = timedelta(days=1)
_long_timeout_group: Any = None  # the process group with the long timeout


def join(backend: str, timeout: timedelta | None) -> None:
    """Set up the process groups. `timeout` bounds that, and each collective of a training step."""
    global _long_timeout_group
    torch.distributed.init_process_group(backend, timeout=timeout or _LONG_TIMEOUT)
    _long_timeout_group = torch.distributed.new_group(backend="gloo", timeout=_LONG_TIMEOUT)


def world_size() -> int:
    """Return the number of processes in the job."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def rank() -> int:
    """Return this process's rank, from 0."""
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def barrier() -> None:
    """Wait until every rank has got here, for up to a day."""
    if world_size() > 1:
        with watchdog.paused():
            torch.distributed.barrier(_long_timeout_group)


def broadcast_from_rank0(value: T) -> T:
    """Return rank 0's `value` on every rank."""
    values = [value]
    if world_size() > 1:
        with watchdog.paused():
            torch.distributed.broadcast_object_list(values, group=_long_timeout_group)
    return values[0]


def all_gather_objects(value: T) -> list[T]:
    """Return every rank's `value`, in the order of the ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        with watchdog.paused():
            torch.distributed.all_gather_object(values, value, _long_timeout_group)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` across ranks, in place. On a GPU, the host does not wait for the result."""
    if world_size() > 1:
        torch.distributed.all_reduce(values)
    return values


def all_gather(own: Tensor, total: int, alone: bool = False) -> Tensor:
    """Concatenate each rank's `own` embeddings, without gradients.

    own: (2, examples on this rank, width).
    total: the examples on all ranks together.
    alone: one rank is testing whether a batch fits in memory, so copies of its own embeddings stand
        in for those of the other ranks.
    Returns (2, total, width).
    """
    if alone:
        return own.repeat(1, total // own.shape[1], 1)
    if world_size() == 1:
        return own
    gathered = [torch.empty_like(own) for _ in range(world_size())]
    torch.distributed.all_gather(gathered, own.contiguous())
    return torch.cat(gathered, dim=1)
