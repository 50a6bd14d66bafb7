"""What an arm of the grid stands for: a family, its objectives, and a strategy."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import cast

from pydantic import TypeAdapter, ValidationError

from maskmill.data.sources import SOURCES
from maskmill.errors import suggest
from maskmill.masking.plugin import PluginStrategy
from maskmill.masking.strategies import STRATEGIES
from maskmill.models.api import ABILITIES, Family
from maskmill.models.families import DEFAULT_FAMILY, family_of_arm, load_family
from maskmill.objectives.registry import Needs, needs_of, nonzero_in_order
from maskmill.plugins import Plugin, resolve, user_errors
from maskmill.settings import ModelSettings
from maskmill.study.arms import is_matched, split_arm, strategy_of
from maskmill.study.problems import Place, Problems, snapshot_problems
from maskmill.study.schema import LoadedStudy, Study, settings_of

CONTROL_ARM = "uniform"


@dataclass(frozen=True)
class Experiment:
    """An arm, under the settings of one variant."""

    loaded: LoadedStudy
    arm: str
    variant: str = ""
    # A helper is an imported model or a shortlister. It is no arm of the grid, and it takes its
    # family's default objectives.
    is_helper: bool = False

    @property
    def study(self) -> Study:
        """The study, with this variant's changes applied."""
        return self.loaded.variant(self.variant)

    @cached_property
    def family_name(self) -> str:
        return family_of_arm(self.arm, DEFAULT_FAMILY if self.is_helper else self.study.family)

    @property
    def family_source(self) -> str | Plugin:
        """The user's plug-in that defines the family, or a built-in family's name."""
        return self.loaded.plugins.get(self.family_name, self.family_name)

    @cached_property
    def family(self) -> Family:
        return load_family(self.family_source)

    @property
    def strategy(self) -> PluginStrategy | None:
        """The user's own strategy, if this arm names one."""
        return self.loaded.own.get(strategy_of(self.arm))

    @property
    def can_overshoot(self) -> bool:
        """Whether `pretrain.literal_rates` lets this arm mask more than the rate."""
        builtin = STRATEGIES.get(strategy_of(self.arm))
        return bool(builtin and builtin.overshoots) and not is_matched(self.arm)

    @property
    def matched(self) -> bool:
        """Whether this arm takes the rate-matched form of its strategy."""
        if self.can_overshoot:
            return not self.study.pretrain.literal_rates
        return is_matched(self.arm)

    @cached_property
    def objectives(self) -> dict[str, float]:
        """Each objective's weight: the family's default, unless the study sets another."""
        weights = dict(self.family.objectives)
        if self.is_helper:
            return nonzero_in_order(weights)
        pretrain = self.study.pretrain
        if pretrain.alignment_weight is not None and "alignment" in weights:
            weights["alignment"] = pretrain.alignment_weight
        return nonzero_in_order(weights | pretrain.objectives)

    def needs(self, objective: str) -> Needs:
        """Return what an objective needs from the model and from the batch."""
        needs = needs_of(objective, self.loaded.plugins)
        if objective in self.family.objective_overrides:
            return replace(needs, abilities=self.family.abilities)
        return needs

    @property
    def uses_masks(self) -> bool:
        return any(self.needs(name).masks for name in self.objectives)

    @property
    def trains_embeddings(self) -> bool:
        return any("embed" in self.needs(name).abilities for name in self.objectives)

    @property
    def drops_patches(self) -> bool:
        """Whether an image can have more patches than `pretrain.max_patches` keeps."""
        is_capped = self.study.pretrain.max_patches < self.study.images.most_patches
        return is_capped and self.family.image_form == "patches"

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
        kind = self.family.settings
        model = self.study.model
        if kind is ModelSettings:
            return settings_of(model, ModelSettings)
        offered = vars(settings_of(model, ModelSettings)) | model.options
        given = {field.name: offered[field.name] for field in fields(kind) if field.name in offered}
        with user_errors(self.family_name):
            return TypeAdapter(kind).validate_python(given, extra="forbid")


def experiments_of(study: LoadedStudy) -> list[Experiment]:
    """Return an experiment for each arm of the grid, and for the shuffled control."""
    names = list(study.grid.names)
    if study.grid.shuffled_control:
        names.append(CONTROL_ARM)
    return [Experiment(study, *split_arm(name)) for name in dict.fromkeys(names)]


def _objective_problems(experiment: Experiment) -> Problems:
    family = experiment.family
    study = experiment.study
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
            message = f"{experiment.family_name} has no such option. {suggest(name, valid)}"
            yield ("model", "options", name), message
    try:
        _ = experiment.model_settings
    except ValidationError as failure:
        for error in failure.errors():
            is_unknown = error["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            message = "there is no such option. Check its name" if is_unknown else error["msg"]
            yield ("model", "options", *error["loc"]), f"for {experiment.family_name}: {message}."


def _family_problems(experiments: list[Experiment], helpers: list[Experiment]) -> Problems:
    by_family = {each.family_name: each for each in (*helpers, *experiments)}
    for name, experiment in by_family.items():
        arms = [each.arm for each in experiments if each.family_name == name]
        family = experiment.family
        study = experiment.study
        if family.check:
            check = cast(Callable[[Study, list[str]], Problems], resolve(family.check))
            yield from check(study, arms)
        if arms and family.planner == Family.planner:
            yield from snapshot_problems(study, study.pretrain.steps)
        if isinstance(experiment.family_source, Plugin):
            yield from _settings_problems(experiment)
            if family.image_form == "squares" and study.images.backbone:
                yield ("images", "backbone"), f"{name} takes pixels. Set this to null."


def variant_experiment_problems(study: LoadedStudy, variant: str) -> Problems:
    """Check the arms of one variant, or the plain arms if `variant` is ""."""
    experiments = [each for each in experiments_of(study) if each.variant == variant]
    tasks = study.variant(variant).tasks.values()
    helper_arms: list[str] = [task.rerank.by for task in tasks if task.rerank]
    if study.grid.imported and not variant:
        helper_arms.append(CONTROL_ARM)
    helpers = [Experiment(study, arm, variant, is_helper=True) for arm in helper_arms]
    yield from _family_problems(experiments, helpers)
    for experiment in experiments:
        yield from _objective_problems(experiment)
        strategy = experiment.strategy
        if not strategy:
            continue
        for name in strategy.required:
            if name not in experiment.study.pretrain.strategy_options:
                message = f"{strategy} needs `{name}`. Set it in pretrain.strategy_options."
                yield ("grid", "strategies"), message
    strategies = list(study.own.values())
    for name in study.variant(variant).pretrain.strategy_options:
        if strategies and not any(strategy.takes(name) for strategy in strategies):
            hint = suggest(name, dict.fromkeys(o for each in strategies for o in each.options))
            yield ("pretrain", "strategy_options", name), f"no strategy takes this. {hint}"


def task_problems(study: LoadedStudy) -> Problems:
    """Check that each task can be scored by at least one model of the grid."""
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
