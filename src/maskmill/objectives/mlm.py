"""Masked language modelling: predict the selected tokens, from the rest and the true image."""

from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.masking import Draws
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View


class MaskedTokens(nn.Module):
    """Cross-entropy at the selected tokens. If `mlm_image` is false, the model gets no image."""

    def __init__(self, mlm_image: bool = True) -> None:
        super().__init__()
        self._with_image = mlm_image

    def views(self, step: StepData, draws: Draws) -> list[View]:
        if not step.has_masks:
            return []
        images = step.images if self._with_image else None
        return [View("mlm", step.corrupted, images, step.selected, targets=step.token_ids)]

    def count(self, step: StepData) -> int:
        return int(step.selected.sum())

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        head = outputs.model.mlm_score
        if "mlm" not in outputs.views:
            # This sum over no tokens is 0, but gives the head a gradient, which DDP requires.
            return head(head.bias.new_zeros(0, outputs.model.width)).sum()
        output = outputs["mlm"]
        logits = head(output.states).float()
        return F.cross_entropy(logits, head.class_of[output.targets], reduction="sum")
