"""What an arm of the grid stands for: a family, its objectives, and a strategy."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, cast

from pydantic import TypeAdapter, ValidationError

from maskmill.core.errors import suggest
from maskmill.core.plugins import Plugin, resolve, user_errors
from maskmill.core.settings import ImageMasking, ImageSettings, ModelSettings
from maskmill.masking.patches import IMAGE_STRATEGIES
from maskmill.masking.plugin import PluginStrategy
from maskmill.masking.strategies import NO_MLM, STRATEGIES
from maskmill.models.api import ABILITIES, MORE_DATA_SUFFIX, TEXT_OBJECTIVES, Family
from maskmill.models.families import DEFAULT_FAMILY, family_of_arm, load_family
from maskmill.models.shapes import size_faults
from maskmill.objectives.registry import Needs, needs_of, nonzero_in_order
from maskmill.study.arms import BASELINE_PREFIX, EDITED_SUFFIX, is_matched, split_arm, strategy_of
from maskmill.study.problems import (
    Place,
    Problems,
    caption_problems,
    snapshot_problems,
    training_problems,
)
from maskmill.study.schema import GridFilter, LoadedStudy, Study, settings_of
from maskmill.study.training import training_key_problems
from maskmill.study.variants import is_swept

CONTROL_ARM = "uniform"
# The keys of `pretrain` that a family which edits words in place of masking them does not have.
NOT_FOR_EDITING = (
    *("max_patches", "mlm_vocabulary", "corruption"),
    *("neighbour_negatives", "mlm_image", "final_rate"),
)


@dataclass(frozen=True)
class Experiment:
    """An arm, under the settings of one variant."""

    loaded: LoadedStudy
    arm: str
    variant: str = ""
    # A helper is an imported model, a baseline or a shortlister. It is no arm of the grid, and it
    # takes its family's default objectives.
    is_helper: bool = False

    @property
    def study(self) -> Study:
        """The study, with this variant's changes applied."""
        return self.loaded.variant(self.variant)

    @property
    def baseline(self) -> str | None:
        """The name in `grid.baselines`, if this stands for a public checkpoint."""
        name = self.variant.removeprefix(BASELINE_PREFIX)
        return name if name != self.variant else None

    @property
    def name(self) -> str:
        """The arm with its variant, such as uniform+no_image, or a baseline's name."""
        return self.baseline or (f"{self.arm}+{self.variant}" if self.variant else self.arm)

    @cached_property
    def family_name(self) -> str:
        is_imported = self.is_helper and not self.baseline
        return family_of_arm(self.arm, DEFAULT_FAMILY if is_imported else self.study.family)

    @property
    def family_source(self) -> str | Plugin:
        """The user's plug-in that defines the family, or a built-in family's name."""
        return self.loaded.plugins.get(self.family_name, self.family_name)

    @cached_property
    def family(self) -> Family:
        return load_family(self.family_source)

    @property
    def section(self) -> Any:
        """The study's section for this family, or None if the family or the study has none."""
        return getattr(self.study, self.family.section) if self.family.section else None

    def place(self, *keys: str) -> tuple[str, ...]:
        """Return the place of the keys that train this family: in `pretrain`, or in a task."""
        if not self.family.section:
            return keys
        return (
            (self.family.section, *keys) if keys == ("pretrain",) else (*keys, self.family.section)
        )

    @property
    def pretraining(self) -> Any:
        """The section that says how long and on what hardware this family is pretrained."""
        return (self.section or self.study).pretrain

    def finetuning(self, task: str) -> Any:
        """Return the section that says how this family is finetuned on a task, or None."""
        section = self.study.tasks[task]
        return getattr(section, self.family.section) if self.family.section else section

    @property
    def images(self) -> ImageSettings:
        """How images are prepared. With a backbone, the pixel settings must rename no run."""
        if self.section:
            return self.section.images
        images = self.study.images
        return ImageSettings(backbone=images.backbone) if images.backbone else images

    @property
    def has_frozen_images(self) -> bool:
        """Whether a frozen network encodes each image once, before training."""
        return bool(self.section.image.frozen if self.section else self.study.images.backbone)

    @property
    def data(self) -> tuple[str, ...]:
        """The names of the data sets that this arm is pretrained on."""
        has_more = self.arm in self.family.arms and self.arm.endswith(MORE_DATA_SUFFIX)
        return self.study.pretrain.data + (self.section.more_data if has_more else ())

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
    def masked_inputs(self) -> tuple[str, ...]:
        return () if self.is_helper else tuple(sorted(set(self.study.pretrain.masked_inputs)))

    @property
    def image_masking(self) -> ImageMasking | None:
        """Which patches are hidden from this arm, or None if none is."""
        masking = self.study.pretrain.image_masking
        return masking if masking and masking.rate and not self.is_helper else None

    @property
    def uses_masks(self) -> bool:
        return bool(self.masked_inputs) or any(self.needs(name).masks for name in self.objectives)

    @property
    def selects_words(self) -> bool:
        """Whether this arm selects words at all, and some objective reads them."""
        is_baseline = self.arm == NO_MLM or self.family.arms.get(self.arm, {}) is None
        return self.uses_masks and not is_baseline

    @property
    def needs_pmi(self) -> bool:
        """Whether this arm's strategy reads each token's PMI group."""
        builtin = STRATEGIES.get(strategy_of(self.arm))
        return self.strategy.needs_pmi if self.strategy else bool(builtin and builtin.needs_groups)

    @property
    def needs_editor(self) -> bool:
        """Whether this arm replaces words with the editor's."""
        edits = self.arm.endswith(EDITED_SUFFIX) or self.study.pretrain.corruption.edit > 0
        if self.family.arms:  # Its own losses on the text read edits, and `masked_inputs` do not.
            edits = not self.masked_inputs or any(n in self.objectives for n in TEXT_OBJECTIVES)
        edits |= any(self.needs(name).edits for name in self.objectives)
        return edits and self.selects_words

    def is_finetuned(self, task: str) -> bool:
        """Return whether this arm's model is trained on a task before it is scored."""
        if self.baseline:
            return False
        can_train = self.finetuning(task) and self.study.kind_of(task) not in ("contrasts", "clips")
        return bool(can_train and self.study.tasks[task].finetune)

    def scorer(self, task: str, finetuned: bool) -> Literal["joint", "dual"]:
        """Return how this arm's model is scored on a task, with or without finetuning."""
        section = self.study.tasks[task]
        if self.baseline:
            return "joint" if "fuse" in self.family.abilities else "dual"
        if "fuse" not in self.family.abilities or section.scorer == "dual":
            return "dual"
        needs_joint = section.scorer == "joint" or section.rerank or section.text_only
        return "dual" if self.trains_embeddings and not (finetuned or needs_joint) else "joint"

    @property
    def trains_embeddings(self) -> bool:
        return any("embed" in self.needs(name).abilities for name in self.objectives)

    @property
    def drops_patches(self) -> bool:
        """Whether an image can have more visible patches than `pretrain.max_patches` keeps."""
        most = self.study.images.most_patches
        masking = self.image_masking
        if masking and masking.strategy in IMAGE_STRATEGIES:
            most -= int(masking.rate * most)
        return self.study.pretrain.max_patches < most and self.family.image_form == "patches"

    @cached_property
    def kinds(self) -> set[str]:
        """The kinds of task that this arm's model can be scored on."""
        kinds = {"captions", "contrasts", "choices", "classes"}
        if "fuse" in self.family.abilities:
            kinds |= {"questions", "statements"}
        reads_pixels = self.family.image_form == "squares" or not self.study.images.backbone
        return kinds | {"clips"} if self.trains_embeddings and reads_pixels else kinds

    def takes(self, task: str) -> bool:
        """Return whether this arm's model can be scored on a task."""
        kind = self.study.kind_of(task)
        needs_training = kind in ("questions", "statements") or self.study.tasks[task].text_only
        if self.baseline and (needs_training or task not in kept_tasks(self.study)):
            return False
        return kind in self.kinds

    @property
    def model_settings(self) -> object:
        """An instance of the family's `settings`, from its section or from the study's `model`."""
        if self.section:
            return self.section.model
        kind = self.family.settings
        model = self.study.model
        if kind is ModelSettings:
            return settings_of(model, ModelSettings)
        offered = vars(settings_of(model, ModelSettings)) | model.options
        given = {field.name: offered[field.name] for field in fields(kind) if field.name in offered}
        with user_errors(self.family_name):
            return TypeAdapter(kind).validate_python(given, extra="forbid")


