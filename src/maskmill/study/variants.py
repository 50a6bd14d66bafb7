"""Variants: changes to a study's settings that hold for some of its arms only."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maskmill.errors import suggest
from maskmill.study.arms import split_arm
from maskmill.study.checks import listed_strategies
from maskmill.study.problems import Place, Problems
from maskmill.study.schema import Grid, Study

_SHIPPED: dict[str, Any] = {"no_image": {"pretrain": {"mlm_image": False}}}
SECTIONS = (
    *("datasets", "text", "images", "family", "model", "vilem", "editor"),
    *("pmi", "pretrain", "tasks"),
)


@dataclass(frozen=True)
class Variant:
    name: str
    changes: list[dict[str, Any]]  # laid over the study in turn, as an extending file is

    def place(self, within: Place) -> Place:
        """Where the study file says what is at that place of the varied study."""
        if is_swept(self.name):
            return "grid", "sweep", ".".join(map(str, within))
        return within if self.name in _SHIPPED else ("variants", self.name, *within)


def is_swept(variant: str) -> bool:
    return "=" in variant


def _nested(key: str, value: Any) -> Any:
    # An objective's name may have dots of its own, as in pretrain.objectives.lib.losses:Mine.
    for step in reversed(key.split(".", 2 if key.startswith("pretrain.objectives.") else -1)):
        value = {step: value}
    return value


def _swept(grid: Grid) -> Iterator[Variant]:
    for values in itertools.product(*grid.sweep.values()) if grid.sweep else ():
        chosen = list(zip(grid.sweep, values, strict=True))
        parts = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in chosen)
        yield Variant("+".join(parts), [_nested(*each) for each in chosen])


def variant_problems(study: Study) -> Problems:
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
        if (variant := split_arm(name)[1]) and variant not in known:
            yield place, f"{variant!r} is not in `variants`. {suggest(variant, known)}"


def variants_of(study: Study) -> list[Variant]:
    """Those that its grid uses."""
    used = dict.fromkeys(split_arm(name)[1] for name in study.grid.names)
    changes = _SHIPPED | study.variants
    return [*(Variant(name, [changes[name]]) for name in used if name), *_swept(study.grid)]


def with_sweep(grid: Grid) -> Grid:
    plain = [name for name in grid.strategies if not split_arm(name)[1]]
    swept = dict.fromkeys(f"{name}+{variant.name}" for name in plain for variant in _swept(grid))
    return grid.model_copy(update={"strategies": (*grid.strategies, *swept)})
