"""spec.json: the recipe of a folder, which is all that a job needs to be told."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from maskmill.errors import InputError
from maskmill.files import is_cut_json, read_json, write_json
from maskmill.models.families import shipped_families
from maskmill.planning.recipes import Parent, Recipe
from maskmill.plugins import resolve
from maskmill.settings import plain

SPEC_FILE = "spec.json"
R = TypeVar("R", bound=Recipe)
T = TypeVar("T")


def _concrete(base: type) -> Iterator[type]:
    for family in shipped_families().values():
        resolve(family.planner)  # Importing a family's planner defines its recipes.
    subclasses: list[type] = base.__subclasses__()
    if subclasses:
        yield from (each for subclass in subclasses for each in _concrete(subclass))
    elif is_dataclass(base):
        yield base


@cache
def _adapter(kind: type) -> TypeAdapter:
    return TypeAdapter(kind)


def _parse(content: object, *bases: type[T]) -> T | None:
    for kind in (kind for base in bases for kind in _concrete(base)):
        with suppress(ValidationError):
            return _adapter(kind).validate_python(content)
    return None


def parse_parent(content: object) -> Parent:
    if (parent := _parse(content, Parent)) is None:
        raise ValueError("not a pretraining recipe")
    return parent


def write_spec(folder: Path, recipe: Recipe) -> None:
    """Write the spec if the folder has no whole one. A spec never changes."""
    if not (folder / SPEC_FILE).exists() or is_cut_json(folder / SPEC_FILE):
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
