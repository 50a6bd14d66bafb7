"""Recipes: everything that decides a result, and nothing else. A recipe's hash names its folder.

Raise a recipe's `recipe_version` when a fix changes its results. Add fields with `opt_in`.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal, cast

from numpy.typing import NDArray
from PIL import Image
from pydantic import JsonValue, PlainValidator

from maskmill.data.edits.cache import EDITS_FILE
from maskmill.data.fetch import hub
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import Source
from maskmill.data.store.leaks import SCREEN_FILE, screened_path
from maskmill.data.store.reading import FEATURES_FILE, STORE_FILE, part_path, rows_path, rows_size
from maskmill.data.text.pmi_files import TABLE_FILE, groups_path
from maskmill.data.text.tokenizer import TOKENIZER_FILE
from maskmill.files import read_json
from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX, NO_MLM
from maskmill.models.api import Family
from maskmill.models.families import DEFAULT_FAMILY, load_family
from maskmill.objectives.registry import in_order
from maskmill.plugins import Code, resolve
from maskmill.settings import (
    BackboneSettings,
    CorruptionSettings,
    DatasetSettings,
    DualTraining,
    FinetuneSettings,
    ImageSettings,
    ModelSettings,
    PmiSettings,
    PretrainSettings,
    TextSettings,
    TrainSettings,
    from_plain,
    opt_in,
    plain,
)
from maskmill.study.arms import EDITED_SUFFIX

Scorer = Literal["joint", "dual"]
Encoder = Callable[[Sequence[Image.Image]], NDArray]


class Recipe:
    # For what is built in the cache: its folder there, and the file that is written last.
    cache_folder: ClassVar[str | None] = None
    marker: ClassVar[str] = ""

    @property
    def label(self) -> str:
        """Readable, and made from the recipe alone, so that every study finds the same folder."""
        raise NotImplementedError

    @cached_property
    def name(self) -> str:
        canonical = json.dumps(plain(self), sort_keys=True, separators=(",", ":"))
        return f"{self.label}-{hashlib.sha256(canonical.encode()).hexdigest()[:10]}"

    def parts(self) -> list["Recipe"]:
        """Return the recipes whose results this one reads."""
        return []

    def model_files(self) -> list[str]:
        """Return the files of pretrained models that it reads, as paths in the cache's models."""
        return []

    def files(self, folder: Path) -> dict[Path, int | None]:
        """Return what a built folder holds besides its marker, with a size for each raw file."""
        return {}


def present(*parts: object) -> list[Recipe]:
    return [part for part in parts if isinstance(part, Recipe)]


def network_files(*names: str | None) -> list[str]:
    return [f"{name}/{file}" for name in names if name for file in hub.NETWORK_FILES]


