"""The optimiser, and the learning rate's schedule."""

import math
from fractions import Fraction

import torch

from maskmill.settings import FinetuneSettings, TrainSettings, VilemTraining
from maskmill.vilt.model import HEAD_MODULES


def _peak(name: str, settings: TrainSettings) -> float:
    if isinstance(settings, FinetuneSettings) and name.startswith(HEAD_MODULES):
        return settings.lr * settings.head_lr_factor
    if isinstance(settings, VilemTraining) and "image_encoder." in name:
        return settings.lr * settings.image_lr_factor
    return settings.lr


def make_optimiser(model: torch.nn.Module, settings: TrainSettings) -> torch.optim.AdamW:
    """AdamW without decay on biases and LayerNorm gains. Each group notes its `peak_lr`."""
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((_peak(name, settings), decay), []).append(parameter)
    return torch.optim.AdamW(
        [{"params": p, "peak_lr": peak, "weight_decay": d} for (peak, d), p in groups.items()],
        betas=(settings.beta1, settings.beta2),
        eps=1e-8,
        fused=True,
    )


def lr_factor(step: int, steps: int, warmup: float, cosine: bool = False) -> float:
    """Linear from 0 over the first `warmup` share of the steps, then down to 0."""
    rise = math.floor(steps * Fraction(str(warmup)))
    if step < rise:
        return step / rise
    left = (steps - step) / (steps - rise)
    return (1 - math.cos(math.pi * left)) / 2 if cosine else left
