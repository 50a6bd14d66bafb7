"""Keeping evaluation images out of the pretraining data, or proving that none is in it."""

from pathlib import Path

from maskmill.data.store.leaks import SCREEN_FILE, HeldOut, count_seen, screen
from maskmill.data.store.reading import Store
from maskmill.errors import InputError
from maskmill.files import write_json
from maskmill.planning.caches import building
from maskmill.planning.paths import Paths
from maskmill.planning.recipes import AuditRecipe, Recipe, ScreenRecipe, StoreRecipe
from maskmill.planning.specs import read_spec


def _held_out(store: StoreRecipe, paths: Paths) -> HeldOut:
    return HeldOut.of(Store(paths.folder(store)), store.source.held_out_splits)


def build_screen(folder: Path, paths: Paths) -> None:
    recipe: Recipe = read_spec(folder, AuditRecipe, ScreenRecipe)
    with building(recipe, folder) as is_needed:
        if not is_needed:
            return
        if isinstance(recipe, AuditRecipe):
            _audit(recipe, paths)
            write_json(folder / SCREEN_FILE, "screen", {"stores": {}})
            return
        assert isinstance(recipe, ScreenRecipe)
        evaluated = (s for s in recipe.stores + recipe.held_out if s.source.held_out_splits)
        held_out, stores = [_held_out(store, paths) for store in evaluated], {}
        for store in recipe.stores:
            opened = Store(paths.folder(store))
            facts = stores[store.name] = screen(folder, opened, store.source.train_splits, held_out)
            for name, found in facts["found"].items():
                print(
                    f"{store.name}: kept out {found['by_id']} images by id and "
                    f"{found['by_content']} by content, which {name} holds out."
                )
        write_json(folder / SCREEN_FILE, "screen", {"stores": stores})


def _audit(recipe: AuditRecipe, paths: Paths) -> None:
    held, folder = _held_out(recipe.store, paths), paths.folder(recipe.screen)
    if seen := sum(count_seen(folder, Store(paths.folder(s)), held) for s in recipe.screen.stores):
        raise InputError(
            f"{paths.folder(recipe.store)}: {seen} of its evaluation images are in the "
            "pretraining data, so its scores would be too high. Add this data set to "
            "pretrain.keep_out in the study. That pretrains again, and keeps the old runs."
        )