@dataclass(frozen=True)
class StoreRecipe(Recipe):
    cache_folder = "stores"
    marker = STORE_FILE

    dataset: DatasetSettings
    text: TextSettings
    content: str | None = opt_in(None)  # a digest of the user's own table
    recipe_version: int = 1
    reader: Code | None = opt_in(None)

    @property
    def label(self) -> str:
        return self.dataset.source

    @property
    def source(self) -> Source:
        return SOURCES[self.dataset.source]

    @property
    def tagged(self) -> bool:
        return self.source.kind == "captions"

    def model_files(self) -> list[str]:
        name = self.text.tokenizer
        return [] if name == "scenes" else [f"{name}/{TOKENIZER_FILE}"]

    def files(self, folder: Path) -> dict[Path, int | None]:
        layout = (facts := read_json(folder / STORE_FILE, "store"))["layout"]
        parts = [
            part_path(folder, what, number)
            for what in ("texts", "images")
            for number in range(-(-layout[what] // layout[f"{what}_per_part"]))
        ]
        return dict.fromkeys([*parts, folder / TOKENIZER_FILE]) | {
            rows_path(folder, split): rows_size(count, layout["pictures"])
            for split, count in facts["texts"].items()
        }


class CachedImages(Recipe):
    """A frozen network's outputs for every image of a store."""

    cache_folder = "features"
    marker = FEATURES_FILE
    store: StoreRecipe

    def parts(self) -> list[Recipe]:
        return [self.store]

    def encoder(self, models: Path) -> Encoder:
        """Load the network. Only the job that builds this does so."""
        raise NotImplementedError


@dataclass(frozen=True)
class FeaturesRecipe(CachedImages):
    store: StoreRecipe
    backbone: BackboneSettings
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return self.store.label

    def model_files(self) -> list[str]:
        return network_files(self.backbone.name)

    def encoder(self, models: Path) -> Encoder:
        load = cast(
            Callable[..., Encoder], resolve("maskmill.data.images.backbone:backbone_encoder")
        )
        return load(self.backbone, models)


@dataclass(frozen=True)
class EditsRecipe(Recipe):
    """A fix that changes the candidates must raise the pretraining recipes' versions too."""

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
        return {part_path(folder, what, n): None for what in ("words", "starts") for n in parts}


@dataclass(frozen=True)
class PmiRecipe(Recipe):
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
    """The training examples of `stores` without any evaluation image of them or of `held_out`."""

    cache_folder = "screens"
    marker = SCREEN_FILE

    stores: tuple[StoreRecipe, ...]
    held_out: tuple[StoreRecipe, ...]
    recipe_version: int = 1

    @property
    def label(self) -> str:
        return "screen"

    def parts(self) -> list[Recipe]:
        return [*self.stores, *self.held_out]

    def files(self, folder: Path) -> dict[Path, int | None]:
        stores = read_json(folder / SCREEN_FILE, "screen")["stores"]
        return {screened_path(folder, n): rows_size(s["texts"], 1) for n, s in stores.items()}


@dataclass(frozen=True)
class AuditRecipe(Recipe):
    """The check that a screen also removed the evaluation images of a data set added later."""

    cache_folder = "screens"
    marker = SCREEN_FILE

    screen: ScreenRecipe
    store: StoreRecipe

    @property
    def label(self) -> str:
        return f"audit-{self.store.label}"

    def parts(self) -> list[Recipe]:
        return [self.screen, *self.screen.stores, self.store]


def config_name(strategy: str, rate: float) -> str:
    """Return a name for an arm at a rate that is fit for a file."""
    return re.sub(r"[^\w+=-]", ".", f"{strategy}-{str(rate).removesuffix('.0')}")


@dataclass(frozen=True)
class Feeding:
    """How a run's batches are made, as far as its family decides that."""

    strategy: str | None = None  # None: no token is selected, or `editing` picks words itself
    final_rate: float | None = None
    shares: CorruptionSettings | None = None  # None: the run only edits
    editing: Editing | None = None
    augment: bool = False
    max_patches: int | None = None
    neighbour_negatives: bool = False
    mlm_image: bool = True
    corpus_vocabulary: bool = False


class Parent:
    """What a scored run can start from: a pretraining run, or an imported model."""

    scorer: ClassVar[Scorer] = "joint"  # unless the scored run names the other

    def cached_images(self, store: StoreRecipe, images: ImageSettings) -> CachedImages | None:
        return FeaturesRecipe(store, images.backbone) if images.backbone else None

    def task_edits(self, store: StoreRecipe) -> EditsRecipe | None:
        """Return the candidates that finetuning and scoring on `store` read, if any."""
        return None

    def dual_finetuning(self) -> tuple[dict[str, float], Editing | None]:
        """Return the objectives with which embeddings are finetuned, and the edits they get."""
        return {"contrastive": 1.0}, None


@dataclass(frozen=True, kw_only=True)
class Pretraining(Recipe, Parent):
    """What the pretraining recipes of all families have."""

    rate: float
    seed: int
    stores: tuple[StoreRecipe, ...]
    settings: TrainSettings
    strategy: str | None = opt_in(None)
    matched: bool = opt_in(False)
    pmi: PmiRecipe | None = opt_in(None)
    editor: str | None = opt_in(None)
    shuffled: bool = opt_in(False)
    held_out: tuple[StoreRecipe, ...] = opt_in(())
    # Of a user's own strategy: its module, the modules that it imports, and what it is given.
    code: str | None = opt_in(None)
    helpers: dict[str, str] | None = opt_in(None)
    keywords: tuple[str, ...] = opt_in(())
    strategy_options: dict[str, JsonValue] | None = opt_in(None)
    objectives: dict[str, float] | None = opt_in(None)  # if they are not the family's defaults
    plugins: dict[str, Code] | None = opt_in(None)  # the user's objectives and family
    snapshots: tuple[int, ...] = opt_in(())

    @property
    def arm(self) -> str:
        raise NotImplementedError

    @property
    def family_name(self) -> str:
        raise NotImplementedError

    @property
    def weights(self) -> dict[str, float]:
        """The objectives, in the order in which they are computed."""
        raise NotImplementedError

    @property
    def image_settings(self) -> ImageSettings:
        raise NotImplementedError

    @property
    def feeding(self) -> Feeding:
        raise NotImplementedError

    def model_settings(self, family: Family) -> object:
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

    def parts(self) -> list[Recipe]:
        cached = [self.cached_images(store, self.image_settings) for store in self.stores]
        return present(*self.stores, *cached, self.pmi, self.screen, *self.edits)


@dataclass(frozen=True, kw_only=True)
class PretrainRecipe(Pretraining):
    """Of a family that is set up by the study's `model`, `images` and `pretrain`."""

    strategy: str = field()  # These two are in the name whatever their value.
    matched: bool = field()
    images: ImageSettings
    model: ModelSettings
    settings: PretrainSettings
    features_version: int | None = opt_in(None)
    edited: bool = opt_in(False)
    family: str = opt_in(DEFAULT_FAMILY)
    family_settings: dict[str, JsonValue] | None = opt_in(None)  # in place of `model`
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        return self.strategy + MATCHED_SUFFIX * self.matched + EDITED_SUFFIX * self.edited

    @property
    def family_name(self) -> str:
        return self.family

    @property
    def weights(self) -> dict[str, float]:
        if self.objectives:
            return in_order(self.objectives)
        defaults = load_family(self.family).objectives
        return in_order({**defaults, "alignment": self.settings.alignment_weight})

    @property
    def image_settings(self) -> ImageSettings:
        return self.images

    @property
    def feeding(self) -> Feeding:
        settings = self.settings
        return Feeding(
            "uniform" if self.strategy == NO_MLM else self.strategy,  # Its rate is 0.
            settings.final_rate,
            settings.corruption,
            max_patches=settings.max_patches,
            neighbour_negatives=settings.neighbour_negatives,
            mlm_image=settings.mlm_image,
            corpus_vocabulary=settings.mlm_vocabulary == "corpus",
        )

    def model_settings(self, family: Family) -> object:
        if self.family_settings is None:
            return self.model
        return from_plain(family.settings, self.family_settings)

    def model_files(self) -> list[str]:
        return network_files(self.model.init, self.model.text_init)


@dataclass(frozen=True)
class Imported(Parent):
    """Weights that `maskmill import` wrote, in the run folder `name`."""

    name: str
    weights_sha256: str

    @property
    def config(self) -> str:
        return self.name

    @property
    def label(self) -> str:
        return self.name


def _parse_parent(value: object) -> Parent:
    from maskmill.planning.specs import parse_parent  # It knows every family's recipes.

    return parse_parent(value)


@dataclass(frozen=True)
class Reranking:
    k: int
    compare: bool
    by: "FinetuneRecipe"  # the dual encoder's run on the same task


@dataclass(frozen=True)
class FinetuneRecipe(Recipe):
    """Without a seed the parent is scored as it is: zero-shot."""

    parent: Annotated[Pretraining | Imported, PlainValidator(_parse_parent)]
    store: StoreRecipe
    images: ImageSettings
    dropout: float
    settings: FinetuneSettings
    seed: int | None
    features_version: int | None = opt_in(None)
    dual: DualTraining | None = opt_in(None)  # in place of the training settings in `settings`
    rerank: Reranking | None = opt_in(None)
    scorer: Scorer | None = opt_in(None)  # if it is not the parent's usual one
    snapshot: int | None = opt_in(None)  # the step of the parent's weights, if not the last
    recipe_version: int = 1

    @property
    def training(self) -> FinetuneSettings | DualTraining:
        return self.dual or self.settings

    @property
    def used_scorer(self) -> Scorer:
        return self.scorer or self.parent.scorer

    @property
    def shuffled(self) -> bool:
        return isinstance(self.parent, Pretraining) and self.parent.shuffled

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
        step = "" if self.snapshot is None else f"_step{self.snapshot}"
        return f"{self.parent.label}-{task}{step}-{how}"

    def parts(self) -> list[Recipe]:
        parent, store = self.parent, self.store
        read = (parent.cached_images(store, self.images), parent.task_edits(store))
        return present(parent, store, *read, self.audit, self.rerank and self.rerank.by)
