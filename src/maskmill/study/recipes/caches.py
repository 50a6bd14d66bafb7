"""The recipes of what is built in the cache: stores, features, edits, PMI tables and screens."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from maskmill.core.files import is_invalid_json, lease, read_json
from maskmill.core.plugins import Code
from maskmill.core.settings import (
    BackboneSettings,
    DatasetSettings,
    FinetuneSettings,
    PmiSettings,
    TextSettings,
    opt_in,
)
from maskmill.data.edits.cache import EDITS_FILE
from maskmill.data.fetch import hub
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Source
from maskmill.data.store import reading
from maskmill.data.store.leaks import SCREEN_FILE, screened_path
from maskmill.data.text.pmi_files import TABLE_FILE, groups_path
from maskmill.data.text.tokenizer import TOKENIZER_FILE
from maskmill.models.vilem.settings import ImageEncoderSettings
from maskmill.study.recipes.base import Recipe, network_files


@dataclass(frozen=True)
class StoreRecipe(Recipe):
    """A store: a data set's tokenized texts and its images, prepared for training."""

    cache_folder = "stores"
    marker = reading.STORE_FILE

    dataset: DatasetSettings
    text: TextSettings
    content: str | None = opt_in(None)  # a digest of the user's own table
    recipe_version: int = 1
    reader: Code | None = opt_in(None)
    # The `recipe_version` of the runs that finetune on this store. It follows from the content, and
    # is no part of the store's name. See `answers.differ_from_vqa`.
    task_version: int = field(default=1, compare=False, metadata={"hashed": False})

    @property
    def label(self) -> str:
        return self.dataset.source

    @property
    def source(self) -> Source:
        return SOURCES[self.dataset.source]

    @property
    def tagged(self) -> bool:
        """Whether the store has part-of-speech tags."""
        return self.source.kind == "captions"

    def model_files(self) -> list[str]:
        name = self.text.tokenizer
        return [] if name == "scenes" else [f"{name}/{TOKENIZER_FILE}"]

    def files(self, folder: Path) -> dict[Path, int | None]:
        facts = read_json(folder / reading.STORE_FILE, "store")
        layout = facts["layout"]
        parts = [
            *reading.part_paths(folder, "texts", layout),
            *reading.part_paths(folder, "images", layout),
        ]
        return dict.fromkeys([*parts, folder / TOKENIZER_FILE]) | {
            reading.rows_path(folder, split): reading.rows_size(count, layout["pictures"])
            for split, count in facts["texts"].items()
        }


class CachedImages(Recipe):
    """A frozen network's outputs for every image of a store."""

    cache_folder = "features"
    marker = reading.FEATURES_FILE
    store: StoreRecipe

    def parts(self) -> list[Recipe]:
        return [self.store]


@dataclass(frozen=True)
class FeaturesRecipe(CachedImages):
    """A frozen backbone's feature grids, which stand in for image patches."""

    store: StoreRecipe
    backbone: BackboneSettings
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.store.label

    def model_files(self) -> list[str]:
        return network_files(self.backbone.name)


@dataclass(frozen=True)
class EditsRecipe(Recipe):
    """The replacement words that the language model `editor` proposes for a store's captions.

    A fix that changes these candidates must raise the pretraining recipes' versions too.
    """

    cache_folder = "edits"
    marker = EDITS_FILE

    store: StoreRecipe
    editor: str
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.store.label

    def parts(self) -> list[Recipe]:
        return [self.store]

    def model_files(self) -> list[str]:
        return [*network_files(self.editor), f"{self.editor}/{hub.VOCABULARY_FILE}"]

    def files(self, folder: Path) -> dict[Path, int | None]:
        parts = range(read_json(folder / EDITS_FILE, "edits")["parts"])
        return {
            reading.part_path(folder, what, n): None for what in ("words", "starts") for n in parts
        }


@dataclass(frozen=True)
class PmiRecipe(Recipe):
    """The table of n-grams that PMI masking treats as units, and where they occur in `stores`."""

    cache_folder = "pmi"
    marker = TABLE_FILE

    stores: tuple[StoreRecipe, ...]
    settings: PmiSettings
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.settings.score

    def parts(self) -> list[Recipe]:
        return [*self.stores]

    def files(self, folder: Path) -> dict[Path, int | None]:
        return {groups_path(folder, store.name): None for store in self.stores}


