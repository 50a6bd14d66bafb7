"""The recipes of runs: pretraining, finetuning and scoring. `base` explains recipes."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from maskmill.core.plugins import Code, is_plugin
from maskmill.core.settings import (
    DualTraining,
    FinetuneSettings,
    ImageSettings,
    ModelSettings,
    PretrainSettings,
    from_plain,
    opt_in,
    plain,
)
from maskmill.data.sources.base import CHOOSING
from maskmill.masking.editing import Editing
from maskmill.masking.strategies import MATCHED_SUFFIX
from maskmill.models.api import MORE_DATA_SUFFIX, TEXT_OBJECTIVES, Family
from maskmill.models.families import DEFAULT_FAMILY, family_of_arm, load_family
from maskmill.objectives.registry import nonzero_in_order
from maskmill.study.arms import EDITED_SUFFIX
from maskmill.study.recipes.base import Recipe, network_files, present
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


class Parent:
    """What a scored run can start from: a pretraining run, or a model from elsewhere."""

    @property
    def family_name(self) -> str:
        return DEFAULT_FAMILY

    @property
    def scorer(self) -> Scorer:
        """The scorer of this model's scored runs, unless their recipes name the other."""
        return "joint"

    def cached_images(self, store: StoreRecipe, images: ImageSettings) -> CachedImages | None:
        return FeaturesRecipe(store, images.backbone) if images.backbone else None

    def task_edits(self, store: StoreRecipe) -> EditsRecipe | None:
        """Return the candidates that finetuning and scoring on `store` read, if any."""
        return None

    def dual_finetuning(self) -> tuple[dict[str, float], Editing | None]:
        """Return the objectives with which embeddings are finetuned, and the edits they get."""
        return {"contrastive": 1.0}, None


@dataclass(frozen=True, kw_only=True)
class Built(Parent):
    """A model that its family builds from these settings."""

    family: str = opt_in(DEFAULT_FAMILY)
    model: ModelSettings
    family_settings: dict[str, JsonValue] | None = opt_in(None)  # in place of `model`
    images: ImageSettings

    @property
    def family_name(self) -> str:
        return self.family

    def model_settings(self, family: Family) -> Any:
        """Return the settings from which `family` builds this run's model."""
        if self.family_settings is None:
            return self.model
        return from_plain(family.settings, self.family_settings)

    @cached_property
    def _shipped_settings(self) -> Any:
        """The result of `model_settings`, as far as it can be had without a user's code."""
        return (
            self.model if is_plugin(self.family) else self.model_settings(load_family(self.family))
        )

    def model_files(self) -> list[str]:
        return network_files(*self._shipped_settings.pretrained)


@dataclass(frozen=True, kw_only=True)
class Baseline(Built):
    """A public checkpoint, which is scored as it is. It has no folder among the runs."""

    label = "baseline"

    @property
    def name(self) -> str:
        return str(self._shipped_settings.checkpoint)


