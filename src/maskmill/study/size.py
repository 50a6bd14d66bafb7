"""Counting a study's runs without expanding it, so that an oversized sweep is refused at once."""

import math

from maskmill.core import limits
from maskmill.study.arms import split_arm
from maskmill.study.problems import Problems
from maskmill.study.rounds import looked_at_seeds
from maskmill.study.schema import GridFilter, Study


def size_problems(study: Study) -> Problems:
    """Check the size of the sweep, and the number of scored runs, against the limits."""
    grid = study.grid
    sweep = math.prod(map(len, grid.sweep.values())) if grid.sweep else 0
    # The sweep applies to the arms that have no variant.
    plain_arms = [name for name in grid.strategies if not split_arm(name)[1]]
    arms = len(grid.strategies) + sweep * len(plain_arms)

    def count(cells: GridFilter) -> int:
        axes = (
            cells.rate or grid.rates,
            cells.pretrain_seed or looked_at_seeds(study),
            cells.finetune_seed or grid.finetune_seeds,
            cells.task or study.tasks,
        )
        return (len(cells.strategy or ()) or arms) * math.prod(map(len, axes))

    runs = sum(map(count, (GridFilter(), *grid.include))) * (1 + len(study.pretrain.snapshots))
    if study.tune:
        searched = math.prod(map(len, study.tune.over.values())) * len(study.tune.seeds)
        runs += arms * len(grid.rates) * searched
    if sweep > limits.SWEEP:
        message = (
            f"its {sweep:,} combinations make {runs:,} runs, and the limit is {limits.SWEEP:,} "
            "combinations. Sweep fewer keys or values at a time."
        )
        yield ("grid", "sweep"), message
    elif runs > limits.SCORED_RUNS:
        message = f"it makes {runs:,} scored runs, and the limit is {limits.SCORED_RUNS:,}."
        yield ("grid",), f"{message} Split it into several studies, which share their runs."
