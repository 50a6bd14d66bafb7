"""The recipes of runs: pretraining, finetuning and scoring. `recipe_base` explains recipes."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import JsonValue, PlainValidator

from maskmill.core.plugins import Code
from maskmill.core.settings import (
    CorruptionSettings,
    DualTraining,
    FinetuneSettings,
    ImageSettings,
    ModelSettings,
    PretrainSettings,
    TrainSettings,
    from_plain,
    opt_in,
)
from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX, NO_MLM
from maskmill.models.api import Family
from maskmill.models.families import DEFAULT_FAMILY, load_family
from maskmill.models.vilem.family import (
    BASELINE,
    EDITING_OPTIONS,
    MORE_DATA_SUFFIX,
    TEXT_OBJECTIVES,
    VILEM,
)
from maskmill.models.vilem.settings import VilemSettings
from maskmill.objectives.registry import nonzero_in_order
from maskmill.study.arms import EDITED_SUFFIX
from maskmill.study.recipes.base import Recipe, network_files, parse_as, present
from maskmill.study.recipes.caches import (
    AuditRecipe,
    CachedImages,
    EditsRecipe,
    FeaturesRecipe,
    PmiRecipe,
    ScreenRecipe,
    StatesRecipe,
    StoreRecipe,
)

Scorer = Literal["joint", "dual"]


def config_name(strategy: str, rate: float) -> str:
    """Return an arm and its rate as a file name, such as uniform-0.6."""
    return re.sub(r"[^\w+=-]", ".", f"{strategy}-{str(rate).removesuffix('.0')}")


@dataclass(frozen=True)
class Feeding:
    """How a run's batches are made, as far as its family decides that."""

    strategy: str | None = None  # None: no token is selected, or `editing` picks words itself
    final_rate: float | None = None
    # How often a selected token is masked, replaced or kept. None: the run only edits.
    corruption: CorruptionSettings | None = None
    editing: Editing | None = None
    augment: bool = False
    max_patches: int | None = None
    caps_embedded: bool = False
    neighbour_negatives: bool = False
    mlm_image: bool = True
    corpus_vocabulary: bool = False

    @property
    def only_edits(self) -> bool:
        """Whether the run replaces words with the editor's, and never writes [MASK]."""
        return self.corruption is None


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
    """The base of every family's pretraining recipe."""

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
    # The next four describe a user's own strategy: its module's source, the modules that it
    # imports, and its arguments.
    code: str | None = opt_in(None)
    helpers: dict[str, str] | None = opt_in(None)
    keywords: tuple[str, ...] = opt_in(())
    strategy_options: dict[str, JsonValue] | None = opt_in(None)
    objectives: dict[str, float] | None = opt_in(None)  # if they are not the family's defaults
    plugins: dict[str, Code] | None = opt_in(None)  # the user's objectives and family
    snapshots: tuple[int, ...] = opt_in(())

    @property
    def arm(self) -> str:
        """The name of this run's entry in `grid.strategies`, without any variant."""
        raise NotImplementedError

    @property
    def family_name(self) -> str:
        raise NotImplementedError

    @property
    def weights(self) -> dict[str, float]:
        """Each objective's weight in the loss, in the order in which they are computed."""
        raise NotImplementedError

    @property
    def image_settings(self) -> ImageSettings:
        raise NotImplementedError

    @property
    def feeding(self) -> Feeding:
        raise NotImplementedError

    def model_settings(self, family: Family) -> object:
        """Return the settings from which `family` builds this run's model."""
        raise NotImplementedError

    @property
    def edits(self) -> list[EditsRecipe]:
        return [EditsRecipe(store, self.editor) for store in self.stores] if self.editor else []

    @cached_property
    def screen(self) -> ScreenRecipe | None:
        """The leak screen. Generated scenes need none, as each belongs to one split."""
        generated = all(store.source.generated for store in self.stores)
        return None if generated else ScreenRecipe.of(self.stores, self.held_out)

    @property
    def config(self) -> str:
        """The arm and its rate as a file name, such as uniform-0.6."""
        name = config_name(self.arm, self.rate)
        return f"shuffled-{name}" if self.shuffled else name

    @property
    def label(self) -> str:
        return f"{self.config}-p{self.seed}"

    def parts(self) -> list[Recipe]:
        cached = [self.cached_images(store, self.image_settings) for store in self.stores]
        return present(*self.stores, *cached, self.pmi, self.screen, *self.edits)


