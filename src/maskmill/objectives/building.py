"""Build a run's objectives from their names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import cast

from torch import nn

from maskmill.core.plugins import Plugin, resolve
from maskmill.models.adapter import seeded
from maskmill.models.api import Family
from maskmill.models.base import Model
from maskmill.objectives.registry import OBJECTIVES


def build_objectives(
    names: Iterable[str],
    family: Family,
    plugins: Mapping[str, Plugin],
    model: Model,
    vocabulary: int,
    seed: int = 0,
    **more: object,
) -> dict[str, nn.Module]:
    """Build these objectives for `model`, each with initial weights drawn from `seed`.

    A class is a user's plug-in, or else the family's own form of the objective, or else the
    built-in one. Its constructor gets what it names of the model, its sizes and `more`.
    """
    is_square = model.image_form == "squares"
    available = more | {
        "model": model,
        "width": model.width,
        "vocabulary": vocabulary,
        "image_width": model.image_width,
        "patch_width": 3 * model.images.patch**2 if is_square else model.patch_width,
    }
    objectives = {}
    for name in names:
        if name in plugins:
            loaded = plugins[name].load()
        else:
            loaded = resolve(family.objective_overrides.get(name) or OBJECTIVES[name].target)
        constructor = cast(Callable[..., nn.Module], loaded)
        named = available.keys() & inspect.signature(constructor).parameters
        with seeded(seed):
            objectives[name] = constructor(**{key: available[key] for key in named})
    return objectives
