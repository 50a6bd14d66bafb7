"""The interface of a family's planner, and the functions that all planners share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from maskmill.core.plugin_inputs import with_option_files
from maskmill.core.settings import FinetuneSettings
from maskmill.study.experiments import Experiment
from maskmill.study.hardware import HardwareRequest
from maskmill.study.problems import TrainingSection
from maskmill.study.recipes.caches import PmiRecipe, StoreRecipe
from maskmill.study.recipes.runs import FinetuneRecipe, Imported, Pretraining, config_name
from maskmill.study.schema import Study, TaskSection, settings_of

Stores = dict[str, StoreRecipe]  # by the study's names for them
P = TypeVar("P", bound=Pretraining)
# The settings that only one kind of task reads.
_TASK_KIND_BY_SETTING = {"negatives": "captions", "min_answer_count": "questions"}


@dataclass(frozen=True)
class Cell:
    """A scored run, under the names that this study gives its arm, its variant and its task."""

    task: str
    recipe: FinetuneRecipe
    request: HardwareRequest
    experiment: Experiment

    @property
    def strategy(self) -> str:
        """The arm as the results list it, such as uniform+no_image."""
        if isinstance(self.recipe.parent, Imported):
            return self.recipe.parent.name
        return self.experiment.name

    @property
    def config(self) -> str:
        """The arm and its rate as a file name, such as uniform-0.6."""
        parent = self.recipe.parent
        if isinstance(parent, Imported):
            return parent.config
        name = config_name(self.strategy, parent.rate)
        return f"shuffled-{name}" if parent.shuffled else name


class Planner(Protocol):
    """Turns a study's settings into the recipes of one family of models."""

    def pretraining(
        self, experiment: Experiment, stores: Stores, rate: float, seed: int
    ) -> Pretraining:
        """Return the pretraining run of an arm at one masking rate and seed."""

    def pretraining_request(self, study: Study) -> HardwareRequest:
        """Return the hardware that the study asks for each pretraining run."""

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


def request_of(study: Study, stage: str, section: TrainingSection) -> HardwareRequest:
    """Return the hardware that a section asks for, with the study's `compute` as the default."""
    devices = section.devices or study.compute.devices
    micro_batch = section.micro_batch or study.compute.micro_batch
    return HardwareRequest(stage, section.batch_size, devices, micro_batch)


def held_out(
    study: Study, stores: Stores, trained: Sequence[StoreRecipe]
) -> tuple[StoreRecipe, ...]:
    """Return the other data sets whose evaluation images pretraining must not see."""
    if all(store.source.generated for store in trained):
        return ()
    names = study.pretrain.keep_out
    if names is None:
        names = tuple(task.data for task in study.tasks.values())
    listed = [stores[name] for name in names]
    others = {
        store.name: store for store in listed if store not in trained and not store.source.generated
    }
    return tuple(others[name] for name in sorted(others))


def completed(recipe: P, experiment: Experiment, weights: dict[str, float]) -> P:
    """Add what all families' recipes share: the PMI table, user code, objectives and snapshots.

    `weights` has each objective's weight in the loss.
    """
    study = experiment.study
    own = experiment.loaded.own.get(recipe.strategy or "")
    if experiment.selects_words and experiment.needs_pmi:
        recipe = replace(recipe, pmi=PmiRecipe(recipe.stores, study.pmi))
    if own:
        given = study.pretrain.strategy_options
        options = {key: value for key, value in given.items() if own.takes(key)}
        recipe = replace(
            recipe,
            code=own.code,
            helpers=with_option_files(own, options.values()).helpers or None,
            keywords=own.keywords,
            strategy_options=options or None,
        )
    loaded = experiment.loaded.plugins
    plugins = {name: loaded[name].hashed for name in weights if name in loaded}
    if family := loaded.get(experiment.family_name):
        plugins[family.name] = with_option_files(family, study.model.options.values()).hashed
    if plugins:
        recipe = replace(recipe, plugins=plugins)
    if plugins or weights != recipe.weights:
        recipe = replace(recipe, objectives=weights)
    snapshots = () if experiment.is_helper else tuple(sorted(study.pretrain.snapshots))
    return replace(recipe, snapshots=snapshots)


def finetune_settings(task: TaskSection, store: StoreRecipe) -> FinetuneSettings:
    """Return a task's settings as a recipe holds them.

    Settings that this kind of task never reads are reset, so that changing them renames no run.
    """
    unread = {
        name: getattr(FinetuneSettings, name)
        for name, kind in _TASK_KIND_BY_SETTING.items()
        if kind != store.source.kind
    }
    train_splits = tuple(sorted(task.train_splits or store.source.train_splits))
    settings = settings_of(task, FinetuneSettings)
    return replace(settings, train_splits=train_splits, splits=tuple(sorted(task.splits)), **unread)


def scoring_only(settings: FinetuneSettings) -> FinetuneSettings:
    """Reset the settings that only training reads, for a run that is not finetuned."""
    kept = ("splits", "captions_per_image", "text_only")
    return FinetuneSettings(**{key: getattr(settings, key) for key in kept})
