"""ViLEM's own forms of the contrastive, edit detection and MLM losses."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from maskmill.models.packing import Batch
from maskmill.models.vilem.model import DualEncoder
from maskmill.models.vilem.momentum import WithMomentum
from maskmill.objectives.api import Outputs, StepData

# The weight of each path's loss. `DualEncoder.fuse_text` describes the paths.
PATH_WEIGHTS = {"local": 0.8, "global": 0.2}


def _online_states(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the online image encoder's states, which are computed once for both objectives."""
    online = cast(WithMomentum, outputs.model).online
    images = batch.images
    assert images is not None
    return outputs.once(
        "image states", lambda: online.encode_images(images.values, online.blueprint.edits, images)
    )


class MomentumContrastive(nn.Module):
    """Each embedding picks its partner among the step's and the queue's momentum embeddings."""

    needs = ("embed",)

    def count(self, step: StepData) -> int:
        return 2 * step.size  # Each example has an image query and a text query.

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        model = cast(WithMomentum, outputs.model)
        online = model.online
        keys = model.keys
        images = online.project_images(_online_states(outputs, batch))
        texts = online.embed_texts(batch.texts_for("contrastive"))
        queries = torch.stack([images, texts])  # (2, examples, embedding)

        # A query's positive is its own example's key. In finetuning, it is any key of its image.
        rows = torch.arange(batch.first, batch.first + batch.size, device=queries.device)
        labels = keys.images
        if not model.finetuning:
            labels = torch.arange(len(labels), device=queries.device)
        hard_targets = F.normalize((labels[rows, None] == labels).float(), p=1, dim=1)
        # The momentum copy's share of the targets rises over the first epoch.
        soft_share = model.settings.distillation * min(1, batch.step / model.steps_per_epoch)

        # The flip sets image queries against text keys, and text queries against image keys.
        candidates = keys.embeddings.flip(0).transpose(1, 2)  # (2, embedding, keys)
        temperature = online.temperature
        with torch.autocast(queries.device.type, enabled=False):
            soft_targets = (keys.embeddings[:, rows] @ candidates / temperature.detach()).softmax(
                dim=2
            )
            log_p = (queries @ candidates / temperature).log_softmax(dim=2)
        return -(torch.lerp(hard_targets, soft_targets, soft_share) * log_p).sum()


def _fused_tokens(
    outputs: Outputs, batch: Batch, ids: Tensor
) -> Iterator[tuple[float, DualEncoder, Tensor]]:
    """Fuse the corrupted texts `ids` with their images, in each pass of each path.

    Yield the pass's weight in the loss, the model that read the text, and (all tokens, width).
    """
    model = cast(WithMomentum, outputs.model)
    assert batch.images is not None and batch.texts is not None
    momentum_states = model.keys.states
    if momentum_states is None:
        momentum_states = model.momentum.encode_images(batch.images.values, kept=batch.images)
    # A pass is the model that reads the text, and the image states that it reads.
    passes = [(model.online, momentum_states)]
    if not model.settings.image.frozen:
        # This pass trains the image encoder, through the momentum copy's text weights.
        passes.append((model.momentum, _online_states(outputs, batch)))
    for path, weight in PATH_WEIGHTS.items():
        for reader, states in passes:
            tokens = reader.fuse_text(ids, batch.texts.mask, states, path == "local", batch.images)
            yield weight / len(passes), reader, tokens.flatten(0, 1)


class TwoPathEditDetection(nn.Module):
    """Find and correct the edited words, from the image's patches and from its [CLS]."""

    needs = ("embed",)

    def arrays(self, step: StepData, rows: slice) -> dict[str, NDArray]:
        """Return the edited token ids, and the flat indices of all words and of the edited ones."""
        longest = step.lengths[rows].max()
        return {
            "ids": np.ascontiguousarray(step.edited.token_ids[rows, :longest]),
            "words": np.flatnonzero(step.captions.maskable[rows, :longest]),
            "edits": np.flatnonzero(step.edited.changed[rows, :longest]),
        }

    def count(self, step: StepData) -> int:
        return int(step.edited.changed.sum())

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        assert batch.texts is not None
        arrays = batch.arrays["edit_detection"]
        words = arrays["words"]
        edits = arrays["edits"]
        is_right = (arrays["ids"] == batch.texts.ids).flatten()[words].long()
        originals = batch.texts.ids.flatten()[edits]
        parts = []
        for weight, reader, tokens in _fused_tokens(outputs, batch, arrays["ids"]):
            detection = F.cross_entropy(reader.detect(tokens[words]), is_right, reduction="sum")
            correction = F.cross_entropy(reader.correct(tokens[edits]), originals, reduction="sum")
            parts.append(weight * torch.stack([detection, correction]))
        # A step without edits has a loss of 0. Multiplying keeps the layers in the graph for DDP.
        scale = 1.0 if batch.counts["edit_detection"] > 0 else 0.0
        detection, correction = scale * torch.stack(parts).sum(dim=0)
        return {"loss": detection + correction, "detection": detection, "correction": correction}


class TwoPathMaskedWords(TwoPathEditDetection):
    """Predict masked words on the same two paths.

    The masked words are those that edit detection would have edited, so that the two objectives
    can be compared on the same words.
    """

    def __init__(self, mask_id: int) -> None:
        super().__init__()
        self._mask_id = mask_id

    def arrays(self, step: StepData, rows: slice) -> dict[str, NDArray]:
        arrays = super().arrays(step, rows)
        masked = arrays["ids"].copy()
        masked.flat[arrays["edits"]] = self._mask_id
        return arrays | {"ids": masked}

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        assert batch.texts is not None
        arrays = batch.arrays["mlm"]
        masked = arrays["edits"]
        originals = batch.texts.ids.flatten()[masked]
        parts = [
            weight * F.cross_entropy(reader.correct(tokens[masked]), originals, reduction="sum")
            for weight, reader, tokens in _fused_tokens(outputs, batch, arrays["ids"])
        ]
        return {"loss": torch.stack(parts).sum()}
