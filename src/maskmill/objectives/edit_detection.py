"""Finding and correcting edited words, for any model that fuses. ViLEM has a form of its own."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.base import MlmHead
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View


class EditDetection(nn.Module):
    """As in ViLEM, both losses are divided by the number of edits."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.detection = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))
        self.correction = MlmHead(width, vocabulary, ())

    def views(self, step: StepData, draws: Draws) -> list[View]:
        ids, changed = step.edited.token_ids, step.edited.changed
        is_right = (~changed).astype(np.int64)
        return [
            View("edited", ids, step.images, step.captions.maskable, targets=is_right),
            View("edited/edits", ids, step.images, changed, targets=step.token_ids),
        ]

    def count(self, step: StepData) -> int:
        return int(step.edited.changed.sum())

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        words, edits = outputs["edited"], outputs["edited/edits"]
        found = self.detection(words.states).float()
        has_edits = float(batch.counts["edit_detection"] > 0)
        detection = has_edits * F.cross_entropy(found, words.targets, reduction="sum")
        corrected = self.correction(edits.states).float()
        correction = F.cross_entropy(corrected, edits.targets, reduction="sum")
        return {"loss": detection + correction, "detection": detection, "correction": correction}
