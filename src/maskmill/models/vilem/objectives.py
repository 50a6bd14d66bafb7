"""ViLEM's own forms of the contrastive and the editing objective. Both use its momentum copy."""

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

PATH_WEIGHTS = {"local": 0.8, "global": 0.2}


def _online_states(outputs: Outputs, batch: Batch) -> Tensor:
    """Both objectives need the image encoder's states, and it runs once for the two."""
    online, images = cast(WithMomentum, outputs.model).online, batch.images
    assert images is not None
    return outputs.once(
        "image states", lambda: online.encode_images(images.values, online.blueprint.edits)
    )


class MomentumContrastive(nn.Module):
    """Each embedding picks its partner among the step's and the queue's momentum embeddings."""

    needs = ("embed",)

    def count(self, step: StepData) -> int:
        return 2 * step.size

    def loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        model = cast(WithMomentum, outputs.model)
        online, keys = model.online, model.keys
        assert batch.texts is not None
        images = online.project_images(_online_states(outputs, batch))
        queries = torch.stack([images, online.embed_texts(batch.texts)])
        own = torch.arange(batch.first, batch.first + batch.size, device=queries.device)
        labels = keys.images
        if not model.finetuning:
            labels = torch.arange(len(labels), device=queries.device)
        truth = F.normalize((labels[own, None] == labels).float(), p=1, dim=1)
        soft = model.settings.distillation * min(1, batch.step / model.steps_per_epoch)
        others, temperature = keys.embeddings.flip(0).transpose(1, 2), online.temperature
        with torch.autocast(queries.device.type, enabled=False):
            guessed = (keys.embeddings[:, own] @ others / temperature.detach()).softmax(dim=2)
            log_p = (queries @ others / temperature).log_softmax(dim=2)
        return -(torch.lerp(truth, guessed, soft) * log_p).sum()


def _editing_losses(model: DualEncoder, batch: Batch, states: Tensor, local: bool) -> Tensor:
    """Return the summed losses of detection and of correction, on one path."""
    assert batch.texts is not None
    (ids, mask), given = batch.texts, batch.arrays["edit_detection"]
    edited, words, edits = given["ids"], given["words"], given["edits"]
    tokens = model.fuse_text(edited, mask, states, local).flatten(0, 1)
    right = (edited == ids).flatten()[words].long()
    detection = F.cross_entropy(model.detect(tokens[words]), right, reduction="sum")
    correction = F.cross_entropy(
        model.correct(tokens[edits]), ids.flatten()[edits], reduction="sum"
    )
    return torch.stack([detection, correction])


class TwoPathEditDetection(nn.Module):
    """Find and correct the edited words, from the image's patches and from its [CLS]."""

    needs = ("embed",)

    def arrays(self, step: StepData, rows: slice) -> dict[str, NDArray]:
        longest = step.lengths[rows].max()
        return {
            "ids": np.ascontiguousarray(step.edited.token_ids[rows, :longest]),
            "words": np.flatnonzero(step.captions.maskable[rows, :longest]),
            "edits": np.flatnonzero(step.edited.changed[rows, :longest]),
        }

    def count(self, step: StepData) -> int:
        return int(step.edited.changed.sum())

    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        model = cast(WithMomentum, outputs.model)
        assert batch.images is not None
        momentum_states = model.keys.states
        if momentum_states is None:
            momentum_states = model.momentum.encode_images(batch.images.values)
        passes = [(model.online, momentum_states)]
        if not model.settings.image.frozen:
            # This pass teaches the image encoder, through the momentum copy's text weights.
            passes.append((model.momentum, _online_states(outputs, batch)))
        parts = [
            weight / len(passes) * _editing_losses(reader, batch, states, path == "local")
            for path, weight in PATH_WEIGHTS.items()
            for reader, states in passes
        ]
        has_edits = float(batch.counts["edit_detection"] > 0)
        detection, correction = has_edits * torch.stack(parts).sum(dim=0)
        return {"loss": detection + correction, "detection": detection, "correction": correction}
