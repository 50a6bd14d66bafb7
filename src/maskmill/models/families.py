"""The model families that a study can name."""

from dataclasses import is_dataclass
from typing import cast

from maskmill.core.errors import InputError, suggest
from maskmill.core.plugins import Plugin, is_plugin, resolve
from maskmill.models.api import ABILITIES, Family

DEFAULT_FAMILY = "vilt"
_SHIPPED = {
    "vilt": "maskmill.models.vilt.family:VILT",
    "vilem": "maskmill.models.vilem.family:VILEM",
    "clip": "maskmill.models.clip.family:CLIP",
}


def shipped_families() -> dict[str, Family]:
    """Return the built-in families by name."""
    return {name: cast(Family, resolve(target)) for name, target in _SHIPPED.items()}


def check_family_name(name: str) -> str:
    """Return `name` if it is a built-in family or has the form `module:name`, or else raise."""
    if name not in _SHIPPED and not is_plugin(name):
        raise InputError(
            f"{name!r} is not a family. {suggest(name, _SHIPPED)} Name your own as module:name."
        )
    return name


def family_of_arm(arm: str, default: str) -> str:
    """Return the family that an arm such as `vilem_baseline` stands for, or else `default`."""
    for name, family in shipped_families().items():
        if arm in family.arms:
            return name
    return default


def load_family(source: str | Plugin) -> Family:
    """Return a built-in family by its name, or load and check a user's family."""
    if isinstance(source, str):
        return shipped_families()[source]
    family = source.load()
    if not isinstance(family, Family):
        raise InputError(
            f"{source.file}: {source.name} is not a Family. Write `NAME = Family(build=YourModel, "
            "objectives={...})`, with Family from maskmill.models.api, and name that."
        )
    problem = _problem(family)
    if problem:
        raise InputError(f"{source.file}: {source.name} {problem}")
    return family


def _problem(family: Family) -> str | None:
    """Return what is wrong with a user's family, as words to follow its name, or None."""
    unknown = sorted(family.abilities - set(ABILITIES))
    if unknown:
        return f"offers {unknown[0]!r}. {suggest(unknown[0], ABILITIES)}"
    missing = [name for name in ("embed_texts", "embed_images") if not hasattr(family.build, name)]
    if len(missing) == 1:
        return f"has no method `{missing[0]}`. A model that embeds needs both `embed_` methods."
    if not family.abilities & {"fuse", "embed"}:
        return (
            "offers nothing to train. Give its class `fuse`, or `embed_texts` and `embed_images`. "
            "If `build` is a function, say what its model has, as in offers=['fuse']."
        )
    if not is_dataclass(family.settings):
        return "has `settings` that are not a dataclass. Decorate that class with @dataclass."
    if family.image_form != "patches" and "fuse" in family.abilities:
        return "fuses and also asks for squares, but fusing takes patches. Remove `image_form`."
    return None
