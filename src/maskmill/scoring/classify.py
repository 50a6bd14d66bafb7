"""A model's predicted class for every example of a split."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill import distributed
from maskmill.data.store.corpus import Corpus
from maskmill.errors import MaskmillError
from maskmill.models.base import Model
from maskmill.models.packing import pack_examples, to_device
from maskmill.scoring.joint import pairs_per_batch


@torch.inference_mode()
def predict_classes(
    model: Model, corpus: Corpus, rank: int = 0, ranks: int = 1
) -> NDArray[np.int64]:
    """Ranks share out the batches and all get the whole result. Each example is predicted once."""
    device, size = model.device, pairs_per_batch(model)
    predictions = torch.zeros(len(corpus), dtype=torch.long, device=device)
    for start in range(rank * size, len(corpus), ranks * size):
        examples = np.arange(start, min(start + size, len(corpus)))
        images = corpus.images(corpus.image_rows[examples].ravel())
        inputs = to_device(pack_examples(*corpus.texts(examples), images), device)
        logits = model.eval().class_logits(inputs)
        if not logits.isfinite().all():
            raise MaskmillError("The model gave a logit that is not finite, so it has no accuracy.")
        predictions[start : start + size] = logits.argmax(dim=1)
    if ranks > 1:
        distributed.barrier()  # This waits for the slowest rank. The sum would give up on it.
        distributed.add_up(predictions)
    return predictions.cpu().numpy()
