"""What planning asks of a family, and the parts of the answer that all families share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from maskmill.masking.strategies import STRATEGIES
from maskmill.planning.hardware import HardwareRequest
from maskmill.planning.recipes import (
    FinetuneRecipe,
    Imported,
    PmiRecipe,
    Pretraining,
    StoreRecipe,
    config_name,
)
from maskmill.plugins import resolve
from maskmill.settings import FinetuneSettings
from maskmill.study.experiments import Experiment
from maskmill.study.problems import TrainingSection
from maskmill.study.schema import Study, TaskSection, settings_of

if TYPE_CHECKING:
    from maskmill.planning.cost import Cost, Work

Stores = dict[str, StoreRecipe]  # by the study's names for them
P = TypeVar("P", bound=Pretraining)
# The settings that only one kind of task reads.
_OWN_SETTINGS = {"negatives": "captions", "min_answer_count": "questions"}


@dataclass(frozen=True)
class Cell:
    """A scored run, under the names that this study gives its arm, its variant and its task."""

    task: str
    recipe: FinetuneRecipe
    request: HardwareRequest
    experiment: Experiment

    @property
    def strategy(self) -> str:
        if isinstance(self.recipe.parent, Imported):
            return self.recipe.parent.name
        arm, variant = self.experiment.arm, self.experiment.variant
        return f"{arm}+{variant}" if variant else arm

    @property
    def config(self) -> str:
        parent = self.recipe.parent
        if isinstance(parent, Imported):
            return parent.config
        return "shuffled-" * parent.shuffled + config_name(self.strategy, parent.rate)


class Planner(Protocol):
    def pretraining(
        self, experiment: Experiment, stores: Stores, rate: float, seed: int
    ) -> Pretraining: ...

    def pretraining_request(self, study: Study) -> HardwareRequest: ...

    def cells(
        self,
        experiment: Experiment,
        stores: Stores,
        parent: Pretraining | Imported,
        task: str,
        seeds: list[int],
    ) -> list[Cell]:
        """Return the runs that score `parent` on one of the study's tasks."""

    def caveats(self, study: Study) -> list[str]:
        """Return what a reader of this family's scores must be told."""

    def work(self, run: Pretraining | FinetuneRecipe, cost: "Cost") -> "Work": ...


def planner_of(experiment: Experiment) -> Planner:
    return cast(Planner, resolve(experiment.family.planner))


def request_of(study: Study, stage: str, section: TrainingSection) -> HardwareRequest:
    devices = section.devices or study.compute.devices
    micro_batch = section.micro_batch or study.compute.micro_batch
    return HardwareRequest(stage, section.batch_size, devices, micro_batch)


def held_out(
    study: Study, stores: Stores, trained: Sequence[StoreRecipe]
) -> tuple[StoreRecipe, ...]:
    """Return the other data sets whose evaluation images pretraining must not see."""
    names = study.pretrain.keep_out
    if all(store.source.generated for store in trained):
        return ()
    listed = [
        stores[n] for n in ([t.data for t in study.tasks.values()] if names is None else names)
    ]
    others = {s.name: s for s in listed if s not in trained and not s.source.generated}
    return tuple(others[name] for name in sorted(others))


def completed(recipe: P, experiment: Experiment, weights: dict[str, float]) -> P:
    """Add what the recipe's strategy needs, its objectives, its plug-ins and its snapshots."""
    study, own = experiment.study, experiment.loaded.own.get(recipe.strategy or "")
    ours = STRATEGIES.get(recipe.strategy or "")
    if (own and own.needs_pmi) or (ours and ours.needs_groups):
        recipe = replace(recipe, pmi=PmiRecipe(recipe.stores, study.pmi))
    if own:
        options = {k: v for k, v in study.pretrain.strategy_options.items() if own.takes(k)}
        recipe = replace(
            recipe,
            code=own.code,
            helpers=own.helpers or None,
            keywords=own.keywords,
            strategy_options=options or None,
        )
    named = experiment.loaded.plugins
    if plugins := {n: named[n].hashed for n in (experiment.family_name, *weights) if n in named}:
        recipe = replace(recipe, plugins=plugins)
    if plugins or weights != recipe.weights:
        recipe = replace(recipe, objectives=weights)
    snapshots = () if experiment.is_helper else tuple(sorted(study.pretrain.snapshots))
    return replace(recipe, snapshots=snapshots)


def finetune_settings(task: TaskSection, store: StoreRecipe) -> FinetuneSettings:
    """Settings that this kind of task never reads are reset, so that they rename no run."""
    unread = {
        name: getattr(FinetuneSettings, name)
        for name, kind in _OWN_SETTINGS.items()
        if kind != store.source.kind
    }
    train_splits = tuple(sorted(task.train_splits or store.source.train_splits))
    settings = settings_of(task, FinetuneSettings)
    return replace(settings, train_splits=train_splits, splits=tuple(sorted(task.splits)), **unread)


def scoring_only(settings: FinetuneSettings) -> FinetuneSettings:
    kept = ("splits", "captions_per_image", "text_only")
    return FinetuneSettings(**{key: getattr(settings, key) for key in kept})
