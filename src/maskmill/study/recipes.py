"""Recipes: everything that decides a result, and nothing else. A recipe's hash names its folder.

Raise a recipe's `recipe_version` when a fix changes its results. Add fields with `opt_in`.
"""

import hashlib
import json
import operator
import re
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Source
from maskmill.errors import InputError
from maskmill.files import read_json, write_json
from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX
from maskmill.settings import (
    BackboneSettings,
    DatasetSettings,
    FinetuneSettings,
    ImageEncoderSettings,
    ImageSettings,
    ModelSettings,
    PmiSettings,
    PretrainSettings,
    TextSettings,
    TrainSettings,
    VilemSettings,
    VilemTraining,
    opt_in,
    plain,
)
from maskmill.study.arms import EDITED_SUFFIX, MORE_DATA_SUFFIX, editing_of

SPEC_FILE = "spec.json"


class Recipe:
    @property
    def label(self) -> str:
        """Readable, and made from the recipe alone, so that every study finds the same folder."""
        raise NotImplementedError

    @cached_property
    def name(self) -> str:
        canonical = json.dumps(plain(self), sort_keys=True, separators=(",", ":"))
        return f"{self.label}-{hashlib.sha256(canonical.encode()).hexdigest()[:10]}"


@dataclass(frozen=True)
class StoreRecipe(Recipe):
    dataset: DatasetSettings
    text: TextSettings
    content: str | None = opt_in(None)  # a digest of the user's own table
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.dataset.source

    @property
    def source(self) -> Source:
        return SOURCES[self.dataset.source]

    @property
    def tagged(self) -> bool:
        return self.source.kind == "captions"


@dataclass(frozen=True)
class FeaturesRecipe(Recipe):
    store: StoreRecipe
    backbone: BackboneSettings
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.store.label


def features_of(store: StoreRecipe, images: ImageSettings) -> FeaturesRecipe | None:
    return FeaturesRecipe(store, images.backbone) if images.backbone else None


@dataclass(frozen=True)
class StatesRecipe(Recipe):
    """The outputs of ViLEM's image encoder, where that is frozen."""

    store: StoreRecipe
    image: ImageEncoderSettings
    depths: tuple[int, ...]
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return f"{self.store.label}-states"


def states_of(store: StoreRecipe, model: VilemSettings) -> StatesRecipe | None:
    cached = model.image.frozen and store.source.kind == "captions"
    return StatesRecipe(store, model.image, model.depths) if cached else None


@dataclass(frozen=True)
class EditsRecipe(Recipe):
    """A fix that changes the candidates must raise the pretraining recipes' versions too."""

    store: StoreRecipe
    editor: str
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.store.label


@dataclass(frozen=True)
class PmiRecipe(Recipe):
    stores: tuple[StoreRecipe, ...]
    settings: PmiSettings
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.settings.score


@dataclass(frozen=True)
class ScreenRecipe(Recipe):
    """The training examples of `stores` without any evaluation image of them or of `held_out`."""

    stores: tuple[StoreRecipe, ...]
    held_out: tuple[StoreRecipe, ...]
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return "screen"


@dataclass(frozen=True)
class AuditRecipe(Recipe):
    """The check that a screen lets through no evaluation image of a store that it does not know."""

    screen: ScreenRecipe
    store: StoreRecipe

    @property
    def label(self) -> str:
        return f"audit-{self.store.label}"


def config_name(strategy: str, rate: float) -> str:
    """Fit for a file's name."""
    return re.sub(r"[^\w+=-]", ".", f"{strategy}-{str(rate).removesuffix('.0')}")


class Pretraining(Recipe):
    """What the pretraining recipes of both models have."""

    rate: float
    seed: int
    stores: tuple[StoreRecipe, ...]
    held_out: tuple[StoreRecipe, ...]
    editor: str | None
    shuffled: bool = False

    @property
    def arm(self) -> str:
        raise NotImplementedError

    @property
    def edits(self) -> list[EditsRecipe]:
        return [EditsRecipe(store, self.editor) for store in self.stores] if self.editor else []

    @cached_property
    def screen(self) -> ScreenRecipe | None:
        """Generated scenes need none: each belongs to one split."""
        generated = all(store.source.generated for store in self.stores)
        return None if generated else ScreenRecipe(self.stores, self.held_out)

    @property
    def config(self) -> str:
        return "shuffled-" * self.shuffled + config_name(self.arm, self.rate)

    @property
    def label(self) -> str:
        return f"{self.config}-p{self.seed}"


@dataclass(frozen=True)
class PretrainRecipe(Pretraining):
    strategy: str
    rate: float
    matched: bool
    seed: int
    stores: tuple[StoreRecipe, ...]
    images: ImageSettings
    model: ModelSettings
    settings: PretrainSettings
    pmi: PmiRecipe | None = opt_in(None)
    shuffled: bool = opt_in(False)
    held_out: tuple[StoreRecipe, ...] = opt_in(())
    features_version: int | None = opt_in(None)
    edited: bool = opt_in(False)
    editor: str | None = opt_in(None)
    code: str | None = opt_in(None)  # of the module with the user's own strategy
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        return self.strategy + MATCHED_SUFFIX * self.matched + EDITED_SUFFIX * self.edited


