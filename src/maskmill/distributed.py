"""What the ranks of one job exchange. Each function also works in a job of one process."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# One rank may wait hours for another's share of the scoring. Such waits have a group of their own,
# so that the collectives of training can give up after minutes.
_PATIENCE = timedelta(days=1)
_patient: Any = None  # their process group


def join(backend: str, timeout: timedelta | None) -> None:
    """Meet the other ranks. `timeout` bounds that, and each collective of a training step."""
    global _patient
    torch.distributed.init_process_group(backend, timeout=timeout or _PATIENCE)
    _patient = torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)


def world_size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def barrier() -> None:
    if world_size() > 1:
        torch.distributed.barrier(_patient)


def from_leader(value: T) -> T:
    """Return the first rank's `value` on every rank."""
    values = [value]
    if world_size() > 1:
        torch.distributed.broadcast_object_list(values, group=_patient)
    return values[0]


def all_gather_objects(value: T) -> list[T]:
    values = [value] * world_size()
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value, _patient)
    return values


def add_up(values: Tensor) -> Tensor:
    """Sum over the ranks, in place. On a GPU the host does not wait for it."""
    if world_size() > 1:
        torch.distributed.all_reduce(values)
    return values


def all_gather(own: Tensor, total: int, alone: bool = False) -> Tensor:
    """Join the ranks' (2, examples, width) embeddings into (2, total, width), without gradients.

    alone: this is one rank's trial of memory, so its own embeddings stand in for the others'.
    """
    if alone:
        return own.repeat(1, total // own.shape[1], 1)
    if world_size() == 1:
        return own
    every = [torch.empty_like(own) for _ in range(world_size())]
    torch.distributed.all_gather(every, own.contiguous())
    return torch.cat(every, dim=1)
