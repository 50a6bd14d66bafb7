"""What an arm of the grid stands for: a family, its objectives, and a strategy."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import cast

from pydantic import TypeAdapter, ValidationError

from maskmill.data.sources import SOURCES
from maskmill.errors import suggest
from maskmill.masking.plugin import PluginStrategy
from maskmill.models.api import ABILITIES, Family
from maskmill.models.families import DEFAULT_FAMILY, family_of_arm, load_family
from maskmill.objectives.registry import Needs, in_order, needs_of
from maskmill.plugins import Plugin, resolve, user_errors
from maskmill.settings import ModelSettings, PretrainSettings
from maskmill.study.arms import split_arm, strategy_of
from maskmill.study.problems import Place, Problems, snapshot_problems
from maskmill.study.schema import LoadedStudy, Study, settings_of

CONTROL_ARM = "uniform"


@dataclass(frozen=True)
class Experiment:
    """An arm, under the settings of one variant."""

    loaded: LoadedStudy
    arm: str
    variant: str = ""
    # It is not the grid's, and takes its family's defaults: an imported model, or a shortlister.
    is_helper: bool = False

    @property
    def study(self) -> Study:
        return self.loaded.variant(self.variant)

    @cached_property
    def family_name(self) -> str:
        return family_of_arm(self.arm, DEFAULT_FAMILY if self.is_helper else self.study.family)

    @property
    def family_source(self) -> str | Plugin:
        return self.loaded.plugins.get(self.family_name, self.family_name)

    @cached_property
    def family(self) -> Family:
        return load_family(self.family_source)

    @property
    def strategy(self) -> PluginStrategy | None:
        """The user's own, if this arm names one."""
        return self.loaded.own.get(strategy_of(self.arm))

    @cached_property
    def objectives(self) -> dict[str, float]:
        """The study's weights, laid over the family's."""
        pretrain, weights = self.study.pretrain, dict(self.family.objectives)
        if self.is_helper:
            return in_order(weights)
        if (
            "alignment" in weights
            and pretrain.alignment_weight != PretrainSettings.alignment_weight
        ):
            weights["alignment"] = pretrain.alignment_weight
        return in_order(weights | pretrain.objectives)

    def needs(self, objective: str) -> Needs:
        needs = needs_of(objective, self.loaded.plugins)
        if objective in self.family.own_objectives:
            return replace(needs, abilities=self.family.abilities)
        return needs

    @property
    def uses_masks(self) -> bool:
        return any(self.needs(name).masks for name in self.objectives)

    @property
    def trains_embeddings(self) -> bool:
        return any("embed" in self.needs(name).abilities for name in self.objectives)

    @cached_property
    def kinds(self) -> set[str]:
        """The kinds of task that this arm's model can be scored on."""
        kinds = {"captions", "contrasts"}
        if "fuse" in self.family.abilities:
            kinds |= {"questions", "statements"}
        reads_pixels = self.family.image_form == "squares" or not self.study.images.backbone
        return kinds | {"clips"} if self.trains_embeddings and reads_pixels else kinds

    @property
    def model_settings(self) -> object:
        """An instance of the family's `settings`, from the study's `model` and `model.options`."""
        kind, model = self.family.settings, self.study.model
        if kind is ModelSettings:
            return settings_of(model, ModelSettings)
        shared = vars(settings_of(model, ModelSettings))
        given = {
            f.name: (shared | model.options)[f.name]
            for f in fields(kind)
            if f.name in shared | model.options
        }
        with user_errors(self.family_name):
            return TypeAdapter(kind).validate_python(given, extra="forbid")


def experiments_of(study: LoadedStudy) -> list[Experiment]:
    """Return those of the grid's arms, and the control's."""
    names = [*study.grid.names, *[CONTROL_ARM] * study.grid.shuffled_control]
    return [Experiment(study, *split_arm(name)) for name in dict.fromkeys(names)]


