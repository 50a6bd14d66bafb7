"""The losses of finetuning a model that fuses: retrieval, questions and statements."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.data.text.answers import soft_targets
from maskmill.masking import Draws
from maskmill.models.packing import Batch
from maskmill.objectives.api import Outputs, StepData, View


class Ranking(nn.Module):
    """Retrieval: each image picks its own caption from among `negatives` wrong ones."""

    def __init__(self, negatives: int) -> None:
        super().__init__()
        self._negatives = negatives

    def views(self, step: StepData, draws: Draws) -> list[View]:
        wrong, wrong_lengths = step.other_texts(self._negatives)
        padding = wrong.shape[2] - step.token_ids.shape[1]
        own = np.pad(step.token_ids, ((0, 0), (0, padding)))
        ids = np.concatenate([own[:, None], wrong], axis=1)
        lengths = np.column_stack([step.lengths, wrong_lengths])
        targets = np.zeros(step.size, np.int64)  # The image's own caption comes first.
        return [View("task", ids, step.images, targets=targets, lengths=lengths)]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        model = outputs.model
        output = outputs["task"]
        logits = model.match_scores(model.pool(output.states)).view(batch.size, -1)
        return F.cross_entropy(logits.float(), output.targets, reduction="sum")


class Answering(nn.Module):
    """Questions: binary cross-entropy against the credit that each of the `answers` would get."""

    def __init__(self, answers: tuple[str, ...], own: bool = False) -> None:
        super().__init__()
        self._own = own  # A user's own questions are graded by their own rule, and not by VQA's.
        self.classes = {answer: number for number, answer in enumerate(answers)}

    def views(self, step: StepData, draws: Draws) -> list[View]:
        targets = np.zeros((step.size, len(self.classes)), np.float32)
        for row, answers in enumerate(step.values("answers")):
            for number, credit in soft_targets(answers, self.classes, self._own).items():
                targets[row, number] = credit
        return [View("task", step.token_ids, step.images, targets=targets)]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        model = outputs.model
        output = outputs["task"]
        logits = model.classify(model.pool(output.states)).float()
        return F.binary_cross_entropy_with_logits(logits, output.targets, reduction="sum")


class Judging(nn.Module):
    """Statements: decide whether a statement is true of its image, or of its pair of images."""

    def views(self, step: StepData, draws: Draws) -> list[View]:
        return [View("task", step.token_ids, step.images, targets=np.array(step.values("label")))]

    def count(self, step: StepData) -> int:
        return step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        model = outputs.model
        output = outputs["task"]
        logits = model.classify(model.pool(output.states)).float()
        return F.cross_entropy(logits, output.targets, reduction="sum")
