"""Trying a study's `optimizer` and `freeze` when it is read, long before a run depends on them."""

import inspect
import io
import pkgutil
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from pathlib import Path

import torch

from maskmill.core import file_use
from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, user_errors
from maskmill.core.settings import TrainSettings
from maskmill.models.adapter import build_model
from maskmill.models.api import Heads, Setup
from maskmill.models.base import TaskSetup
from maskmill.models.families import load_family
from maskmill.objectives.building import build_objectives
from maskmill.training.learner import Learner
from maskmill.training.optimiser import make_optimiser, takes_betas


def try_optimiser(settings: TrainSettings) -> list[str]:
    """Take a step with the study's optimiser, and return the keys of `settings` that it ignores."""
    named = settings.optimizer
    assert named is not None
    layer = torch.nn.Linear(2, 2)
    layer(torch.ones(2)).sum().backward()
    try:
        file = Path(inspect.getfile(pkgutil.resolve_name(named.path)))
        optimiser = make_optimiser(layer, settings)
        optimiser.step()
        saved = io.BytesIO()  # as in a checkpoint
        torch.save(optimiser.state_dict(), saved)
        optimiser.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    except Exception as error:  # Each library fails in its own way.
        raise InputError(
            f"{named.path} cannot take a step and save its state ({error}). Name an installed "
            "optimiser that takes matrices and vectors without a closure, and check its arguments."
        ) from None
    if file_use.is_users(file):
        raise InputError(
            f"{file} is not installed, so an edit to it would rename no run. Install it."
        )
    ignored = [] if "weight_decay" in optimiser.defaults else ["weight_decay"]
    return ignored if takes_betas(optimiser, named) else [*ignored, "beta1", "beta2"]


def try_freezing(
    settings: TrainSettings,
    family: str,
    setup: Setup,
    task_heads: Heads | None,
    objectives: Collection[str],
    plugins: Mapping[str, Plugin],
) -> None:
    """Raise InputError unless `freeze` fits the model of a pretraining run, or of its task."""
    source = plugins.get(family, family)
    # A user's model may compute with its weights as it is built, so it needs real ones.
    with nullcontext() if plugins else torch.device("meta"), user_errors(family):
        model = build_model(source, setup).for_task(TaskSetup(setup.images, task_heads))
        built = build_objectives(
            objectives, load_family(source), plugins, model, setup.vocabulary, mask_id=0
        )
    Learner(model, built, {}).freeze(settings.freeze)
    factor = getattr(settings, "image_lr_factor", None)
    trained = (name for name, each in model.named_parameters() if each.requires_grad)
    is_chosen = factor != getattr(type(settings), "image_lr_factor", None)
    if is_chosen and not any(model.lr_factor(name, settings) == factor for name in trained):
        raise InputError("this leaves image_lr_factor nothing to act on. Remove that key.")
