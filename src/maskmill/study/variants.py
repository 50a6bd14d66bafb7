"""Variants: changes to a study's settings that hold for some of its arms only."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maskmill.core.errors import suggest
from maskmill.study.arms import BASELINE_PREFIX, split_arm
from maskmill.study.checks import listed_strategies
from maskmill.study.problems import Place, Problems
from maskmill.study.schema import Grid, Study

_SHIPPED: dict[str, Any] = {"no_image": {"pretrain": {"mlm_image": False}}}
CHECKPOINT = "model.checkpoint"
# The sections of a study that a variant may change.
SECTIONS = (
    "datasets",
    "text",
    "images",
    "family",
    "model",
    "vilem",
    "editor",
    "pmi",
    "pretrain",
    "tasks",
)


@dataclass(frozen=True)
class Variant:
    """An entry of `variants`, or one combination of the sweep's values."""

    name: str
    changes: list[dict[str, Any]]  # merged into the study in turn, as a file that extends it is

    def place(self, within: Place) -> Place:
        """Map a place in the varied study to the place in the study file that sets it."""
        if self.name.startswith(BASELINE_PREFIX):
            return "grid", "baselines", self.name.removeprefix(BASELINE_PREFIX)
        if is_swept(self.name):
            return "grid", "sweep", ".".join(map(str, within))
        return within if self.name in _SHIPPED else ("variants", self.name, *within)


def is_swept(variant: str) -> bool:
    """Return whether a variant comes from the sweep, whose variants are named key=value."""
    return "=" in variant


def nested(key: str, value: Any) -> Any:
    """Turn the dotted key a.b and a value into {"a": {"b": value}}."""
    # An objective's name may have dots of its own, as in pretrain.objectives.lib.losses:Mine.
    for step in reversed(key.split(".", 2 if key.startswith("pretrain.objectives.") else -1)):
        value = {step: value}
    return value


def flattened(values: object, place: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of nested dictionaries."""
    if isinstance(values, dict):
        for key, value in values.items():
            yield from flattened(value, f"{place}.{key}" if place else key)
    else:
        yield place, values


def as_text(value: object) -> str:
    """Write a setting's value as an arm's name and the table of scores have it."""
    return value if isinstance(value, str) else json.dumps(value)


def _swept(grid: Grid) -> Iterator[Variant]:
    """Yield a variant for each combination of the sweep's values."""
    if not grid.sweep:
        return
    for values in itertools.product(*grid.sweep.values()):
        parts = []
        changes = []
        for key, value in zip(grid.sweep, values, strict=True):
            parts.append(f"{key}={as_text(value)}")
            changes.append(nested(key, value))
        yield Variant("+".join(parts), changes)


def variant_problems(study: Study) -> Problems:
    """Check the names of the variants, and which sections they and the sweep change."""
    sections: list[tuple[Place, str]] = [
        (("variants", n, key), key) for n, change in study.variants.items() for key in change
    ]
    sections += [(("grid", "sweep", key), key.partition(".")[0]) for key in study.grid.sweep]
    for place, section in sections:
        if section not in SECTIONS:
            yield place, f"{section!r} cannot be varied. {suggest(section, SECTIONS)}"
    for name in study.variants.keys() & _SHIPPED:
        yield ("variants", name), "a variant of ours has this name. Choose another."
    for key, values in study.grid.sweep.items():
        if any(isinstance(value, dict | list) for value in values):
            yield ("grid", "sweep", key), "a sweep takes single values. Put these in `variants`."
    known = [*_SHIPPED, *study.variants]
    for place, name in listed_strategies(study):
        _, variant = split_arm(name)
        if variant and variant not in known:
            yield place, f"{variant!r} is not in `variants`. {suggest(variant, known)}"


def variants_of(study: Study) -> list[Variant]:
    """Return the variants that the grid uses, those of its sweep and its baselines included."""
    used = dict.fromkeys(split_arm(name)[1] for name in study.grid.names)
    changes = _SHIPPED | study.variants
    named = [Variant(name, [changes[name]]) for name in used if name]
    baselines = [
        Variant(BASELINE_PREFIX + name, [nested(CHECKPOINT, checkpoint)])
        for name, checkpoint in study.grid.baselines.items()
    ]
    return [*named, *_swept(study.grid), *baselines]


def with_sweep(grid: Grid) -> Grid:
    """Return the grid with an arm added for each plain arm and each combination of the sweep."""
    plain = [name for name in grid.strategies if not split_arm(name)[1]]
    swept = dict.fromkeys(f"{name}+{variant.name}" for name in plain for variant in _swept(grid))
    return grid.model_copy(update={"strategies": (*grid.strategies, *swept)})
