"""A model's predicted class for every example of a split."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core import distributed
from maskmill.core.errors import MaskmillError
from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.models.packing import pack_examples, to_device
from maskmill.scoring.joint import pairs_per_batch


@torch.inference_mode()
def predict_classes(
    model: Model, corpus: Corpus, rank: int = 0, world_size: int = 1
) -> NDArray[np.int64]:
    """Return (examples,): the most likely class of each example.

    The distributed ranks divide the batches among them, so each example is predicted once. Every
    rank gets the whole result.
    """
    device = model.device
    batch_size = pairs_per_batch(model)
    predictions = torch.zeros(len(corpus), dtype=torch.long, device=device)
    for start in range(rank * batch_size, len(corpus), world_size * batch_size):
        examples = np.arange(start, min(start + batch_size, len(corpus)))
        images = corpus.images(corpus.image_rows[examples].ravel())
        inputs = to_device(pack_examples(*corpus.texts(examples), images), device)
        logits = model.eval().class_logits(inputs)
        if not logits.isfinite().all():
            raise MaskmillError("The model gave a logit that is not finite, so it has no accuracy.")
        predictions[start : start + batch_size] = logits.argmax(dim=1)
    if world_size > 1:
        # The barrier has a long timeout. The sum alone could time out on the slowest rank.
        distributed.barrier()
        distributed.all_reduce_sum(predictions)
    return predictions.cpu().numpy()