@dataclass(frozen=True, kw_only=True)
class Pretraining(Built, Recipe):
    """One pretraining run, of any family."""

    features_version: int | None = opt_in(None)  # that of a frozen encoder's cache
    stores: tuple[StoreRecipe, ...]
    held_out: tuple[StoreRecipe, ...] = opt_in(())
    shuffled: bool = opt_in(False)
    settings: PretrainSettings
    objectives: dict[str, float] | None = opt_in(None)  # if they are not the family's defaults
    plugins: dict[str, Code] | None = opt_in(None)  # the user's objectives and family
    caps_embedded: bool = opt_in(False)  # `max_patches` takes patches from embedded images too
    snapshots: tuple[int, ...] = opt_in(())
    seed: int

    strategy: str | None  # None: `editing` selects each word that it can with probability `rate`
    rate: float
    matched: bool
    pmi: PmiRecipe | None = opt_in(None)
    edited: bool = opt_in(False)
    editor: str | None = opt_in(None)
    # One of the family's own arms, and whether `stores` includes its section's `more_data`.
    variant: str | None = opt_in(None)
    more_data: bool = opt_in(False)
    # The next four describe a user's own strategy: its module's source, the modules that it
    # imports, and its arguments.
    code: str | None = opt_in(None)
    helpers: dict[str, str] | None = opt_in(None)
    keywords: tuple[str, ...] = opt_in(())
    strategy_options: dict[str, JsonValue] | None = opt_in(None)
    recipe_version: int = 1

    def as_stored(self, content: dict[str, Any]) -> dict[str, Any]:
        """Spell the run of a family's own arm as spec.json does, and as its name was hashed.

        That spelling leaves out what follows from the arm, and has a `DualTraining` as `settings`.
        """
        if not self.variant:
            return content
        unused = plain(PretrainSettings()).keys() - plain(DualTraining()).keys()
        settings = {key: value for key, value in content["settings"].items() if key not in unused}
        settings |= {key: getattr(self.settings, key) for key in ("image_lr_factor", "augment")}
        renamed = {"family_settings": "model", "features_version": "states_version"}
        stored = {
            renamed.get(key, key): value
            for key, value in content.items()
            if key not in ("family", "model", "images")
            and (value or key not in ("strategy", "matched"))
        }
        return stored | {"settings": settings, "editor": self.editor, "more_data": self.more_data}

    @model_validator(mode="before")
    @classmethod
    def _from_stored(cls, content: Any) -> Any:
        """Undo `as_stored`."""
        if not isinstance(content, dict) or not isinstance(content.get("variant"), str):
            return content
        family = family_of_arm(content["variant"], DEFAULT_FAMILY)
        try:
            settings: Any = from_plain(load_family(family).settings, content["model"])
            images = settings.images
        except (AttributeError, KeyError, TypeError):
            raise ValueError("not the settings of this family") from None
        return {"strategy": None, "matched": False, **content} | {
            "family": family,
            "model": ModelSettings(),
            "family_settings": content["model"],
            "images": images,
            "features_version": content.get("states_version"),
        }

    @property
    def arm(self) -> str:
        """The name of this run's entry in `grid.strategies`, without any variant."""
        name = "_".join(filter(None, (self.variant, self.strategy)))
        name += MATCHED_SUFFIX if self.matched else ""
        name += EDITED_SUFFIX if self.edited else ""
        return name + MORE_DATA_SUFFIX if self.more_data else name

    @property
    def scorer(self) -> Scorer:
        return "dual" if self.variant else "joint"

    @property
    def weights(self) -> dict[str, float]:
        """Each objective's weight in the loss, in the order in which they are computed."""
        if self.objectives:
            return nonzero_in_order(self.objectives)
        if self.variant:
            return self.dual_finetuning()[0]
        defaults = load_family(self.family).objectives
        return nonzero_in_order({**defaults, "alignment": self.settings.alignment_weight})

    @property
    def editing(self) -> Editing | None:
        """How a family's own arm edits words. It is None for the families that mask them."""
        if not self.variant:
            return None
        return Editing(self.rate, **load_family(self.family).arms[self.variant] or {})

    def cached_images(self, store: StoreRecipe, images: ImageSettings) -> CachedImages | None:
        if self.features_version and not images.backbone and store.source.kind == "captions":
            model = self._shipped_settings  # Its own image encoder is frozen.
            return StatesRecipe(store, model.image, model.depths, raw=model.raw_states)
        return super().cached_images(store, images)

    @property
    def edits(self) -> list[EditsRecipe]:
        return [EditsRecipe(store, self.editor) for store in self.stores] if self.editor else []

    def task_edits(self, store: StoreRecipe) -> EditsRecipe | None:
        editor = self.editor if self.variant and store.tagged else None
        return EditsRecipe(store, editor) if editor else None

    def dual_finetuning(self) -> tuple[dict[str, float], Editing | None]:
        if not self.variant:
            return super().dual_finetuning()
        pretrained_with = self.objectives or load_family(self.family).objectives
        on_text = [name for name in TEXT_OBJECTIVES if self.editor and name in pretrained_with]
        return dict.fromkeys(["contrastive", *on_text], 1.0), self.editing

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
        cached = [self.cached_images(store, self.images) for store in self.stores]
        return present(*self.stores, *cached, self.pmi, self.screen, *self.edits)


@dataclass(frozen=True)
class Imported(Parent):
    """Weights that `maskmill import` wrote, in the run folder `name`."""

    name: str
    weights_sha256: str

    @property
    def label(self) -> str:
        return self.name


AnyParent = Pretraining | Imported | Baseline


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

    parent: Annotated[AnyParent, Field(union_mode="left_to_right")]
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
    def kind(self) -> str:
        """The kind of task, such as "captions" for retrieval."""
        return "choices" if self.settings.wrong_captions else self.store.source.kind

    @property
    def used_scorer(self) -> Scorer:
        return self.scorer or self.parent.scorer

    @property
    def shuffled(self) -> bool:
        return isinstance(self.parent, Pretraining) and self.parent.shuffled

    @property
    def audit(self) -> AuditRecipe | None:
        """The check of choices or classes, and for leaks that the parent's screen did not cover."""
        screen = self.parent.screen if isinstance(self.parent, Pretraining) else None
        if self.store.source.generated or (screen and self.store in screen.parts()):
            screen = None
        task = None
        if self.kind in CHOOSING:  # Runs that differ only in how they train share one check.
            keys = ("splits", "train_splits", "prompts", "wrong_captions", "captions_per_image")
            task = FinetuneSettings(**{key: getattr(self.settings, key) for key in keys})
        return AuditRecipe(screen, self.store, task) if screen or task else None

    @property
    def label(self) -> str:
        how = "zero_shot" if self.seed is None else f"f{self.seed}"
        task = f"{self.store.label}_text_only" if self.settings.text_only else self.store.label
        step = "" if self.snapshot is None else f"_step{self.snapshot}"
        return f"{self.parent.label}-{task}{step}-{how}"

    def model_files(self) -> list[str]:
        return self.parent.model_files() if isinstance(self.parent, Baseline) else []

    def parts(self) -> list[Recipe]:
        images = self.parent.cached_images(self.store, self.images)
        edits = self.parent.task_edits(self.store)
        shortlister = self.rerank.by if self.rerank else None
        return present(self.parent, self.store, images, edits, self.audit, shortlister)
