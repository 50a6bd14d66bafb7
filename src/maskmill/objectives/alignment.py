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
    """Return (batch, m, n): how much of each word's mass is best moved to each patch.

    This is the inexact proximal point method (Xie et al., 2020), with ViLT's beta of 0.5.

    cost: (batch, m, n), for m words and n patches.
    words, patches: masks of shape (batch, m) and (batch, n), False at padding.
    """
    word_counts = words.sum(dim=1, keepdim=True).clamp(min=1)
    patch_counts = patches.sum(dim=1, keepdim=True).clamp(min=1)
    plan = (words[:, :, None] & patches[:, None, :]).to(cost.dtype)
    kernel = torch.exp(-cost / 0.5) * plan
    # Padding has no mass. The floor only keeps its 0 / 0 from becoming NaN.
    floor = torch.finfo(cost.dtype).tiny
    word_mass = (words / word_counts)[:, :, None]
    patch_mass = (patches / patch_counts)[:, None, :]
    # Each round is one Sinkhorn iteration, in which u scales the rows of q and v its columns.
    u = word_mass
    for _ in range(rounds):
        q = kernel * plan
        v = patch_mass / (q * u).sum(dim=1, keepdim=True).clamp_(min=floor)
        q *= v
        u = word_mass / q.sum(dim=2, keepdim=True).clamp_(min=floor)
        plan = q.mul_(u)
    return plan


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
