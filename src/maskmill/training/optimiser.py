"""The optimiser, and the learning rate's schedule."""

import math
from collections.abc import Callable
from fractions import Fraction

import torch

from maskmill.settings import TrainSettings


def make_optimiser(
    module: torch.nn.Module,
    settings: TrainSettings,
    factor_of: Callable[[str, TrainSettings], float] = lambda name, settings: 1.0,
) -> torch.optim.AdamW:
    """AdamW without decay on biases and LayerNorm gains. Each group notes its `peak_lr`, which is
    `settings.lr` times the factor of its parameters' names."""
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((settings.lr * factor_of(name, settings), decay), []).append(
                parameter
            )
    return torch.optim.AdamW(
        [{"params": p, "peak_lr": peak, "weight_decay": d} for (peak, d), p in groups.items()],
        betas=(settings.beta1, settings.beta2),
        eps=1e-8,
        fused=True,
    )


def lr_factor(step: int, steps: int, warmup: float, schedule: str = "linear") -> float:
    """Linear from 0 over the first `warmup` share of the steps, then down to 0."""
    rise = math.floor(steps * Fraction(str(warmup)))
    if step < rise:
        return step / rise
    left = (steps - step) / (steps - rise)
    return (1 - math.cos(math.pi * left)) / 2 if schedule == "cosine" else left
