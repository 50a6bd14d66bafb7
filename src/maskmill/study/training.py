"""Checks of an arm's optimiser, of its frozen weights, and of what is hidden from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from maskmill.core.errors import InputError, suggest
from maskmill.core.plugins import Plugin, is_plugin, resolve
from maskmill.core.settings import CorruptionSettings, TrainSettings
from maskmill.masking.patches import IMAGE_STRATEGIES
from maskmill.masking.trial import try_image_strategy
from maskmill.models.api import TEXT_OBJECTIVES, Family, Heads, Setup
from maskmill.study.arms import EDITED_SUFFIX
from maskmill.study.problems import Place, Problems
from maskmill.study.variants import is_swept

if TYPE_CHECKING:
    from maskmill.study.experiments import Experiment

T = TypeVar("T", bound=TrainSettings)
_ANY_VOCABULARY = 30_522  # No parameter's name depends on it.
_TASK_HEADS = {"questions": Heads(answers=("yes",)), "statements": Heads(statement_images=1)}


def canonical(settings: T, family: Family) -> T:
    """Return `settings` in one spelling, so that two ways to say the same give one run."""
    schedule = None if settings.schedule == family.schedule else settings.schedule
    return replace(settings, schedule=schedule, freeze=tuple(sorted(set(settings.freeze))))


def _trial(name: str) -> Callable[..., Any]:
    """Return a function of `training.trials`. Only a study that needs one loads torch."""
    return cast(Callable[..., Any], resolve(f"maskmill.training.trials:{name}"))


def _trainings(arm: Experiment) -> Iterator[tuple[Place, TrainSettings, str | None]]:
    """Yield the place and the settings of each of an arm's trainings, and its task or None."""
    yield arm.place("pretrain"), arm.pretraining, None
    for task in arm.study.tasks:
        if arm.is_finetuned(task) and arm.study.kind_of(task) in arm.kinds:
            yield arm.place("tasks", task), arm.finetuning(task), task


def _optimiser_problems(place: Place, settings: TrainSettings) -> Problems:
    assert settings.optimizer is not None
    for key in sorted(settings.optimizer.arguments.keys() & {"lr", "weight_decay"}):
        yield (*place, "optimizer", "arguments", key), f"set `{key}` beside `optimizer` instead."
        return
    try:
        _trial("try_optimiser")(settings)
    except InputError as error:
        yield (*place, "optimizer"), str(error)


def _freeze_problems(
    arm: Experiment, place: Place, settings: TrainSettings, task: str | None
) -> Problems:
    objectives = tuple(arm.objectives)
    embeds = arm.trains_embeddings or "fuse" not in arm.family.abilities
    has_mlm = "mlm" in objectives or ("mlm" in arm.family.objectives and not arm.selects_words)
    heads = Heads(has_mlm, itm="itm" in objectives, embed=embeds)
    images = arm.images
    patch_width = 3 * images.patch**2
    text = arm.study.text
    setup = Setup(arm.model_settings, _ANY_VOCABULARY, patch_width, text, images, heads, objectives)
    task_heads = None
    if task and arm.scorer(task, finetuned=True) == "dual":
        task_heads = Heads(embed=True)
        objectives = ("contrastive",) if arm.study.kind_of(task) == "captions" else ()
    elif task:
        task_heads, objectives = _TASK_HEADS.get(arm.study.kind_of(task), Heads(rank=True)), ()
    plugins = {n: arm.loaded.plugins[n] for n in (arm.family_name, *objectives) if is_plugin(n)}
    try:
        trial = _trial("try_freezing")
        trial(settings, arm.family_name, setup, task_heads, objectives, plugins)
    except InputError as error:
        yield (*place, "freeze"), f"for {arm.name}: {error}"


def _image_masking_fault(arm: Experiment) -> str | None:
    """Return why patches cannot be hidden from this arm's model, or None if they can."""
    images = arm.images
    is_square = arm.family.image_form == "squares"
    if is_square and is_plugin(arm.family_name):
        return (
            f"{arm.family_name} takes whole squares of pixels, so no patch can be left out. Let it "
            'take patches, with image_form="patches".'
        )
    if images.backbone and not images.backbone.crops:
        return (
            "each cell of a frozen backbone has seen the whole image, so dropping some hides "
            "little. Set images.backbone.crops to true, which encodes each from its own crop."
        )
    if arm.has_frozen_images and not images.backbone:
        return "a frozen image encoder has seen each whole image already. Set `frozen` to false."
    if (images.grid**2 if is_square else images.most_patches) < 2:
        return "an image is a single patch here, so none can be hidden. Use smaller patches."
    return None