def grid_points(study: Study) -> Iterator[tuple[str, float, int, str, int]]:
    """Yield each (strategy, rate, pretraining seed, task, finetuning seed) to be run.

    The grid comes first, less `grid.exclude`, and then `grid.include`. A point may come twice.
    """
    grid = study.grid

    def combinations(cells: GridFilter) -> Iterator[dict[str, Any]]:
        axes = {
            "pretrain_seed": cells.pretrain_seed or grid.pretrain_seeds,
            "strategy": cells.strategy or grid.strategies,
            "rate": cells.rate or grid.rates,
            "task": cells.task or tuple(study.tasks),
            "finetune_seed": cells.finetune_seed or grid.finetune_seeds,
        }
        for values in itertools.product(*axes.values()):
            yield dict(zip(axes, values, strict=True))

    exclusions = [cells.model_dump(exclude_none=True) for cells in grid.exclude]

    def is_kept(point: dict[str, Any]) -> bool:
        arm, variant = split_arm(point["strategy"])
        if is_swept(variant):  # Excluding an arm excludes its whole sweep.
            point = point | {"strategy": arm}
        return not any(all(point[axis] in rule[axis] for axis in rule) for rule in exclusions)

    kept = filter(is_kept, combinations(GridFilter()))
    for point in itertools.chain(kept, *map(combinations, grid.include)):
        yield (
            point["strategy"],
            point["rate"],
            point["pretrain_seed"],
            point["task"],
            point["finetune_seed"],
        )


