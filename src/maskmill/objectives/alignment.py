"""Word-patch alignment: the cost of optimally transporting a caption's words to the patches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View
from maskmill.objectives.itm import matching_view


def _proximal_rounds(parts: list[Any], tiny: float, rounds: int) -> Any:
    """Return the plan (m, n, batch). The `parts` are all tensors, or all NumPy arrays.

    Padding has no mass, and `tiny` only keeps its 0 / 0 from becoming NaN.
    """
    kernel, word_mass, patch_mass = parts
    # Each round is one Sinkhorn iteration, which scales the columns and then, by u, the rows.
    plan = 1
    u = word_mass
    for _ in range(rounds):
        plan = kernel * plan
        plan *= patch_mass / ((plan * u).sum(axis=0, keepdims=True) + tiny)
        u = word_mass / (plan.sum(axis=1, keepdims=True) + tiny)
        plan *= u
    return plan


@torch.no_grad()
def transport_plan(cost: Tensor, words: Tensor, patches: Tensor, rounds: int = 50) -> Tensor:
    """Return (batch, m, n): how much of each word's mass is best moved to each patch.

    This is the inexact proximal point method (Xie et al., 2020), with ViLT's beta of 0.5.

    cost: (batch, m, n), for m words and n patches.
    words, patches: masks of shape (batch, m) and (batch, n), False at padding.
    """
    word_mass = words / words.sum(dim=1, keepdim=True).clamp(min=1)
    patch_mass = patches / patches.sum(dim=1, keepdim=True).clamp(min=1)
    kernel = torch.exp(-cost / 0.5) * (words[:, :, None] & patches[:, None, :])
    # Sums over a few words or patches are much faster with the batch as the last dimension.
    parts = [
        part.to(cost.dtype).permute(1, 2, 0).contiguous()
        for part in (kernel, word_mass[:, :, None], patch_mass[:, None, :])
    ]
    tiny = torch.finfo(cost.dtype).tiny
    if cost.is_cpu:  # These operations are so small that NumPy's cheaper calls save time.
        plan = torch.from_numpy(_proximal_rounds([part.numpy() for part in parts], tiny, rounds))
    else:
        plan = _proximal_rounds(parts, tiny, rounds)
    return plan.permute(2, 0, 1).contiguous()


def alignment_distance(x: Tensor, y: Tensor, words: Tensor, patches: Tensor) -> Tensor:
    """Return (batch,) in fp32: the cost of the transport plan under the cosine distance.

    x, y: the words' states (batch, m, width) and the patches' states (batch, n, width).
    words, patches: masks of shape (batch, m) and (batch, n), False at padding.
    """
    with torch.autocast(x.device.type, enabled=False):
        x = F.normalize(x.float(), dim=2, eps=1e-5)
        y = F.normalize(y.float(), dim=2, eps=1e-5)
        cost = 1 - x @ y.transpose(1, 2)
        return (cost * transport_plan(cost.detach(), words, patches)).sum(dim=(1, 2))


class Alignment(nn.Module):
    """Lower the distance for true pairs and raise it for wrong ones, on the pairs that ITM uses."""

    def views(self, step: StepData, draws: Draws) -> list[View]:
        return [matching_view(step, "all")]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        output = outputs["itm"]
        text_width = output.text_width
        # A text column holds a word if the next one is occupied too, which leaves out [SEP].
        word_mask = output.mask[:, 2:text_width]
        patch_mask = output.mask[:, text_width + 1 :]
        word_states = output.states[:, 1 : text_width - 1]
        patch_states = output.states[:, text_width + 1 :]
        distance = alignment_distance(word_states, patch_states, word_mask, patch_mask)
        sign = 2 * output.targets - 1  # 1 for a true pair, and -1 for a wrong one
        return (distance * sign).sum()