def _image_masking_problems(arm: Experiment) -> Problems:
    place = ("pretrain", "image_masking")
    masking = arm.image_masking
    if not masking:
        for name in arm.objectives:
            at = ("pretrain", "objectives", name)
            reads_states = is_plugin(name) and "encode_patches" in arm.needs(name).abilities
            if arm.needs(name).hidden_patches:
                yield at, f"{name} needs hidden patches. Set pretrain.image_masking, with a rate."
            elif reads_states and arm.has_frozen_images and not arm.images.backbone:
                yield at, f"{name} needs an image encoder that is trained. Set `frozen` to false."
        return
    strategy: str | Plugin = arm.loaded.plugins.get(masking.strategy, masking.strategy)
    if fault := _image_masking_fault(arm):
        yield place, f"for {arm.name}: {fault}"
    elif isinstance(strategy, str) and strategy not in IMAGE_STRATEGIES:
        hint = f"{suggest(strategy, IMAGE_STRATEGIES)} Name your own as module:function."
        yield (*place, "strategy"), f"{strategy!r} is not valid. {hint}"
    elif isinstance(strategy, Plugin) and not arm.images.backbone:
        shape = (4, arm.images.grid, arm.images.grid, 3 * arm.images.patch**2)
        noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        try:
            try_image_strategy(strategy, masking.rate, list(noise))
        except InputError as error:
            yield (*place, "strategy"), str(error)


def _masked_input_problems(arm: Experiment) -> Problems:
    place = ("pretrain", "masked_inputs")
    readers = [name for name in arm.objectives if name not in TEXT_OBJECTIVES]
    for name in arm.masked_inputs:
        if name in TEXT_OBJECTIVES:
            yield place, f"{name} always reads the corrupted caption. Take it off this list."
        elif name not in readers:
            hint = f"{suggest(name, readers)} Or give it a weight in pretrain.objectives."
            yield place, f"{arm.name} is not trained with {name!r}. {hint}"
        elif arm.needs(name).abilities == {"encode_patches"} and "fuse" not in arm.family.abilities:
            yield place, f"in {arm.family_name}, {name} reads no caption. Take it off this list."
    writes_masks = arm.needs_editor or arm.study.pretrain.corruption != CorruptionSettings()
    has_mlm = "mlm" in arm.objectives and "fuse" in arm.family.abilities
    tokenizer = arm.study.text.tokenizer
    lacks_mask = arm.family_name == "clip" or tokenizer in arm.loaded.without_mask
    if lacks_mask and arm.selects_words and (has_mlm or writes_masks):
        yield (
            place if arm.masked_inputs else ("text", "tokenizer"),
            "the tokenizer has no mask token, so selected tokens can only be dropped, for "
            "`masked_inputs`. Do without `mlm`, pretrain.corruption and an _edited arm.",
        )
    only_masks = arm.family.arms and arm.selects_words and not arm.needs_editor
    if only_masks and (arm.family.arms.get(arm.arm) or arm.arm.endswith(EDITED_SUFFIX)):
        yield place, f"{arm.arm} says how to edit words, and no objective edits. Use `uniform`."


def training_key_problems(arm: Experiment) -> Problems:
    """Yield each way in which this arm cannot be trained as the study says."""
    yield from _image_masking_problems(arm)
    yield from _masked_input_problems(arm)
    for place, settings, task in _trainings(arm):
        if settings.optimizer:
            yield from _optimiser_problems(place, settings)
        if settings.freeze:
            yield from _freeze_problems(arm, place, settings, task)


def unread_training_keys(arm: Experiment) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield those of the keys checked here that have no effect on this arm, with the reason."""
    pretrain = arm.study.pretrain
    if not arm.selects_words:
        yield ("pretrain.masked_inputs",), "no word is selected"
    if not (arm.image_masking or is_swept(arm.variant)):  # A sweep may begin at the rate 0.
        yield ("pretrain.image_masking.strategy",), "the rate is 0"
    if set(arm.objectives) == {"mlm"} and not pretrain.mlm_image:
        yield ("pretrain.image_masking",), "no loss is shown an image"
    for place, settings, _ in _trainings(arm):
        at = ".".join(map(str, place))
        if settings.optimizer:
            keys = tuple(f"{at}.{key}" for key in _trial("try_optimiser")(settings))
            yield keys, f"{settings.optimizer.path} does not take it from there"
        if settings.warmup == 1:
            yield (f"{at}.schedule",), "the warm-up lasts to the end"