def _objective_problems(experiment: Experiment) -> Problems:
    family, study = experiment.family, experiment.study
    if not experiment.objectives:
        yield ("pretrain", "objectives"), "every objective is off. Give one a weight."
    for name in experiment.objectives:
        if lacking := sorted(experiment.needs(name).abilities - family.abilities):
            place: Place = ("pretrain", "objectives", name)
            fix = "Give it the weight 0, or set it in a variant for the arms that can take it"
            if name in family.objectives:
                fix = "Take it out of that family's `objectives`, or give the model what it needs"
            yield (
                place if name in study.pretrain.objectives else ("family",),
                f"{name} needs a model that {ABILITIES[lacking[0]]}, and the family "
                f"{experiment.family_name} does not. {fix}.",
            )


def _settings_problems(experiment: Experiment) -> Problems:
    known = [field.name for field in fields(experiment.family.settings)]
    for name in experiment.study.model.options:
        if name not in known or experiment.family.settings is ModelSettings:
            valid = [] if experiment.family.settings is ModelSettings else known
            told = f"{experiment.family_name} has no such option. {suggest(name, valid)}"
            yield ("model", "options", name), told
    try:
        _ = experiment.model_settings
    except ValidationError as failure:
        for error in failure.errors():
            is_unknown = error["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            told = "there is no such option. Check its name" if is_unknown else error["msg"]
            yield ("model", "options", *error["loc"]), f"for {experiment.family_name}: {told}."


def _family_problems(experiments: list[Experiment], helpers: list[Experiment]) -> Problems:
    by_family = {each.family_name: each for each in (*helpers, *experiments)}
    for name, experiment in by_family.items():
        arms = [each.arm for each in experiments if each.family_name == name]
        family, study = experiment.family, experiment.study
        if family.check:
            yield from cast(Callable[[Study, list[str]], Problems], resolve(family.check))(
                study, arms
            )
        if arms and family.planner == Family.planner:
            yield from snapshot_problems(study, study.pretrain.steps)
        if isinstance(experiment.family_source, Plugin):
            yield from _settings_problems(experiment)
            if family.image_form == "squares" and study.images.backbone:
                yield ("images", "backbone"), f"{name} takes pixels. Set this to null."


def variant_experiment_problems(study: LoadedStudy, variant: str) -> Problems:
    """Check the arms of one variant, or with "" the plain ones, at their places in the study."""
    experiments = [each for each in experiments_of(study) if each.variant == variant]
    tasks = study.variant(variant).tasks.values()
    helping: list[str] = [task.rerank.by for task in tasks if task.rerank]
    helping += [CONTROL_ARM] if study.grid.imported and not variant else []
    helpers = [Experiment(study, arm, variant, is_helper=True) for arm in helping]
    yield from _family_problems(experiments, helpers)
    for experiment in experiments:
        yield from _objective_problems(experiment)
        given, strategy = experiment.study.pretrain.strategy_options, experiment.strategy
        for name in (name for name in (strategy.required if strategy else ()) if name not in given):
            told = f"{strategy} needs `{name}`. Set it in pretrain.strategy_options."
            yield ("grid", "strategies"), told
    strategies = list(study.own.values())
    for name in study.variant(variant).pretrain.strategy_options:
        if strategies and not any(strategy.takes(name) for strategy in strategies):
            hint = suggest(name, dict.fromkeys(o for each in strategies for o in each.options))
            yield ("pretrain", "strategy_options", name), f"no strategy takes this. {hint}"


def task_problems(study: LoadedStudy) -> Problems:
    experiments = experiments_of(study)
    if study.grid.imported:
        experiments.append(Experiment(study, CONTROL_ARM, is_helper=True))
    for name, task in study.tasks.items():
        kind = SOURCES[study.datasets[task.data].source].kind
        if experiments and not any(kind in each.kinds for each in experiments):
            fix = "Add an arm whose model " + ABILITIES["embed" if kind == "clips" else "fuse"]
            example = "vilem" if kind == "clips" else "uniform in the family vilt"
            yield (
                ("tasks", name, "data"),
                f"no model in the grid takes {kind}. {fix}, such as {example}.",
            )
