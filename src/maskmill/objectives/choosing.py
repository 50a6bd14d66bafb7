"""The loss of finetuning on choices or classes: each image picks its right text."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.data.store.choices import Choices
from maskmill.masking import Draws
from maskmill.models.api import Texts
from maskmill.models.packing import Batch, pad_texts
from maskmill.objectives.api import Outputs, StepData, View

_TEMPERATURE = 0.07  # CLIP's first value


class _Step(StepData, Protocol):
    examples: NDArray[np.int64]  # their numbers in the corpus
    draws: Draws


class _Choosing(nn.Module):
    """Draws the right option of each example, and up to `negatives` of its wrong ones."""

    def __init__(self, choices: Choices, negatives: int) -> None:
        super().__init__()
        self._choices = choices
        self._columns = min(1 + negatives, choices.options.shape[1])

    def _draw(self, examples: NDArray, draws: Draws) -> tuple[NDArray, NDArray, NDArray]:
        """Return token ids (examples, columns, tokens), their lengths, and a mask of the real ones.

        The right option is in column 0. All options of an example have the same prompt.
        """
        choices = self._choices
        first = np.searchsorted(choices.examples, examples)
        counts = np.searchsorted(choices.examples, examples, side="right") - first
        queries = first + (draws.uniform("query", 1)[:, 0] * counts).astype(int)
        options = choices.options[queries]
        order = np.where(options >= 0, draws.uniform("options", options.shape[1]), np.inf)
        order[np.arange(len(order)), choices.right[queries]] = -1
        drawn = np.take_along_axis(options, order.argsort(axis=1)[:, : self._columns], axis=1)
        prompts = draws.below("prompt", choices.lengths.shape[1])
        lengths = choices.lengths[drawn, prompts]
        return choices.token_ids[drawn, prompts, : lengths.max()], lengths, drawn >= 0

    def count(self, step: _Step) -> int:
        return step.size


def _cross_entropy(logits: Tensor, is_real: Tensor) -> Tensor:
    return -F.log_softmax(logits.float().masked_fill(~is_real, -np.inf), dim=1)[:, 0].sum()


class JointChoosing(_Choosing):
    """The options are scored by the retrieval head of a model that fuses."""

    def views(self, step: _Step, draws: Draws) -> list[View]:
        ids, lengths, is_real = self._draw(step.examples, draws)
        return [View("task", ids, step.images, targets=is_real, lengths=lengths)]

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        model = outputs.model
        output = outputs["task"]
        logits = model.match_scores(model.pool(output.states)).view(batch.size, -1)
        return _cross_entropy(logits, output.targets.bool())


class DualChoosing(_Choosing):
    """The options are scored by the similarity of their embeddings to the image's."""

    needs = ("embed",)

    def arrays(self, step: _Step, rows: slice) -> dict[str, NDArray]:
        ids, lengths, is_real = self._draw(step.examples[rows], step.draws[rows])
        texts = pad_texts(np.concatenate(ids), lengths.ravel())
        return {"ids": texts.ids.numpy(), "mask": texts.mask.numpy(), "is_real": is_real}

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        assert batch.images is not None
        arrays = batch.arrays["task"]
        images = outputs.model.embed_images(batch.images)
        texts = outputs.model.embed_texts(Texts(arrays["ids"], arrays["mask"]))
        similarity = (texts.view(batch.size, -1, texts.shape[1]) * images[:, None]).sum(dim=2)
        return _cross_entropy(similarity / _TEMPERATURE, arrays["is_real"])
