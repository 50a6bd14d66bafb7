"""Making a run's objectives from their names."""

import inspect
from collections.abc import Callable, Mapping
from typing import cast

from torch import nn

from maskmill.errors import InputError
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
    named = [
        parameter
        for parameter in inspect.signature(kind).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    for parameter in named:
        if parameter.name not in available and parameter.default is parameter.empty:
            raise InputError(
                f"{plugins[name].file}: {name} takes {parameter.name!r}, which maskmill does not "
                "supply. Give it a default. It can take `width` and `vocabulary`."
            )
    with seeded(seed):
        return kind(**{p.name: available[p.name] for p in named if p.name in available})
