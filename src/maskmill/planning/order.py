"""The order of a study's runs, such that whole comparisons finish first."""

from collections.abc import Sequence

from maskmill.planning.recipes import FinetuneRecipe, Pretraining, Recipe

# The paper's main comparison is between these two.
_FIRST_RATES = (0.15, 0.6)


def _key(run: Recipe, seeds: list[int]) -> tuple[float, ...]:
    parent = run.parent if isinstance(run, FinetuneRecipe) else run
    # A comparison's pretraining comes first, then its finetunes seed by seed.
    step = 1 + (run.seed or 0) if isinstance(run, FinetuneRecipe) else 0
    if not isinstance(parent, Pretraining):
        return 0, 0, 0, step
    later = parent.rate not in (0, *_FIRST_RATES)  # A baseline has the rate 0.
    return seeds.index(parent.seed), later, parent.rate * later, step


def queue_positions(runs: Sequence[Recipe]) -> dict[str, int]:
    """By run name, from 0. One pretraining seed is finished before the next is begun. Within it
    come all strategies at 0.15 and 0.6, and then all strategies at one further rate at a time."""
    seeds = list(dict.fromkeys(run.seed for run in runs if isinstance(run, Pretraining)))
    keys = {run.name: _key(run, seeds) for run in runs}
    place = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    return {name: place[key] for name, key in keys.items()}
