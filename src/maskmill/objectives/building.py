"""Making a run's objectives from their names."""

import inspect
from collections.abc import Callable, Mapping
from typing import cast

from torch import nn

from maskmill.models.adapter import seeded
from maskmill.models.api import Family
from maskmill.objectives.registry import OBJECTIVES
from maskmill.plugins import Plugin, resolve


def build_objective(
    name: str,
    family: Family,
    plugins: Mapping[str, Plugin],
    available: Mapping[str, object],
    seed: int,
) -> nn.Module:
    """The constructor gets those of the `available` keywords that it names."""
    if name in plugins:
        found = plugins[name].load()
    else:
        found = resolve(family.own_objectives.get(name) or OBJECTIVES[name].place)
    kind = cast(Callable[..., nn.Module], found)
    named = inspect.signature(kind).parameters
    with seeded(seed):
        return kind(**{key: available[key] for key in named if key in available})
