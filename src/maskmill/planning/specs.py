"""Reading and writing spec.json, which holds the recipe of a run or of a cache folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from maskmill.errors import InputError
from maskmill.files import is_invalid_json, read_json, write_json
from maskmill.models.families import shipped_families
from maskmill.planning.recipe_base import Recipe
from maskmill.planning.recipes import Parent
from maskmill.plugins import resolve
from maskmill.settings import plain

SPEC_FILE = "spec.json"
R = TypeVar("R", bound=Recipe)
T = TypeVar("T")


def _leaf_dataclasses(base: type) -> Iterator[type]:
    """Yield the dataclasses at or below `base` that have no subclass."""
    for family in shipped_families().values():
        resolve(family.planner)  # Importing a family's planner defines its recipes.
    subclasses: list[type] = base.__subclasses__()
    if subclasses:
        yield from (each for subclass in subclasses for each in _leaf_dataclasses(subclass))
    elif is_dataclass(base):
        yield base


@cache
def _adapter(kind: type) -> TypeAdapter:
    return TypeAdapter(kind)


def _parse(content: object, *bases: type[T]) -> T | None:
    """Return `content` as the first class that it fits, since a spec does not name its class."""
    for base in bases:
        for kind in _leaf_dataclasses(base):
            with suppress(ValidationError):
                return _adapter(kind).validate_python(content)
    return None


def parse_parent(content: object) -> Parent:
    """Rebuild a pretraining recipe of any family, or an imported model, from its JSON values."""
    parent = _parse(content, Parent)
    if parent is None:
        raise ValueError("not a pretraining recipe")
    return parent


def write_spec(folder: Path, recipe: Recipe) -> None:
    """Write the folder's spec, unless it has a complete one. A spec never changes."""
    if not (folder / SPEC_FILE).exists() or is_invalid_json(folder / SPEC_FILE):
        write_json(folder / SPEC_FILE, "spec", {"recipe": plain(recipe)})


def read_spec(folder: Path, *kinds: type[R]) -> R:
    """Return the folder's recipe, which must be of one of `kinds`."""
    path = folder / SPEC_FILE
    recipe = _parse(read_json(path, "spec").get("recipe"), *kinds)
    if recipe is None:
        raise InputError(f"{path}: not a spec for this command. Check the folder.")
    if recipe.name != folder.absolute().name:
        raise InputError(
            f"{path}: these settings belong to {recipe.name}, so the spec or the folder's name was "
            "edited. Undo that, and change settings in the study file, which makes a new run."
        )
    return recipe
