"""Questions and statements: the class that a model predicts for each, and its credit."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core import distributed, watchdog
from maskmill.core.errors import Diverged
from maskmill.data.store.corpus import Corpus
from maskmill.data.text.answers import answer_score, class_of
from maskmill.models.base import Model
from maskmill.models.packing import pack_examples, to_device
from maskmill.scoring.joint import pairs_per_batch
from maskmill.scoring.outcomes import Columns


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
        watchdog.feed()
        examples = np.arange(start, min(start + batch_size, len(corpus)))
        images = corpus.images(corpus.image_rows[examples].ravel())
        inputs = to_device(pack_examples(*corpus.texts(examples), images), device)
        logits = model.eval().class_logits(inputs)
        if not logits.isfinite().all():
            raise Diverged("The model gave a logit that is not finite, so it has no accuracy.")
        predictions[start : start + batch_size] = logits.argmax(dim=1)
    if world_size > 1:
        # The barrier has a long timeout. The sum alone could time out on the slowest rank.
        distributed.barrier()
        distributed.all_reduce_sum(predictions)
    return predictions.cpu().numpy()


def question_outcomes(predicted: Sequence[str], corpus: Corpus, training: Corpus) -> Columns | None:
    """Return each question's prediction and credit, or None if the split has no true answers.

    Credit runs from 0 to 1. The baseline gives the commonest answer of `training` every time.
    """
    truth = corpus.values("answers")
    if not all(truth):  # Only a test server has these answers.
        return None
    own = corpus.store.has_own_questions
    commonest = class_of(Counter(training.each("consensus")).most_common(1)[0][0], own)
    credit = [answer_score(*pair, own) for pair in zip(predicted, truth, strict=True)]
    return {
        "prediction": np.array(predicted),
        "credit": np.array(credit) / 100,
        "baseline": np.array([answer_score(commonest, answers, own) for answers in truth]) / 100,
    }


def statement_outcomes(
    predicted: Sequence[int], labels: Sequence[int], groups: Sequence[str], commonest: int
) -> Columns:
    """Return each statement's prediction, credit and group. The baseline predicts `commonest`."""
    return {
        "prediction": np.where(predicted, "true", "false"),
        "credit": np.equal(predicted, labels).astype(float),
        "baseline": np.equal(commonest, labels).astype(float),
        "group": np.unique(groups, return_inverse=True)[1],
    }
