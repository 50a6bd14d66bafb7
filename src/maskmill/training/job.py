"""What the loop is given to train."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from maskmill.data.stream import Stream
from maskmill.settings import ComputeSettings, TrainSettings

Step = tuple[list[Any], dict[str, int]]  # one rank's micro-batches, and counts to be logged


class Batches(Protocol):
    stream: Stream

    def step(self, step: int, parts: list[slice]) -> Step: ...


@runtime_checkable
class Stepwise(Protocol):
    """A model that must see a rank's whole step first. Only `end_step` may change its state."""

    def begin_step(self, batches: list[Any], alone: bool = False) -> None: ...

    def end_step(self) -> None: ...


@dataclass(frozen=True)
class Job:
    folder: Path  # for the curves
    scratch: Path  # for the checkpoints
    model: Any  # a torch module
    batches: Batches
    losses: Callable[[Any, Any], dict[str, Tensor]]  # (model, micro-batch), with a key "loss"
    settings: TrainSettings
    compute: ComputeSettings
    inputs: dict[str, Any]  # fingerprints that a checkpoint must share, to be resumed
    report: Callable[[int, int], None]  # told (steps taken, steps in all)
    flops: Callable[[Any, Any], float]  # (model, micro-batch)

    @property
    def steps(self) -> int:
        return self.settings.total_steps(self.batches.stream.size)
