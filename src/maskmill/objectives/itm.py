"""Image-text matching: is this clean caption's image its own, or another?"""

from typing import Literal

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View


def matching_view(step: StepData, read: Literal["first", "all"]) -> View:
    """Half of the captions get a wrong image. The target is 1 where the image is their own."""
    shown = np.where(step.matches, step.images, step.other_images)
    return View("itm", step.token_ids, shown, read, targets=step.matches.astype(np.int64))


class Matching(nn.Module):
    def views(self, step: StepData, draws: Draws) -> list[View]:
        return [matching_view(step, "first")]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        model, seen = outputs.model, outputs["itm"]
        logits = model.itm_score["fc"](model.pool(seen.states)).float()
        return {
            "loss": F.cross_entropy(logits, seen.targets, reduction="sum"),
            "itm_accuracy": 100 * (logits.argmax(dim=1) == seen.targets).sum(),
        }
