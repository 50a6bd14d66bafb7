"""Keeping evaluation images out of the pretraining data, or proving that none is in it."""

from pathlib import Path

from maskmill.data.store.leaks import SCREEN_FILE, HeldOut, count_seen, screen
from maskmill.data.store.reading import Store
from maskmill.errors import InputError
from maskmill.files import write_json
from maskmill.planning.cache_recipes import AuditRecipe, ScreenRecipe, StoreRecipe
from maskmill.planning.caches import building
from maskmill.planning.paths import Paths
from maskmill.planning.recipe_base import Recipe
from maskmill.planning.specs import read_spec


def _held_out(store: StoreRecipe, paths: Paths) -> HeldOut:
    return HeldOut.of(Store(paths.folder(store)), store.source.held_out_splits)


def build_screen(folder: Path, paths: Paths) -> None:
    """Run the leak filter that `folder`'s spec describes, or the audit of an existing one."""
    recipe: Recipe = read_spec(folder, AuditRecipe, ScreenRecipe)
    with building(recipe, folder) as is_needed:
        if not is_needed:
            return
        if isinstance(recipe, AuditRecipe):
            _audit(recipe, paths)
            write_json(folder / SCREEN_FILE, "screen", {"stores": {}})
            return
        assert isinstance(recipe, ScreenRecipe)
        held_out = [
            _held_out(store, paths)
            for store in recipe.stores + recipe.held_out
            if store.source.held_out_splits
        ]
        stores = {}
        for store in recipe.stores:
            opened = Store(paths.folder(store))
            facts = screen(folder, opened, store.source.train_splits, held_out)
            stores[store.name] = facts
            for name, counts in facts["found"].items():
                print(
                    f"{store.name}: kept out {counts['by_id']} images by id and "
                    f"{counts['by_content']} by content, which {name} holds out."
                )
        write_json(folder / SCREEN_FILE, "screen", {"stores": stores})


def _audit(recipe: AuditRecipe, paths: Paths) -> None:
    """Check that the leak filter also removed the evaluation images of a data set added later."""
    held = _held_out(recipe.store, paths)
    folder = paths.folder(recipe.screen)
    seen = sum(
        count_seen(folder, Store(paths.folder(store)), held) for store in recipe.screen.stores
    )
    if seen:
        raise InputError(
            f"{paths.folder(recipe.store)}: {seen} of its evaluation images are in the "
            "pretraining data, so its scores would be too high. Add this data set to "
            "pretrain.keep_out in the study. That pretrains again, and keeps the old runs."
        )
