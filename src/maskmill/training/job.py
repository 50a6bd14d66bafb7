"""What the loop is given to train."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from maskmill.runs.result import Inputs
from maskmill.settings import ComputeSettings, TrainSettings
from maskmill.training.batches import Batches
from maskmill.training.learner import Learner


def _nothing(*_: int) -> None:
    pass


@dataclass(frozen=True)
class Job:
    folder: Path  # for the curves
    scratch: Path  # for the checkpoints
    learner: Learner
    batches: Batches
    settings: TrainSettings
    compute: ComputeSettings
    # Fingerprints that a checkpoint must share, to be resumed.
    inputs: Inputs = field(default_factory=lambda: Inputs(data={}))
    report: Callable[[int, int], None] = _nothing  # told (steps taken, steps in all)
    schedule: str = "linear"
    after_step: Callable[[int], None] = _nothing  # told the steps taken, on the first rank
    # The model or the objectives are the user's choice, so some weights may get no gradient.
    is_custom: bool = False

    @property
    def steps(self) -> int:
        return self.batches.steps
