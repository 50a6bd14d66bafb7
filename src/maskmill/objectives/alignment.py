"""Word-patch alignment: the cost of optimally transporting a caption's words to the patches."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View
from maskmill.objectives.itm import matching_view


@torch.no_grad()
def transport_plan(cost: Tensor, words: Tensor, patches: Tensor, rounds: int = 50) -> Tensor:
    """The inexact proximal point method (Xie et al., 2020), with ViLT's beta of 0.5.

    cost: (batch, m, n). words, patches: (batch, m) and (batch, n), False at padding.
    """
    m, n = (real.sum(dim=1, keepdim=True).clamp(min=1) for real in (words, patches))
    plan = (words[:, :, None] & patches[:, None, :]).to(cost.dtype)
    kernel = torch.exp(-cost / 0.5) * plan
    # Padding has no mass. The floor only keeps its 0 / 0 from becoming NaN.
    floor = torch.finfo(cost.dtype).tiny
    word_mass, patch_mass = (words / m)[:, :, None], (patches / n)[:, None, :]
    u = word_mass
    for _ in range(rounds):
        q = kernel * plan
        v = patch_mass / (q * u).sum(dim=1, keepdim=True).clamp_(min=floor)
        q *= v
        u = word_mass / q.sum(dim=2, keepdim=True).clamp_(min=floor)
        plan = q.mul_(u)
    return plan


def alignment_distance(x: Tensor, y: Tensor, words: Tensor, patches: Tensor) -> Tensor:
    """(batch,), from word states x (batch, m, d) and patch states y (batch, n, d), in fp32."""
    with torch.autocast(x.device.type, enabled=False):
        x, y = (F.normalize(states.float(), dim=2, eps=1e-5) for states in (x, y))
        cost = 1 - x @ y.transpose(1, 2)
        return (cost * transport_plan(cost.detach(), words, patches)).sum(dim=(1, 2))


class Alignment(nn.Module):
    """On matching's pairs, the distance is lowered for true ones and raised for wrong ones."""

    def views(self, step: StepData, draws: Draws) -> list[View]:
        return [matching_view(step, "all")]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        seen = outputs["itm"]
        states, width = seen.states, seen.text_width
        # A text column holds a word if the next one is occupied too, which leaves out [SEP].
        words, patches = seen.mask[:, 2:width], seen.mask[:, width + 1 :]
        distance = alignment_distance(
            states[:, 1 : width - 1], states[:, width + 1 :], words, patches
        )
        return (distance * (2 * seen.targets - 1)).sum()
