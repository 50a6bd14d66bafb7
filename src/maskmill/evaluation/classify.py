"""A model's predicted class for every example of a split."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.corpus import Corpus
from maskmill.data.packing import pack_examples, to_device
from maskmill.errors import MaskmillError
from maskmill.evaluation.all_pairs import pairs_per_batch
from maskmill.vilt.model import Vilt


@torch.inference_mode()
def predict_classes(
    model: Vilt, corpus: Corpus, rank: int = 0, ranks: int = 1
) -> NDArray[np.int64]:
    """Ranks share out the batches and all get the whole result. Each example is predicted once."""
    device, size = model.transformer.cls_token.device, pairs_per_batch(model)
    predictions = torch.zeros(len(corpus), dtype=torch.long, device=device)
    for start in range(rank * size, len(corpus), ranks * size):
        examples = np.arange(start, min(start + size, len(corpus)))
        images = corpus.patches(corpus.image_rows[examples].ravel())
        inputs = to_device(pack_examples(*corpus.texts(examples), images), device)
        logits = model.eval().class_logits(inputs)
        if not logits.isfinite().all():
            raise MaskmillError("The model gave a logit that is not finite, so it has no accuracy.")
        predictions[start : start + size] = logits.argmax(dim=1)
    if ranks > 1:
        torch.distributed.all_reduce(predictions)
    return predictions.cpu().numpy()
