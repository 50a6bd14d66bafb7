"""The objectives that a study can name, and what each needs. It loads no torch for ours."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

from maskmill.errors import InputError, suggest
from maskmill.models.api import ABILITIES
from maskmill.plugins import Plugin, is_plugin


@dataclass(frozen=True)
class Needs:
    abilities: frozenset[str]
    masks: bool = False  # it reads the masking strategy's choice
    edits: bool = False  # it reads the editor's wrong words


@dataclass(frozen=True)
class Shipped:
    place: str
    needs: Needs


# In the order in which a step computes them, which decides how dropout's random numbers are used.
OBJECTIVES = {
    "mlm": Shipped("maskmill.objectives.mlm:MaskedTokens", Needs(frozenset({"fuse"}), masks=True)),
    "itm": Shipped("maskmill.objectives.itm:Matching", Needs(frozenset({"fuse"}))),
    "alignment": Shipped(
        "maskmill.objectives.alignment:Alignment", Needs(frozenset({"fuse", "patch_states"}))
    ),
    "contrastive": Shipped(
        "maskmill.objectives.contrastive:Contrastive", Needs(frozenset({"embed"}))
    ),
    "edit_detection": Shipped(
        "maskmill.objectives.edit_detection:EditDetection",
        Needs(frozenset({"fuse"}), masks=True, edits=True),
    ),
}


def check_objective_name(name: str) -> str:
    if name not in OBJECTIVES and not is_plugin(name):
        raise InputError(
            f"{name!r} is not an objective. {suggest(name, OBJECTIVES)} Name your own as "
            "module:name."
        )
    return name


def in_order(weights: Mapping[str, float]) -> dict[str, float]:
    """Return those that are on: ours in their fixed order, and then the user's by name."""
    names = [*OBJECTIVES, *sorted(set(weights) - set(OBJECTIVES))]
    return {name: float(weights[name]) for name in names if weights.get(name)}


def _check_constructor(plugin: Plugin, kind: type) -> None:
    for parameter in inspect.signature(kind).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and parameter.name not in ("width", "vocabulary"):
            raise InputError(
                f"{plugin.file}: {plugin.name} takes {parameter.name!r}, which maskmill does not "
                "supply. Give it a default. It can take `width` and `vocabulary`."
            )


def plugin_needs(plugin: Plugin) -> Needs:
    """Read what a user's objective needs from its class."""
    kind = plugin.load()
    lacking = [method for method in ("views", "count", "loss") if not hasattr(kind, method)]
    per_example = not lacking
    is_module = any(base.__name__ == "Module" for base in getattr(kind, "__mro__", ()))
    if not is_module or not (per_example or hasattr(kind, "step_loss")):
        raise InputError(
            f"{plugin.file}: {plugin.name} is not an objective. Make it a subclass of nn.Module "
            "with the methods `views`, `count` and `loss`, or with `step_loss`."
            + (f" It has no `{'` and no `'.join(lacking)}`." if is_module else "")
        )
    _check_constructor(plugin, cast(type, kind))
    declared: Iterable[str] = getattr(kind, "needs", ())
    abilities = {declared} if isinstance(declared, str) else set(declared)
    edits = "edits" in abilities
    abilities -= {"edits"}
    if unknown := sorted(abilities - set(ABILITIES)):
        hint = suggest(unknown[0], (*ABILITIES, "edits"))
        raise InputError(f"{plugin.file}: {plugin.name} needs {unknown[0]!r}. {hint}")
    abilities.add("embed" if hasattr(kind, "step_loss") else "fuse")
    return Needs(frozenset(abilities), masks=per_example, edits=edits)


def needs_of(name: str, plugins: Mapping[str, Plugin]) -> Needs:
    return OBJECTIVES[name].needs if name in OBJECTIVES else plugin_needs(plugins[name])
