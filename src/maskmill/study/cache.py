"""Is a folder of the cache still whole? A purge of scratch space takes single files."""

from pathlib import Path

from maskmill.data.editing.cache import EDITS_FILE
from maskmill.data.leaks import screened_path
from maskmill.data.pmi_files import groups_path
from maskmill.data.store import STORE_FILE, part_path, rows_path
from maskmill.data.text import TOKENIZER_FILE
from maskmill.files import read_json
from maskmill.study.recipes import EditsRecipe, PmiRecipe, Recipe, ScreenRecipe, StoreRecipe


def _needed(recipe: Recipe, folder: Path) -> list[Path]:
    if isinstance(recipe, PmiRecipe):
        return [groups_path(folder, store.name) for store in recipe.stores]
    if isinstance(recipe, ScreenRecipe):
        return [screened_path(folder, store.name) for store in recipe.stores]
    if isinstance(recipe, EditsRecipe):
        parts = range(read_json(folder / EDITS_FILE, "edits")["parts"])
        return [part_path(folder, what, n) for what in ("words", "starts") for n in parts]
    if not isinstance(recipe, StoreRecipe):
        return []
    layout = read_json(folder / STORE_FILE, "store")["layout"]
    files = [
        part_path(folder, what, number)
        for what in ("texts", "images")
        for number in range(-(-layout[what] // layout[f"{what}_per_part"]))
    ]
    return [
        *files,
        folder / TOKENIZER_FILE,
        *(rows_path(folder, s) for s in recipe.source.splits),
    ]


def forget_if_holed(recipe: Recipe, marker: Path) -> None:
    """Remove the file that says that it is built, so that the workflow fills the holes."""
    if marker.exists() and not all(path.exists() for path in _needed(recipe, marker.parent)):
        for path in (marker, *marker.parent.glob("jobs/*-of-*"), marker.parent / "jobs/indexed"):
            path.unlink(missing_ok=True)
