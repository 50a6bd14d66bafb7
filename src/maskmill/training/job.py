"""The input of the training loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from maskmill.core.result import RunInputs
from maskmill.core.settings import ComputeSettings, TrainSettings
from maskmill.training.batches import Batches
from maskmill.training.learner import Learner


def _do_nothing(*_: int) -> None:
    pass


@dataclass(frozen=True)
class Job:
    """Everything that the loop needs to train one model."""

    folder: Path  # receives the curves
    scratch: Path  # receives the checkpoints
    learner: Learner
    batches: Batches
    settings: TrainSettings
    compute: ComputeSettings
    # A checkpoint is resumed only if it has the same fingerprints of the data and the parent.
    inputs: RunInputs = field(default_factory=lambda: RunInputs(data={}))
    report: Callable[[int, int], None] = _do_nothing  # called with (steps taken, total steps)
    schedule: str = "linear"  # the family's, which holds unless `settings` names another
    after_step: Callable[[int], None] = _do_nothing  # called on rank 0 with the steps taken
    # The model or the objectives are the user's choice, so some weights may get no gradient.
    is_custom: bool = False
    step_flops: int = 0  # of one step, over all ranks
    # For the loggers: the run's readable `name`, and its settings by dotted key.
    described: dict[str, str | float] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return self.batches.steps
