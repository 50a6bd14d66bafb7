"""Which keys of a study have no effect on an arm, and why. Such a key is refused.

tests/study/test_effects.py holds these rules to what training really does, key by key.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from maskmill.core.settings import CorruptionSettings, ModelSettings, TrainSettings
from maskmill.data.sources import SOURCES
from maskmill.data.sources.base import CHOOSING
from maskmill.masking.strategies import NO_MLM
from maskmill.models.api import TEXT_OBJECTIVES
from maskmill.study.arms import EDITED_SUFFIX, split_arm
from maskmill.study.experiments import (
    CONTROL_ARM,
    NOT_FOR_EDITING,
    Experiment,
    baselines_of,
    control_tasks,
    grid_points,
    kept_tasks,
)
from maskmill.study.problems import Place, Problems
from maskmill.study.rounds import tuned_task
from maskmill.study.schema import LoadedStudy, Study, TaskSection
from maskmill.study.training import unread_training_keys
from maskmill.study.variants import SECTIONS, Variant, is_swept

# Each rule yields, for an arm, the dotted keys that it does not read, with the reason. A key stands
# for all the keys below it too.
Unread = Iterator[tuple[tuple[str, ...], str]]

_FIX = "Remove it. To keep the names of finished runs, move it to a file that this one extends."
_TRAINING = (*(each.name for each in fields(TrainSettings)), "devices", "micro_batch")
_FINETUNING = (*_TRAINING, "head_lr_factor", "augment", "negatives", "min_answer_count")


def _under(section: str, *keys: str) -> tuple[str, ...]:
    return tuple(f"{section}.{key}" for key in keys)


def _length(section: str, settings: TrainSettings, flops: float | None = None) -> Unread:
    if flops:
        yield _under(section, "steps", "epochs"), "`pretrain.flops` sets the length of training"
    elif settings.steps is not None:
        yield (f"{section}.epochs",), "`steps` sets the length of training"


def _masking(arm: Experiment) -> Unread:
    """The keys that concern which words are selected, in any family."""
    study = arm.study
    own = arm.strategy if arm.selects_words else None
    if not (arm.selects_words and arm.can_overshoot):
        yield ("pretrain.literal_rates",), "only `span` and `noun_verb` can overshoot the rate"
    if not (arm.selects_words and arm.needs_pmi):
        yield ("pmi",), "no strategy reads a PMI table"
    for name in study.pretrain.strategy_options:
        if not (own and own.takes(name)):
            yield (f"pretrain.strategy_options.{name}",), "no strategy that is used takes it"
    if not arm.needs_editor:
        yield ("editor",), "no word is edited"
    if all(SOURCES[study.datasets[name].source].generated for name in study.pretrain.data):
        yield ("pretrain.keep_out",), "no generated scene is in two data sets"
    if arm.arm in arm.family.arms or arm.is_helper:
        yield ("family",), "these arms have a family of their own"
    if "alignment" in study.pretrain.objectives:
        yield ("pretrain.alignment_weight",), "pretrain.objectives.alignment overrides it"
    if "alignment" not in arm.family.objectives:
        yield ("pretrain.alignment_weight",), "this family has no such loss by default"
    if not arm.selects_words:
        keys = _under("pretrain", "objectives.mlm", "objectives.edit_detection")
        turned_on = tuple(key for key in keys if study.pretrain.objectives.get(key.split(".")[2]))
        yield (*turned_on, "pretrain.final_rate"), "no word is selected"


def _vilem_pretraining(arm: Experiment) -> Unread:
    vilem = arm.study.vilem
    assert vilem is not None
    yield ("model", "images"), "ViLEM takes its model and its images from `vilem`"
    yield (
        _under("pretrain", *_TRAINING, "augment", "image_lr_factor"),
        "ViLEM is trained as `vilem.pretrain` says",
    )
    yield _under("pretrain", *NOT_FOR_EDITING), "ViLEM has no such setting"
    yield from _length("vilem.pretrain", vilem.pretrain, arm.study.pretrain.flops)
    if vilem.image.frozen:
        yield ("vilem.pretrain.image_lr_factor",), "the image encoder is frozen"
    if not arm.selects_words:
        keys = _under("vilem", "fusion_layers", "fusion_blocks", "raw_states")
        yield keys, "the fusion layers serve only to find edited words"
    if "contrastive" not in arm.objectives and not any(t.vilem for t in arm.study.tasks.values()):
        yield _under("vilem", "queue", "distillation"), "the contrastive loss is off"
    if not arm.arm.endswith("_more_data"):
        yield ("vilem.more_data",), "no arm ends in _more_data"


def _standard_pretraining(arm: Experiment) -> Unread:
    study = arm.study
    family = arm.family
    losses = set(arm.objectives)
    has_mlm = "mlm" in losses and arm.selects_words
    # Any other loss on pairs, such as a user's, may read all that a step offers.
    has_own = any(arm.needs(name).masks for name in losses - {*TEXT_OBJECTIVES})
    yield ("vilem",), "no arm is ViLEM's"
    yield from _length("pretrain", study.pretrain, study.pretrain.flops)
    if arm.family_name != "clip":
        yield ("pretrain.image_lr_factor",), "only a CLIP or a SigLIP has an image tower"
    if family.image_form != "squares":
        yield _under("images", "crop", "resample"), "this family takes patches, and no squares"
    if family.settings is ModelSettings:
        yield ("model.options",), "only a family of your own, with its own settings, has options"
    else:
        taken = {each.name for each in fields(family.settings)} - set(study.model.options)
        others = (each.name for each in fields(ModelSettings) if each.name not in taken)
        yield _under("model", *others), f"{arm.family_name} does not take it from there"
    if study.images.backbone:
        yield (
            _under("images", "size", "patch", "fast_resize", "divisor"),
            "a backbone makes the patches",
        )
    if family.image_form == "squares":
        yield (
            ("images.fast_resize", "images.divisor", "pretrain.max_patches"),
            "a square is kept whole",
        )
    elif not arm.drops_patches:
        most = f"{study.images.most_patches} patches"
        most += ", of which image masking leaves fewer" if arm.image_masking else ""
        yield ("pretrain.max_patches",), f"no image has more than {most}"
    if not (has_own or losses & {"itm", "alignment"}):
        yield ("pretrain.neighbour_negatives",), "no loss is shown a wrong image"
    if not has_mlm:
        yield _under("pretrain", "mlm_image", "mlm_vocabulary"), "MLM is not trained"
    if not (has_mlm or ((has_own or arm.masked_inputs) and arm.selects_words)):
        yield ("pretrain.corruption",), "no loss reads a masked caption"
    if (
        arm.arm.endswith(EDITED_SUFFIX)
        and study.pretrain.corruption.keep == CorruptionSettings.keep
    ):
        yield ("pretrain.corruption",), "an _edited arm edits all that it does not keep"


def _task(arm: Experiment, name: str, task: TaskSection) -> Unread:
    at = f"tasks.{name}"
    kind = arm.study.kind_of(name)
    is_finetuned = arm.is_finetuned(name)
    scorer = arm.scorer(name, is_finetuned)
    if not is_finetuned:
        why = "this task is not finetuned"
        if task.finetune and kind == "captions":
            why = f"ViLEM is finetuned only as a section {at}.vilem says"
        if task.finetune and kind in CHOOSING:
            why = "ViLEM is finetuned only for retrieval"
        if arm.baseline:
            why = "a baseline is scored as it is"
        if task.finetune and kind in CHOOSING:
            yield (f"{at}.finetune",), why
        yield _under(at, *_FINETUNING, "train_splits", "vilem"), why
    if task.scorer not in ("auto", scorer):
        yield (f"{at}.scorer",), f"this model can be scored only with `{scorer}`"
    if scorer == "dual":
        yield (f"{at}.rerank",), "only a model that fuses can rerank"
    if arm.baseline:
        yield (f"{at}.rerank",), "a baseline scores all pairs"
    if arm.section:
        yield _under(at, *_FINETUNING), f"ViLEM is finetuned as {at}.vilem says"
        if task.vilem:
            yield from _length(f"{at}.vilem", task.vilem)
        if arm.study.vilem and arm.study.vilem.image.frozen:
            yield (f"{at}.vilem.image_lr_factor",), "the image encoder is frozen"
        return
    yield (f"{at}.vilem",), "no arm is ViLEM's"
    yield from _length(at, task)
    if scorer == "dual":
        yield _under(at, "negatives", "head_lr_factor"), "embeddings are finetuned without a head"
    if kind not in ("captions", *CHOOSING):
        yield (f"{at}.negatives",), "it is for retrieval, choices and classes"
    if kind != "questions":
        yield (f"{at}.min_answer_count",), "it is for questions"
    if task.text_only:
        yield (f"{at}.augment",), "this task has no images"


@dataclass(frozen=True)
class _Use:
    """An arm, and the tasks on which the grid or the search scores it."""

    arm: Experiment
    tasks: frozenset[str]
    is_imported: bool = False

    def unread(self) -> Unread:
        arm = self.arm
        for name, task in arm.study.tasks.items():
            if name in self.tasks:
                yield from _task(arm, name, task)
            else:
                yield (f"tasks.{name}",), "the grid scores no model on this task"
        if arm.baseline:
            yield tuple({*SECTIONS} - {"datasets", "tasks", "text"}), "a baseline is not trained"
            yield _under("text", "tokenizer", "max_tokens"), "a baseline has its own tokenizer"
            return
        if self.is_imported:
            yield ("pretrain", "pmi", "editor", "vilem", "family"), "nothing is pretrained"
            yield (
                _under("model", "init", "text_init", "checkpoint", "options"),
                "the model is imported",
            )
            return
        if arm.is_helper:
            keys = _under("pretrain", "objectives", "alignment_weight", "snapshots")
            keys += _under("pretrain", "image_masking", "masked_inputs")
            yield keys, "a shortlister is trained with its family's defaults"
        yield from _masking(arm)
        yield from unread_training_keys(arm)
        yield from (_vilem_pretraining if arm.section else _standard_pretraining)(arm)


def _uses(study: LoadedStudy) -> list[_Use]:
    """Return every arm that is run, with the control, the shortlisters and the imported models."""
    searched = [tuned_task(study)] if study.tune and study.tune.over else []
    tasks_of: dict[str, set[str]] = {}
    for name, _, _, task, _ in grid_points(study):
        tasks_of.setdefault(name, set()).update([task, *searched])
    if study.grid.shuffled_control:
        tasks_of.setdefault(CONTROL_ARM, set()).update(control_tasks(study))
    uses = []
    for name, tasks in tasks_of.items():
        arm = Experiment(study, *split_arm(name))
        uses.append(_Use(arm, frozenset(t for t in tasks if arm.study.kind_of(t) in arm.kinds)))
    if study.grid.imported:
        imported = Experiment(study, CONTROL_ARM, is_helper=True)
        uses.append(_Use(imported, frozenset([*kept_tasks(study), *searched]), True))
    for use in list(uses):
        for name in use.tasks:
            if rerank := use.arm.study.tasks[name].rerank:
                by = Experiment(study, rerank.by, use.arm.variant, is_helper=True)
                uses.append(_Use(by, frozenset([name])))
    return uses + [
        _Use(arm, frozenset(filter(arm.takes, study.tasks))) for arm in baselines_of(study)
    ]


def _leaves(values: Any, place: Place = ()) -> Iterator[Place]:
    """Yield the place of each value in nested mappings, other than null."""
    if isinstance(values, dict) and values:
        for key, value in values.items():
            yield from _leaves(value, (*place, key))
    elif values is not None and values != {}:
        yield place


def _is_default(study: Study, place: Place) -> bool:
    """Return whether the key at `place` has the value that the schema gives it."""
    if place[:2] == ("pretrain", "objectives"):
        return not study.pretrain.objectives[str(place[2])]  # A loss may always be turned off.
    section: Any = study
    for step in map(str, place):
        if isinstance(section, dict):
            section, default = section.get(step), None
        elif isinstance(section, BaseModel):
            section, default = getattr(section, step), type(section).model_fields[step].default
        elif is_dataclass(section):
            section, default = getattr(section, step), getattr(type(section), step, None)
        else:  # A later file or variant has removed the section.
            return True
    return section == default or section == ()


def _covers(key: str, place: Place) -> bool:
    return (".".join(map(str, place)) + ".").startswith(key + ".")


def _problems(
    values: dict[str, Any], uses: list[_Use], replaced: dict[str, list[Place]]
) -> Problems:
    """Yield each key among `values` that none of `uses` reads.

    replaced: by variant, the places that it sets to other values.
    """
    unread = [[(key, why) for keys, why in use.unread() for key in keys] for use in uses]
    for place in _leaves({key: values[key] for key in SECTIONS if key in values}):
        found = []
        for use, keys in zip(uses, unread, strict=True):
            dotted = ".".join(map(str, place))
            if place in replaced.get(use.arm.variant, ()):
                found.append((dotted, "every arm's variant sets it again"))
            elif not _is_default(use.arm.study, place):
                found.append(next((each for each in keys if _covers(each[0], place)), ("", "")))
        if found and all(why for _, why in found):
            # The message names a whole section if no arm reads any of it.
            key = max((key for key, _ in found), key=len)
            named = next(place[:n] for n in range(1, 1 + len(place)) if _covers(key, place[:n]))
            reasons = "; or ".join(dict.fromkeys(why for _, why in found))
            yield named, f"this has no effect on any run, as {reasons}. {_FIX}"


def _grid_problems(study: LoadedStudy, grid: dict[str, Any], uses: list[_Use]) -> Problems:
    """Refuse an axis of the grid whose values would all give the same runs."""
    has_masks = any(use.arm.selects_words and not use.arm.is_helper for use in uses)
    arms = {use.arm.arm for use in uses if use.arm.arm not in (NO_MLM, *use.arm.family.arms)}
    no_masks = "no objective reads the selected words"
    is_finetuned = any(use.arm.is_finetuned(name) for use in uses for name in use.tasks)
    seeds = study.grid.finetune_seeds
    for key, is_unread, why in (
        ("rates", not has_masks and len(study.grid.rates) > 1, no_masks),
        ("strategies", not has_masks and len(arms) > 1, no_masks),
        ("finetune_seeds", not is_finetuned and len(seeds) > 1, "no task is finetuned"),
    ):
        if key in grid and is_unread and not _is_default(study, ("grid", key)):
            yield ("grid", key), f"these all give the same runs, as {why}. Keep one."
    for arm in (use.arm for use in uses if "fuse" not in use.arm.family.abilities):
        is_listed = arm.name in (grid.get("strategies") or ())
        if (
            is_listed
            and not arm.uses_masks
            and arm.arm not in (NO_MLM, CONTROL_ARM, *arm.family.arms)
        ):
            fix = "Set pretrain.masked_inputs to [contrastive], or name no_mlm"
            yield ("grid", "strategies"), f"{arm.name} would mask nothing, as {no_masks}. {fix}."


def _unused_definitions(study: LoadedStudy, own: dict[str, Any], uses: list[_Use]) -> Problems:
    """Refuse a variant, or data of the user's own, that no run uses.

    A published data set may be declared only so that it is fetched and prepared.
    """
    for name, change in (own.get("variants") or {}).items():
        if change is not None and name not in study.varied:
            fix = f"Add an arm such as uniform+{name} to grid.strategies, or remove it"
            yield ("variants", name), f"no arm uses this variant. {fix}."
    used: set[str] = set()
    for varied in (use.arm.study for use in uses):
        used.update(varied.pretrain.data, varied.pretrain.keep_out or ())
        used.update(task.data for task in varied.tasks.values())
        used.update(varied.vilem.more_data if varied.vilem else ())
    for name in own.get("datasets") or {}:
        if name in study.datasets and name not in used and SOURCES[study.datasets[name].source].own:
            fix = "Add it to pretrain.data, give it a task, or remove it"
            yield ("datasets", name), f"no run reads this data set. {fix}."


def unread_keys(study: LoadedStudy, own: dict[str, Any], variants: list[Variant]) -> Problems:
    """Yield each key that the study's own file sets, and that affects none of its runs.

    own: the values in that file. What it inherits may be there for other studies.
    """
    uses = _uses(study)
    changed = {
        variant.name: [place for change in variant.changes for place in _leaves(change)]
        for variant in variants
    }
    yield from _problems(own, uses, changed)
    yield from _unused_definitions(study, own, uses)
    grid = own.get("grid") or {}
    yield from _grid_problems(study, grid, uses)
    own_variants = own.get("variants") or {}
    for variant in variants:
        changes = variant.changes if is_swept(variant.name) and "sweep" in grid else []
        changes = [own_variants[variant.name]] if variant.name in own_variants else changes
        its_uses = [use for use in uses if use.arm.variant == variant.name]
        for change in changes:
            for place, message in _problems(change, its_uses, {}):
                yield variant.place(place), message
