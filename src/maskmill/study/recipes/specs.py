"""Reading and writing spec.json, which holds the recipe of a run or of a cache folder."""

from pathlib import Path
from typing import TypeVar

from maskmill.core.errors import InputError
from maskmill.core.files import is_invalid_json, read_json, write_json
from maskmill.core.settings import plain
from maskmill.study.recipes.base import Recipe, parse_as

SPEC_FILE = "spec.json"
R = TypeVar("R", bound=Recipe)


def write_spec(folder: Path, recipe: Recipe) -> None:
    """Write the folder's spec, unless it has a complete one. A spec never changes."""
    if not (folder / SPEC_FILE).exists() or is_invalid_json(folder / SPEC_FILE):
        write_json(folder / SPEC_FILE, "spec", {"recipe": plain(recipe)})


def read_spec(folder: Path, *kinds: type[R]) -> R:
    """Return the folder's recipe, which must be of one of `kinds`."""
    path = folder / SPEC_FILE
    recipe = parse_as(read_json(path, "spec").get("recipe"), *kinds)
    if recipe is None:
        raise InputError(f"{path}: not a spec for this command. Check the folder.")
    if recipe.name != folder.absolute().name:
        raise InputError(
            f"{path}: these settings belong to {recipe.name}, so the spec or the folder's name was "
            "edited. Undo that, and change settings in the study file, which makes a new run."
        )
    return recipe
