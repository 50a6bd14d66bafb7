"""The joint scorer on Winoground: each caption with its own image, and then with the other."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.models.packing import pack, to_device
from maskmill.scoring.joint import pairs_per_batch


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
