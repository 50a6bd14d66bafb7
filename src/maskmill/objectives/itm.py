"""Image-text matching (ITM): decide whether a clean caption is paired with its own image."""

from typing import Literal

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View


def matching_view(step: StepData, read: Literal["first", "all"]) -> View:
    """Return pairs in which half of the captions get a wrong image. A true pair's target is 1."""
    images = np.where(step.matches, step.images, step.other_images)
    return View("itm", step.token_ids, images, read, targets=step.matches.astype(np.int64))


class Matching(nn.Module):
    """Cross-entropy of the matching head on each pair's [CLS]. It also logs accuracy in percent."""

    def views(self, step: StepData, draws: Draws) -> list[View]:
        return [matching_view(step, "first")]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        model = outputs.model
        output = outputs["itm"]
        logits = model.itm_score["fc"](model.pool(output.states)).float()
        return {
            "loss": F.cross_entropy(logits, output.targets, reduction="sum"),
            "itm_accuracy": 100 * (logits.argmax(dim=1) == output.targets).sum(),
        }
