"""Counting a study's runs without expanding it, so that a slip in a sweep is refused at once."""

import math

from maskmill import limits
from maskmill.study.arms import split_arm
from maskmill.study.problems import Problems
from maskmill.study.schema import GridFilter, Study


def size_problems(study: Study) -> Problems:
    grid = study.grid
    sweep = math.prod(map(len, grid.sweep.values())) if grid.sweep else 0
    arms = len(grid.strategies) + sweep * sum(not split_arm(n)[1] for n in grid.strategies)

    def count(cells: GridFilter) -> int:
        axes = (
            cells.rate or grid.rates,
            cells.pretrain_seed or grid.pretrain_seeds,
            cells.finetune_seed or grid.finetune_seeds,
            cells.task or study.tasks,
        )
        return (len(cells.strategy or ()) or arms) * math.prod(map(len, axes))

    runs = sum(map(count, (GridFilter(), *grid.include))) * (1 + len(study.pretrain.snapshots))
    if sweep > limits.SWEEP:
        told = f"its {sweep:,} combinations make {runs:,} runs, and the limit is {limits.SWEEP:,}"
        yield ("grid", "sweep"), f"{told} combinations. Sweep fewer keys or values at a time."
    elif runs > limits.SCORED_RUNS:
        told = f"it makes {runs:,} scored runs, and the limit is {limits.SCORED_RUNS:,}."
        yield ("grid",), f"{told} Split it into several studies, which share their runs."