@dataclass(frozen=True)
class VilemRecipe(Pretraining):
    variant: str
    more_data: bool
    rate: float
    seed: int
    stores: tuple[StoreRecipe, ...]
    model: VilemSettings
    settings: VilemTraining
    editor: str | None
    held_out: tuple[StoreRecipe, ...] = opt_in(())
    states_version: int | None = opt_in(None)
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        return self.variant + MORE_DATA_SUFFIX * self.more_data

    @property
    def editing(self) -> Editing | None:
        return editing_of(self.variant, self.rate)


@dataclass(frozen=True)
class Imported:
    """Weights that `maskmill import` wrote, in the run folder `name`."""

    name: str
    weights_sha256: str

    @property
    def config(self) -> str:
        return self.name

    @property
    def label(self) -> str:
        return self.name


@dataclass(frozen=True)
class Reranking:
    k: int
    compare: bool
    by: "FinetuneRecipe"  # the dual encoder's run on the same task


@dataclass(frozen=True)
class FinetuneRecipe(Recipe):
    """Without a seed the parent is scored as it is: zero-shot."""

    parent: PretrainRecipe | VilemRecipe | Imported
    store: StoreRecipe
    images: ImageSettings
    dropout: float
    settings: FinetuneSettings
    seed: int | None
    features_version: int | None = opt_in(None)
    dual: VilemTraining | None = opt_in(None)  # how a dual encoder is finetuned
    rerank: Reranking | None = opt_in(None)
    recipe_version: int = 1

    @property
    def training(self) -> TrainSettings:
        return self.dual or self.settings

    @property
    def shuffled(self) -> bool:
        return isinstance(self.parent, PretrainRecipe) and self.parent.shuffled

    @property
    def audit(self) -> AuditRecipe | None:
        screen = self.parent.screen if isinstance(self.parent, Pretraining) else None
        if (
            not screen
            or self.store.source.generated
            or self.store in screen.stores + screen.held_out
        ):
            return None
        return AuditRecipe(screen, self.store)

    @property
    def label(self) -> str:
        how = "zero_shot" if self.seed is None else f"f{self.seed}"
        task = self.store.label + "_text_only" * self.settings.text_only
        return f"{self.parent.label}-{task}-{how}"


def parts_of(recipe: Recipe) -> list[Recipe]:
    """The recipes whose results this one reads."""
    parts: list[Any] = []
    match recipe:
        case FinetuneRecipe(parent=VilemRecipe() as arm, store=store):
            edits = arm.editor and store.tagged and EditsRecipe(store, arm.editor)
            parts = [arm, store, states_of(store, arm.model), edits, recipe.audit]
        case FinetuneRecipe():
            parts = [recipe.parent, recipe.store, features_of(recipe.store, recipe.images)]
            parts += [recipe.audit, recipe.rerank and recipe.rerank.by]
        case PretrainRecipe():
            features = [features_of(store, recipe.images) for store in recipe.stores]
            parts = [*recipe.stores, *features, recipe.pmi, recipe.screen, *recipe.edits]
        case VilemRecipe():
            states = [states_of(store, recipe.model) for store in recipe.stores]
            parts = [*recipe.stores, *states, recipe.screen, *recipe.edits]
        case ScreenRecipe():
            parts = [*recipe.stores, *recipe.held_out]
        case AuditRecipe():
            parts = [recipe.screen, *recipe.screen.stores, recipe.store]
        case PmiRecipe():
            parts = [*recipe.stores]
        case FeaturesRecipe() | StatesRecipe() | EditsRecipe():
            parts = [recipe.store]
    return [part for part in parts if isinstance(part, Recipe)]


RUN_RECIPES: tuple[Any, ...] = (PretrainRecipe, VilemRecipe, FinetuneRecipe)
R = TypeVar("R", bound=Recipe)


def write_spec(folder: Path, recipe: Recipe) -> None:
    """Write the spec if the folder has none. A spec never changes."""
    if not (folder / SPEC_FILE).exists():
        write_json(folder / SPEC_FILE, "spec", {"recipe": plain(recipe)})


def read_spec(folder: Path, *kinds: type[R]) -> R:
    """The folder's recipe, which must be of one of `kinds`."""
    path = folder / SPEC_FILE
    content = read_json(path, "spec")
    try:
        recipe: R = TypeAdapter(reduce(operator.or_, kinds)).validate_python(content.get("recipe"))
    except ValidationError:
        raise InputError(f"{path}: not a spec for this command. Check the folder.") from None
    if recipe.name != folder.absolute().name:
        raise InputError(
            f"{path}: these settings belong to {recipe.name}, so the spec or the folder's name was "
            "edited. Undo that, and change settings in the study file, which makes a new run."
        )
    return recipe