@dataclass(frozen=True)
class ScreenRecipe(Recipe):
    """The leak screen: the training examples of `stores` that show no evaluation image.

    The evaluation images are those of `stores` and of `held_out`.
    """

    cache_folder = "screens"
    marker = SCREEN_FILE

    stores: tuple[StoreRecipe, ...]
    held_out: tuple[StoreRecipe, ...]
    recipe_version: int = 1

    @classmethod
    def of(
        cls, stores: tuple[StoreRecipe, ...], held_out: tuple[StoreRecipe, ...]
    ) -> "ScreenRecipe":
        """Return the screen. Version 2 also finds resized copies, if a user's own data has any."""
        has_own_data = any(store.source.own for store in stores + held_out)
        return cls(stores, held_out, recipe_version=2 if has_own_data else 1)

    @property
    def label(self) -> str:
        return "screen"

    def parts(self) -> list[Recipe]:
        return [*self.stores, *self.held_out]

    def files(self, folder: Path) -> dict[Path, int | None]:
        stores = read_json(folder / SCREEN_FILE, "screen")["stores"]
        return {
            screened_path(folder, n): reading.rows_size(s["texts"], 1) for n, s in stores.items()
        }


@dataclass(frozen=True)
class AuditRecipe(Recipe):
    """The checks of a task's data, which come before any pretraining.

    screen: check that it also removed the evaluation images of this data set, added later.
    task: check that these settings make usable choices or classes.
    """

    cache_folder = "screens"
    marker = SCREEN_FILE

    screen: ScreenRecipe | None
    store: StoreRecipe
    task: FinetuneSettings | None = opt_in(None)

    @property
    def label(self) -> str:
        return f"audit-{self.store.label}"

    def parts(self) -> list[Recipe]:
        return [self.screen, *self.screen.stores, self.store] if self.screen else [self.store]


@dataclass(frozen=True)
class StatesRecipe(CachedImages):
    """The cached outputs of a frozen ViLEM image encoder, for the images of one store."""

    store: StoreRecipe
    image: ImageEncoderSettings
    depths: tuple[int, ...]  # the blocks whose patch states are kept, counted from 1
    recipe_version: int = 1
    raw: bool = opt_in(False)  # the model's `raw_states`

    @property
    def label(self) -> str:
        return f"{self.store.label}-states"

    def model_files(self) -> list[str]:
        return network_files(self.image.init)


_ARROW_END = b"ARROW1"


def _is_complete(path: Path, size: int | None = None) -> bool:
    """Check a file by its expected `size`, or else by how a JSON or Arrow file must end."""
    try:
        if size is not None:
            return path.stat().st_size == size
        if path.suffix == ".json":
            return not is_invalid_json(path)
        with path.open("rb") as file:
            file.seek(-len(_ARROW_END), os.SEEK_END)
            return file.read() == _ARROW_END
    except OSError:
        return False


def damaged_files(recipe: Recipe, folder: Path) -> list[Path]:
    """Return the missing or truncated files of a folder that has its completion marker."""
    marker = folder / recipe.marker
    if not marker.exists():
        return []
    if not _is_complete(marker):
        return [marker]
    return [path for path, size in recipe.files(folder).items() if not _is_complete(path, size)]


def is_built(recipe: Recipe, folder: Path) -> bool:
    """Return whether the folder has its completion marker and all of its files."""
    return (folder / recipe.marker).exists() and not damaged_files(recipe, folder)


def remove_damage(recipe: Recipe, folder: Path) -> None:
    """Delete damaged files and the completion markers, so that the next job resumes the build."""
    if damaged := damaged_files(recipe, folder):
        parts = (path for path in folder.glob("parts/*.arrow") if not _is_complete(path))
        job_receipts = (*folder.glob("jobs/*-of-*"), folder / "jobs/indexed")
        for path in (folder / recipe.marker, *damaged, *parts, *job_receipts):
            path.unlink(missing_ok=True)


@contextmanager
def building(recipe: Recipe, folder: Path) -> Iterator[bool]:
    """Lock the folder, waiting for other studies' jobs, and yield whether it needs building."""
    with lease(folder, wait=True):
        remove_damage(recipe, folder)
        yield not is_built(recipe, folder)