@dataclass(frozen=True, kw_only=True)
class PretrainRecipe(Pretraining):
    """Pretraining of a family that the study's `model`, `images` and `pretrain` configure."""

    # These two are redeclared without `opt_in`, so that they are hashed whatever their value.
    strategy: str = field()
    matched: bool = field()
    images: ImageSettings
    model: ModelSettings
    settings: PretrainSettings
    features_version: int | None = opt_in(None)
    edited: bool = opt_in(False)
    family: str = opt_in(DEFAULT_FAMILY)
    family_settings: dict[str, JsonValue] | None = opt_in(None)  # in place of `model`
    caps_embedded: bool = opt_in(False)  # `max_patches` takes patches from embedded images too
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        matched = MATCHED_SUFFIX if self.matched else ""
        edited = EDITED_SUFFIX if self.edited else ""
        return self.strategy + matched + edited

    @property
    def family_name(self) -> str:
        return self.family

    @property
    def weights(self) -> dict[str, float]:
        if self.objectives:
            return nonzero_in_order(self.objectives)
        defaults = load_family(self.family).objectives
        return nonzero_in_order({**defaults, "alignment": self.settings.alignment_weight})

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
            caps_embedded=self.caps_embedded,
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


def _parse_parent(content: object) -> Parent:
    """Rebuild a pretraining recipe of any family, or an imported model, from its JSON values."""
    parent = parse_as(content, Parent)
    if parent is None:
        raise ValueError("not a pretraining recipe")
    return parent


@dataclass(frozen=True)
class Reranking:
    """Scoring in which the joint model only reorders a dual encoder's best `k` candidates."""

    k: int
    compare: bool
    by: "FinetuneRecipe"  # the dual encoder's run on the same task


@dataclass(frozen=True)
class FinetuneRecipe(Recipe):
    """A scored run: `parent` is finetuned on `store`, and then scored.

    If `seed` is None, the parent is scored as it is (zero-shot).
    """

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
        """The check for leaks, if the parent's screen did not cover this task's data."""
        screen = self.parent.screen if isinstance(self.parent, Pretraining) else None
        if not screen or self.store.source.generated:
            return None
        if self.store in screen.stores + screen.held_out:
            return None
        return AuditRecipe(screen, self.store)

    @property
    def label(self) -> str:
        how = "zero_shot" if self.seed is None else f"f{self.seed}"
        task = f"{self.store.label}_text_only" if self.settings.text_only else self.store.label
        step = "" if self.snapshot is None else f"_step{self.snapshot}"
        return f"{self.parent.label}-{task}{step}-{how}"

    def parts(self) -> list[Recipe]:
        images = self.parent.cached_images(self.store, self.images)
        edits = self.parent.task_edits(self.store)
        shortlister = self.rerank.by if self.rerank else None
        return present(self.parent, self.store, images, edits, self.audit, shortlister)


@dataclass(frozen=True, kw_only=True)
class VilemRecipe(Pretraining):
    """One pretraining run of ViLEM.

    Without a `strategy`, each word that can be edited is selected with probability `rate`.
    """

    scorer = "dual"

    variant: str  # BASELINE, or a key of EDITING_OPTIONS; not one of a study's `variants`
    more_data: bool  # whether `stores` includes the study's vilem.more_data
    model: VilemSettings
    settings: DualTraining
    editor: str | None = field()  # Unlike the base class's field, this is always in the run's name.
    states_version: int | None = opt_in(None)  # StatesRecipe's, if the image encoder is frozen
    recipe_version: int = 1

    @property
    def arm(self) -> str:
        if self.strategy:
            name = f"{self.variant}_{self.strategy}"
            return name + MATCHED_SUFFIX if self.matched else name
        return self.variant + MORE_DATA_SUFFIX if self.more_data else self.variant

    @property
    def family_name(self) -> str:
        return "vilem"

    @property
    def editing(self) -> Editing | None:
        """How this run edits words, or None for the baseline."""
        if self.variant == BASELINE:
            return None
        return Editing(self.rate, **EDITING_OPTIONS[self.variant])

    @property
    def weights(self) -> dict[str, float]:
        return nonzero_in_order(self.objectives or self.dual_finetuning()[0])

    @property
    def image_settings(self) -> ImageSettings:
        return ImageSettings(self.model.image.size, self.model.image.patch)

    @property
    def feeding(self) -> Feeding:
        return Feeding(
            self.strategy, editing=self.editing or Editing(0), augment=self.settings.augment
        )

    def model_settings(self, family: Family) -> object:
        return self.model

    def model_files(self) -> list[str]:
        return network_files(self.model.image.init, self.model.text.init)

    def cached_images(self, store: StoreRecipe, images: ImageSettings) -> CachedImages | None:
        is_cached = self.model.image.frozen and store.source.kind == "captions"
        states = StatesRecipe(store, self.model.image, self.model.depths, raw=self.model.raw_states)
        return states if is_cached else None

    def task_edits(self, store: StoreRecipe) -> EditsRecipe | None:
        return EditsRecipe(store, self.editor) if self.editor and store.tagged else None

    def dual_finetuning(self) -> tuple[dict[str, float], Editing | None]:
        pretrained_with = self.objectives or VILEM.objectives
        on_text = [name for name in TEXT_OBJECTIVES if self.editing and name in pretrained_with]
        return dict.fromkeys(["contrastive", *on_text], 1.0), self.editing or Editing(0)
