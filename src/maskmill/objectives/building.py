"""Build a run's objectives from their names."""

import inspect
from collections.abc import Callable, Mapping
from typing import cast

from torch import nn

from maskmill.core.plugins import Plugin, resolve
from maskmill.models.adapter import seeded
from maskmill.models.api import Family
from maskmill.objectives.registry import OBJECTIVES


def build_objective(
    name: str,
    family: Family,
    plugins: Mapping[str, Plugin],
    available: Mapping[str, object],
    seed: int,
) -> nn.Module:
    """Build the objective `name`, with initial weights drawn from `seed`.

    The class is a user's plug-in, or else the family's own form of the objective, or else the
    built-in one. Its constructor gets each keyword in `available` that it has a parameter for.
    """
    if name in plugins:
        loaded = plugins[name].load()
    else:
        loaded = resolve(family.objective_overrides.get(name) or OBJECTIVES[name].target)
    constructor = cast(Callable[..., nn.Module], loaded)
    parameters = inspect.signature(constructor).parameters
    with seeded(seed):
        return constructor(**{key: available[key] for key in parameters if key in available})
