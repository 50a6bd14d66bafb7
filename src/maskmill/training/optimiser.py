"""The optimiser, the parameters that it trains, and the learning rate's schedule."""

import difflib
import math
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from fractions import Fraction
from typing import Any

import torch
from torch.optim import Optimizer

from maskmill.core.errors import InputError
from maskmill.core.settings import OptimizerSettings, TrainSettings


def make_optimiser(
    module: torch.nn.Module,
    settings: TrainSettings,
    factor_of: Callable[[str, TrainSettings], float] = lambda name, settings: 1.0,
) -> Optimizer:
    """Return the study's optimiser, or AdamW, with no weight decay on biases and LayerNorm gains.

    Each parameter group has a `peak_lr`, which the loop multiplies by the schedule's factor. It is
    `settings.lr` times `factor_of(the parameter's name, settings)`.
    """
    by_rates: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            peak_lr = settings.lr * factor_of(name, settings)
            by_rates.setdefault((peak_lr, decay), []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": parameters, "peak_lr": peak_lr, "weight_decay": decay}
        for (peak_lr, decay), parameters in by_rates.items()
    ]
    betas = settings.beta1, settings.beta2
    named = settings.optimizer
    if named is None:
        return torch.optim.AdamW(groups, betas=betas, eps=1e-8, fused=True)
    optimiser = pkgutil.resolve_name(named.path)(groups, lr=settings.lr, **named.arguments)
    if takes_betas(optimiser, named):
        for group in optimiser.param_groups:
            group["betas"] = betas
    return optimiser


def takes_betas(optimiser: Optimizer, named: OptimizerSettings) -> bool:
    """Return whether a study's optimiser gets its betas from the keys `beta1` and `beta2`."""
    return len(optimiser.defaults.get("betas", ())) == 2 and "betas" not in named.arguments


def frozen_names(names: Collection[str], patterns: Iterable[str]) -> set[str]:
    """Return the `names` that a pattern matches, or that lie in a module that it matches.

    Raise InputError if a pattern matches nothing, or if nothing is left to train.
    """
    frozen: set[str] = set()
    for pattern in patterns:
        found = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not found:
            modules = {name[: dot.start()] for name in names for dot in re.finditer(r"\.|$", name)}
            near = difflib.get_close_matches(pattern, sorted(modules), n=1)
            hint = f"Did you mean {near[0]!r}? " if near else ""
            tops = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise InputError(f"{pattern!r} matches no parameter. {hint}Names begin with {tops}.")
        frozen |= found
    if len(frozen) == len(names):
        raise InputError("no parameter is left to train. Freeze fewer.")
    return frozen


def lr_factor(step: int, steps: int, warmup: float, schedule: str = "linear") -> float:
    """Return the learning rate at `step` as a share of its peak.

    It rises linearly from 0 over the first `warmup` share of the steps. It then falls to 0 along a
    line ("linear") or half a cosine ("cosine"), or it stays at the peak ("constant").
    """
    warmup_steps = math.floor(steps * Fraction(str(warmup)))
    if step < warmup_steps:
        return step / warmup_steps
    remaining = (steps - step) / (steps - warmup_steps)
    cosine = (1 - math.cos(math.pi * remaining)) / 2
    return {"linear": remaining, "cosine": cosine, "constant": 1.0}[schedule]
