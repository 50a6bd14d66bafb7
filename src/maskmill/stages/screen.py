"""Keeping evaluation images out of the pretraining data, or proving that none is in it."""

from pathlib import Path

from maskmill.data.leaks import SCREEN_FILE, HeldOut, count_seen, screen
from maskmill.data.store import Store
from maskmill.errors import InputError
from maskmill.files import lease, write_json
from maskmill.study.places import Places
from maskmill.study.recipes import AuditRecipe, Recipe, ScreenRecipe, StoreRecipe, read_spec


def _held_out(store: StoreRecipe, places: Places) -> HeldOut:
    return HeldOut.of(Store(places.folder(store)), store.source.held_out_splits)


def build_screen(folder: Path, places: Places) -> None:
    recipe: Recipe = read_spec(folder, AuditRecipe, ScreenRecipe)
    with lease(folder):
        if isinstance(recipe, AuditRecipe):
            _audit(recipe, places)
            write_json(folder / SCREEN_FILE, "screen", {"stores": {}})
            return
        assert isinstance(recipe, ScreenRecipe)
        evaluated = (s for s in recipe.stores + recipe.held_out if s.source.held_out_splits)
        held_out, stores = [_held_out(store, places) for store in evaluated], {}
        for store in recipe.stores:
            opened = Store(places.folder(store))
            facts = stores[store.name] = screen(folder, opened, store.source.train_splits, held_out)
            for name, found in facts["found"].items():
                print(
                    f"{store.name}: kept out {found['by_id']} images by id and "
                    f"{found['by_content']} by content, which {name} holds out."
                )
        write_json(folder / SCREEN_FILE, "screen", {"stores": stores})


def _audit(recipe: AuditRecipe, places: Places) -> None:
    held, folder = _held_out(recipe.store, places), places.folder(recipe.screen)
    if seen := sum(count_seen(folder, Store(places.folder(s)), held) for s in recipe.screen.stores):
        raise InputError(
            f"{places.folder(recipe.store)}: {seen} of its evaluation images are in the "
            "pretraining data, so its scores would be too high. Add this data set to "
            "pretrain.keep_out in the study. That pretrains again, and keeps the old runs."
        )
