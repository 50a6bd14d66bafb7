"""Winoground's scores. A case is two rows: each caption with its own image, then the other."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.errors import MaskmillError
from maskmill.models.base import Model
from maskmill.models.packing import pack, to_device
from maskmill.scoring.joint import pairs_per_batch

CHANCE = {"text_score": 25.0, "image_score": 25.0, "group_score": 100 / 6}


def contrast_scores(scores: NDArray[np.floating]) -> dict[str, float]:
    """In percent, from (captions, 2). A tie fails."""
    if not np.isfinite(scores).all():
        raise MaskmillError("The model gave a score that is not finite, so no case can be judged.")
    own, other = scores.reshape(-1, 2, 2).transpose(2, 0, 1)
    text, image = (own > other[:, ::-1]).all(axis=1), (own > other).all(axis=1)
    passed = (text, image, text & image)
    return {name: 100 * float(each.mean()) for name, each in zip(CHANCE, passed, strict=True)}


@torch.inference_mode()
def joint_contrasts(model: Model, corpus: Corpus) -> NDArray[np.float32]:
    device, size, scores = model.device, pairs_per_batch(model) // 2, []
    for start in range(0, len(corpus), size):
        examples = np.arange(start, min(start + size, len(corpus)))
        images, pair = (
            corpus.images(corpus.image_rows[examples].ravel()),
            np.arange(2 * len(examples)),
        )
        inputs = to_device(pack(*corpus.texts(examples), images, pair // 2, pair), device)
        scores.append(model.match_scores(model.eval().pooled(inputs)))
    return torch.cat(scores).view(-1, 2).cpu().numpy()
