"""Score how well ViLEM finds edited words, given the caption's own image or a wrong one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core.result import Score
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import evenly_spaced
from maskmill.data.stream import other_examples
from maskmill.masking import Draws
from maskmill.masking.editing import Editing
from maskmill.models.packing import pad_images, pad_texts, to_device
from maskmill.scoring.dual import batches

_CAPTIONS = 1000  # at most this many are scored
_COMMON_EDITING = Editing(0.15)


def average_precision(scores: NDArray[np.floating], positive: NDArray[np.bool_]) -> float:
    """Return the average precision, in percent.

    It is the mean, over the positives, of the precision among all items that score at least as
    high as that positive.
    """
    thresholds = scores[positive]
    items_as_high = len(scores) - np.searchsorted(np.sort(scores), thresholds)
    positives_as_high = len(thresholds) - np.searchsorted(np.sort(thresholds), thresholds)
    return 100 * float((positives_as_high / items_as_high).mean())


@torch.inference_mode()
def detection_scores(model: Any, corpus: Corpus) -> list[Score]:
    """Return the average precision of detecting edits, with the true images and with wrong ones.

    `model` is ViLEM's DualEncoder, which is not imported, as that would load timm in every job.

    It is measured on the local path, among the words that can be edited. Every model gets the same
    edits. The result is empty if no word was edited, or if the corpus has only one image.
    """
    edits = corpus.edits
    image_of = corpus.image_rows[:, 0]
    assert edits is not None
    examples = evenly_spaced(len(corpus), _CAPTIONS)
    draws = Draws.keyed(0, 0, examples)
    lengths = corpus.texts(examples)[1]
    edited = edits.edit(corpus.rows[examples], _COMMON_EDITING, draws)
    if not edited.changed.any() or (image_of == image_of[0]).all():
        return []

    eligible = edits.eligible(corpus.rows[examples])
    others = other_examples(image_of, examples, draws, 1)[:, 0]
    values = {}
    for metric, image_examples in (("detection_ap", examples), ("detection_ap_shuffled", others)):
        edit_log_odds = np.zeros(eligible.shape, np.float32)
        for rows in batches(np.arange(len(examples))):
            images = pad_images(corpus.images(image_of[image_examples[rows]]), model.image_form)
            states = model.eval().encode_images(images.values.to(model.device))
            ids, mask = to_device(pad_texts(edited.token_ids[rows], lengths[rows]), model.device)
            logits = model.detect(model.fuse_text(ids, mask, states, local=True)).cpu().numpy()
            edit_log_odds[rows, : logits.shape[1]] = logits[..., 0] - logits[..., 1]
        values[metric] = average_precision(edit_log_odds[eligible], edited.changed[eligible])

    chance = 100 * float(edited.changed[eligible].mean())
    return [
        {"metric": metric, "value": value, "baseline": chance, "queries": int(eligible.sum())}
        for metric, value in values.items()
    ]
