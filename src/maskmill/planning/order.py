"""The order of a study's runs, such that whole comparisons finish first."""

from collections.abc import Sequence

from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining

# The paper's main comparison is between these two.
_FIRST_RATES = (0.15, 0.6)


def _sort_key(run: Recipe, seeds: list[int]) -> tuple[float, ...]:
    parent = run.parent if isinstance(run, FinetuneRecipe) else run
    # A comparison's pretraining comes first, then its finetunes seed by seed.
    stage = 1 + (run.seed or 0) if isinstance(run, FinetuneRecipe) else 0
    if not isinstance(parent, Pretraining):
        return 0, 0, stage
    comes_first = parent.rate in (0, *_FIRST_RATES)  # A baseline has the rate 0.
    rate_order = 0 if comes_first else parent.rate
    return seeds.index(parent.seed), rate_order, stage


def queue_positions(runs: Sequence[Recipe]) -> dict[str, int]:
    """Return each run's position in the queue, from 0, by its name. Runs may share a position.

    One pretraining seed is finished before the next is begun. Within a seed come all strategies
    at 0.15 and 0.6, and then all strategies at one further rate at a time.
    """
    seeds = list(dict.fromkeys(run.seed for run in runs if isinstance(run, Pretraining)))
    keys = {run.name: _sort_key(run, seeds) for run in runs}
    positions = {key: position for position, key in enumerate(sorted(set(keys.values())))}
    return {name: positions[key] for name, key in keys.items()}
