"""The optimiser, and the learning rate's schedule."""

import math
from collections.abc import Callable
from fractions import Fraction

import torch

from maskmill.core.settings import TrainSettings


def make_optimiser(
    module: torch.nn.Module,
    settings: TrainSettings,
    factor_of: Callable[[str, TrainSettings], float] = lambda name, settings: 1.0,
) -> torch.optim.AdamW:
    """Return AdamW, with no weight decay on biases and LayerNorm gains.

    Each parameter group has a `peak_lr`, which the loop multiplies by the schedule's factor. It is
    `settings.lr` times `factor_of(the parameter's name, settings)`.
    """
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            peak_lr = settings.lr * factor_of(name, settings)
            groups.setdefault((peak_lr, decay), []).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "peak_lr": peak_lr, "weight_decay": decay}
            for (peak_lr, decay), parameters in groups.items()
        ],
        betas=(settings.beta1, settings.beta2),
        eps=1e-8,
        fused=True,
    )


def lr_factor(step: int, steps: int, warmup: float, schedule: str = "linear") -> float:
    """Return the learning rate at `step` as a share of its peak.

    It rises linearly from 0 over the first `warmup` share of the steps. It then falls to 0, along
    a line or, if `schedule` is "cosine", along half a cosine.
    """
    warmup_steps = math.floor(steps * Fraction(str(warmup)))
    if step < warmup_steps:
        return step / warmup_steps
    remaining = (steps - step) / (steps - warmup_steps)
    return (1 - math.cos(math.pi * remaining)) / 2 if schedule == "cosine" else remaining
