"""The objectives that a study can name, and what each one needs.

Looking up a built-in objective loads no torch.
"""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

from maskmill.core.errors import InputError, suggest
from maskmill.core.plugins import Plugin, is_plugin
from maskmill.models.api import ABILITIES

# The arguments that the constructor of a user's objective can ask for.
SUPPLIED = ("width", "vocabulary", "image_width", "patch_width")
_INPUTS = ("edits", "hidden_patches")  # what `needs` may list, besides abilities


@dataclass(frozen=True)
class Needs:
    """The abilities that an objective needs of the model, and the inputs that it reads."""

    abilities: frozenset[str]  # keys of ABILITIES
    masks: bool = False  # whether it reads the tokens that the masking strategy selected
    edits: bool = False  # whether it reads the editor's wrong words
    hidden_patches: bool = False  # whether it reads the patches that image masking hides


@dataclass(frozen=True)
class BuiltinObjective:
    """An objective that comes with maskmill."""

    target: str  # its class, as `module:name`
    needs: Needs


# A step computes the objectives in this order, which decides how dropout's random numbers are used.
OBJECTIVES = {
    "mlm": BuiltinObjective(
        "maskmill.objectives.mlm:MaskedTokens", Needs(frozenset({"fuse"}), masks=True)
    ),
    "itm": BuiltinObjective("maskmill.objectives.itm:Matching", Needs(frozenset({"fuse"}))),
    "alignment": BuiltinObjective(
        "maskmill.objectives.alignment:Alignment", Needs(frozenset({"fuse", "patch_states"}))
    ),
    "contrastive": BuiltinObjective(
        "maskmill.objectives.contrastive:Contrastive", Needs(frozenset({"embed"}))
    ),
    "edit_detection": BuiltinObjective(
        "maskmill.objectives.edit_detection:EditDetection",
        Needs(frozenset({"fuse"}), masks=True, edits=True),
    ),
    "patch_reconstruction": BuiltinObjective(
        "maskmill.objectives.patch_reconstruction:PatchReconstruction",
        Needs(frozenset({"encode_patches"}), hidden_patches=True),
    ),
}


def check_objective_name(name: str) -> str:
    """Return `name` if it is a built-in objective or has the form `module:name`, or else raise."""
    if name not in OBJECTIVES and not is_plugin(name):
        raise InputError(
            f"{name!r} is not an objective. {suggest(name, OBJECTIVES)} Name your own as "
            "module:name."
        )
    return name


def nonzero_in_order(weights: Mapping[str, float]) -> dict[str, float]:
    """Return the nonzero weights: built-in objectives in their fixed order, then others by name."""
    names = [*OBJECTIVES, *sorted(set(weights) - set(OBJECTIVES))]
    return {name: float(weights[name]) for name in names if weights.get(name)}


def _check_constructor(plugin: Plugin, objective_class: type) -> None:
    """Raise if a user's objective requires an argument that maskmill does not supply."""
    for parameter in inspect.signature(objective_class).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and parameter.name not in SUPPLIED:
            raise InputError(
                f"{plugin.file}: {plugin.name} takes {parameter.name!r}, which maskmill does not "
                f"supply. Give it a default. The constructor can take {', '.join(SUPPLIED)}."
            )


def declared_needs(objective: object) -> set[str]:
    """Return the names in the attribute `needs` of an objective, or of its class."""
    declared: Iterable[str] = getattr(objective, "needs", ())
    return {declared} if isinstance(declared, str) else set(declared)


def plugin_needs(plugin: Plugin) -> Needs:
    """Check the class of a user's objective, and return what the objective needs."""
    objective_class = plugin.load()
    declared = declared_needs(objective_class)
    methods = ("count", "loss") if "encode_patches" in declared else ("views", "count", "loss")
    missing = [method for method in methods if not hasattr(objective_class, method)]
    per_example = not missing
    is_module = any(base.__name__ == "Module" for base in getattr(objective_class, "__mro__", ()))
    if not is_module or not (per_example or hasattr(objective_class, "step_loss")):
        message = (
            f"{plugin.file}: {plugin.name} is not an objective. Make it a subclass of nn.Module "
            "with the methods `views`, `count` and `loss`, or with `step_loss`."
        )
        if is_module:
            message += f" It has no `{'` and no `'.join(missing)}`."
        raise InputError(message)
    if hasattr(objective_class, "loss") and hasattr(objective_class, "step_loss"):
        raise InputError(
            f"{plugin.file}: {plugin.name} has both `loss` and `step_loss`. Split it into two "
            "classes, and give each a weight in pretrain.objectives."
        )
    _check_constructor(plugin, cast(type, objective_class))
    abilities = declared - set(_INPUTS)
    if unknown := sorted(abilities - set(ABILITIES)):
        hint = suggest(unknown[0], (*ABILITIES, *_INPUTS))
        raise InputError(f"{plugin.file}: {plugin.name} needs {unknown[0]!r}. {hint}")
    has_views = per_example and hasattr(objective_class, "views")
    if has_views or not per_example:
        abilities.add("fuse" if has_views else "embed")
    masks = has_views or hasattr(objective_class, "arrays")
    return Needs(frozenset(abilities), masks, *(name in declared for name in _INPUTS))


def needs_of(name: str, plugins: Mapping[str, Plugin]) -> Needs:
    """Return what the objective `name` needs, whether it is built in or one of the `plugins`."""
    return OBJECTIVES[name].needs if name in OBJECTIVES else plugin_needs(plugins[name])
