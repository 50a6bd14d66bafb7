"""Cross-entropy over a large vocabulary, in a form that is faster on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# With fewer logits than this, the extra calls from Python take up the gain.
_LEAST_LOGITS = 1 << 18


class _SummedCrossEntropy(torch.autograd.Function):
    """torch takes every logit's exponential in both passes. This keeps them from the first."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        shifted = logits - logits.amax(dim=1, keepdim=True)
        of_targets = shifted.gather(1, targets[:, None])
        exponentials = shifted.exp_()
        sums = exponentials.sum(dim=1, keepdim=True)
        # Divided by the sums, this is the gradient: the softmax, less 1 at each target.
        ctx.save_for_backward(exponentials.scatter_add_(1, targets[:, None], -sums), sums)
        return (sums.log() - of_targets).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        unscaled, sums = ctx.saved_tensors
        return unscaled * (grads[0] / sums), None


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of logits (tokens, classes), summed over the tokens."""
    if logits.is_cpu and logits.numel() >= _LEAST_LOGITS:
        return _SummedCrossEntropy.apply(logits, targets)
    return F.cross_entropy(logits, targets, reduction="sum")
