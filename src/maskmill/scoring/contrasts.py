"""The joint scorer on contrast sets such as Winoground, where a caption has two images."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.models.packing import pack, to_device
from maskmill.scoring.joint import pairs_per_batch


@torch.inference_mode()
def joint_contrasts(model: Model, corpus: Corpus) -> NDArray[np.float32]:
    """Return (captions, 2): each caption's score with its own image, and then with the other."""
    device = model.device
    batch_size = pairs_per_batch(model) // 2  # in captions
    scores = []
    for start in range(0, len(corpus), batch_size):
        examples = np.arange(start, min(start + batch_size, len(corpus)))
        images = corpus.images(corpus.image_rows[examples].ravel())
        pairs = np.arange(2 * len(examples))  # Pair n is caption n // 2 with image n.
        inputs = to_device(pack(*corpus.texts(examples), images, pairs // 2, pairs), device)
        scores.append(model.match_scores(model.eval().pooled(inputs)))
    return torch.cat(scores).view(-1, 2).cpu().numpy()