def kept_tasks(study: Study) -> list[str]:
    """Return the tasks for the models outside the grid: baselines, imported ones and the control.

    An entry of `grid.exclude` that names only tasks removes them, unless `grid.include` has them.
    """
    whole = [cells for cells in study.grid.exclude if cells == GridFilter(task=cells.task)]
    removed = {task for cells in whole for task in cells.task or ()}
    removed -= {task for cells in study.grid.include for task in cells.task or study.tasks}
    return [task for task in study.tasks if task not in removed]


def control_tasks(study: Study) -> list[str]:
    """Return the tasks of the shuffled control, which is scored on retrieval alone."""
    return [task for task in kept_tasks(study) if study.kind_of(task) == "captions"]


def experiments_of(study: LoadedStudy) -> list[Experiment]:
    """Return an experiment for each arm of the grid, and for the shuffled control."""
    names = list(study.grid.names)
    if study.grid.shuffled_control:
        names.append(CONTROL_ARM)
    return [Experiment(study, *split_arm(name)) for name in dict.fromkeys(names)]


def baselines_of(study: LoadedStudy) -> list[Experiment]:
    """Return an experiment for each of `grid.baselines`."""
    variants = (BASELINE_PREFIX + name for name in study.grid.baselines)
    return [Experiment(study, CONTROL_ARM, variant, is_helper=True) for variant in variants]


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


