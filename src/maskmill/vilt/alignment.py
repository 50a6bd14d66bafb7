"""Word-patch alignment: the cost of optimally transporting a caption's words to the patches."""

import torch
from torch import Tensor
from torch.nn import functional as F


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
