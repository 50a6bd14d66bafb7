"""Detect and correct edited words, with any model that fuses. ViLEM has a form of its own."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.base import MlmHead
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View


class EditDetection(nn.Module):
    """Classify each token as edited or right, and predict the original token at each edit.

    As in ViLEM, both losses are divided by the number of edits.
    """

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.detection = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))
        self.correction = MlmHead(width, vocabulary, ())

    def views(self, step: StepData, draws: Draws) -> list[View]:
        ids = step.edited.token_ids
        changed = step.edited.changed
        is_right = (~changed).astype(np.int64)
        return [
            View("edited", ids, step.images, step.captions.maskable, targets=is_right),
            View("edited/edits", ids, step.images, changed, targets=step.token_ids),
        ]

    def count(self, step: StepData) -> int:
        return int(step.edited.changed.sum())

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        words = outputs["edited"]
        edits = outputs["edited/edits"]
        detection_logits = self.detection(words.states).float()
        # A step without edits has a loss of 0. Multiplying keeps the head in the graph for DDP.
        scale = 1.0 if batch.counts["edit_detection"] > 0 else 0.0
        detection = scale * F.cross_entropy(detection_logits, words.targets, reduction="sum")
        correction_logits = self.correction(edits.states).float()
        correction = F.cross_entropy(correction_logits, edits.targets, reduction="sum")
        return {"loss": detection + correction, "detection": detection, "correction": correction}