def _section_problems(experiment: Experiment) -> Problems:
    """Check how a family with a section of its own is trained, and on what data."""
    study = experiment.study
    section = experiment.section
    images = experiment.images
    trainings = {experiment.place("pretrain"): experiment.pretraining}
    trainings |= {experiment.place("tasks", n): experiment.finetuning(n) for n in study.tasks}
    for place, training in trainings.items():
        if not training:
            continue
        yield from training_problems(place, training, study)
        size = getattr(training, "size", None) or images.size
        if size != images.size:
            yield from size_faults(place, size, images.patch)
        if experiment.has_frozen_images and size != images.size:
            yield (*place, "size"), "a frozen image encoder keeps its image size. Remove `size`."
        if experiment.has_frozen_images and training.augment:
            message = "a frozen image encoder sees each image only once. Set `augment` to false."
            yield (*place, "augment"), message
    place = (str(experiment.family.section), "more_data")
    if experiment.arm.endswith(MORE_DATA_SUFFIX) and not section.more_data:
        yield place, "the grid has an arm with more data. Name that data here."
    yield from caption_problems(place, section.more_data, study)
    for n, name in enumerate(section.more_data):
        if name in study.pretrain.data:
            yield (*place, n), f"{name} is in pretrain.data already. Remove one."


def _family_problems(experiment: Experiment) -> Problems:
    family = experiment.family
    study = experiment.study
    if family.section and not experiment.section:
        user = "`rerank`" if experiment.is_helper else f"the arm {experiment.arm}"
        yield (family.section,), f"{user} needs this section. Extend a shipped study, or add it."
        return
    if family.section:
        yield from _section_problems(experiment)
    elif family.image_form == "squares" and study.images.backbone:
        yield ("images", "backbone"), f"{experiment.family_name} takes pixels. Set this to null."
    if not experiment.is_helper:
        steps = None if study.pretrain.flops else experiment.pretraining.steps
        yield from snapshot_problems(study, steps)
    if isinstance(experiment.family_source, Plugin) or experiment.family_name == "clip":
        yield from _settings_problems(experiment)
    if family.check:
        check = cast(Callable[..., Problems], resolve(family.check))
        yield from check(experiment.model_settings, study.images, study.text)


def variant_experiment_problems(study: LoadedStudy, variant: str) -> Problems:
    """Check the arms of one variant, or the plain arms if `variant` is ""."""
    experiments = [each for each in experiments_of(study) if each.variant == variant]
    tasks = study.variant(variant).tasks.values()
    helper_arms: list[str] = [task.rerank.by for task in tasks if task.rerank]
    if study.grid.imported and not variant:
        helper_arms.append(CONTROL_ARM)
    helpers = [Experiment(study, arm, variant, is_helper=True) for arm in helper_arms]
    if found := [each for arm in (*helpers, *experiments) for each in _family_problems(arm)]:
        yield from found  # The other checks read the family's settings.
        return
    for experiment in experiments:
        yield from list(_objective_problems(experiment)) or training_key_problems(experiment)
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
    for each in baselines_of(study):
        experiments.append(each)
        if not any(map(each.takes, study.tasks)):
            message = "no task can be scored without finetuning. Add one, such as retrieval."
            yield ("grid", "baselines", each.name), message
    for name in study.tasks:
        kind = study.kind_of(name)
        if experiments and not any(each.takes(name) for each in experiments):
            fix = "Add an arm whose model " + ABILITIES["embed" if kind == "clips" else "fuse"]
            example = "vilem" if kind == "clips" else "uniform in the family vilt"
            if all(each.baseline for each in experiments):
                fix, example = "A baseline is not finetuned. Add an arm that is", "uniform"
            yield (
                ("tasks", name, "data"),
                f"no model in the grid takes {kind}. {fix}, such as {example}.",
            )
    if any(task.text_only for each in experiments for task in each.study.tasks.values()):
        for arm, name in dict.fromkeys((point[0], point[3]) for point in grid_points(study)):
            experiment = Experiment(study, *split_arm(arm))
            is_scored = experiment.study.kind_of(name) in experiment.kinds
            fuses = "fuse" in experiment.family.abilities
            if is_scored and experiment.study.tasks[name].text_only and not fuses:
                fix = f"Leave this cell out with grid.exclude: [{{strategy: {arm}, task: {name}}}]"
                yield ("tasks", name, "text_only"), f"{arm} cannot do without images. {fix}."
