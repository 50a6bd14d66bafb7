"""ViLT's optimiser and learning-rate schedule."""

import math
from fractions import Fraction

import torch

from maskmill.settings import FinetuneSettings, TrainSettings
from maskmill.vilt.model import HEAD_MODULES


def make_optimiser(model: torch.nn.Module, settings: TrainSettings) -> torch.optim.AdamW:
    """AdamW without decay on biases and LayerNorm gains. Each group notes its `peak_lr`."""
    head_factor = settings.head_lr_factor if isinstance(settings, FinetuneSettings) else 1.0
    groups: dict[tuple[float, float], list[torch.nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        peak = settings.lr * (head_factor if name.startswith(HEAD_MODULES) else 1.0)
        decay = settings.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((peak, decay), []).append(parameter)
    return torch.optim.AdamW(
        [{"params": p, "peak_lr": peak, "weight_decay": d} for (peak, d), p in groups.items()],
        betas=(settings.beta1, settings.beta2),
        eps=1e-8,
        fused=True,
    )


def lr_factor(step: int, steps: int, warmup: float) -> float:
    """Linear from 0 over the first `warmup` share of the steps, then linear down to 0."""
    rise = math.floor(steps * Fraction(str(warmup)))
    return step / rise if step < rise else (steps - step) / (steps - rise)
