"""How well ViLEM finds edited words, with the caption's own image and with another."""

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import spaced
from maskmill.data.stream import other_examples
from maskmill.masking import Draws
from maskmill.masking.editing import Editing
from maskmill.models.packing import pad_images, pad_texts, to_device
from maskmill.models.vilem.model import DualEncoder
from maskmill.runs.result import Score
from maskmill.scoring.dual import batches

_CAPTIONS = 1000
_COMMON_EDITING = Editing(0.15)


def average_precision(scores: NDArray[np.floating], positive: NDArray[np.bool_]) -> float:
    """In percent: the mean, over the positives, of the precision among all that score as high."""
    as_high, positives_as_high = (
        len(some) - np.searchsorted(np.sort(some), scores[positive])
        for some in (scores, scores[positive])
    )
    return 100 * float((positives_as_high / as_high).mean())


@torch.inference_mode()
def detection_scores(model: DualEncoder, corpus: Corpus) -> list[Score]:
    """On the local path, among the words that can be edited. Every model gets the same edits."""
    edits, image_of = corpus.edits, corpus.image_rows[:, 0]
    assert edits is not None
    examples = spaced(len(corpus), _CAPTIONS)
    draws, lengths = Draws.keyed(0, 0, examples), corpus.texts(examples)[1]
    edited = edits.edit(corpus.rows[examples], _COMMON_EDITING, draws)
    if not edited.changed.any() or (image_of == image_of[0]).all():
        return []
    judged, values = edits.eligible(corpus.rows[examples]), {}
    others = other_examples(image_of, examples, draws, 1)[:, 0]
    for metric, shown in (("detection_ap", examples), ("detection_ap_shuffled", others)):
        doubt = np.zeros(judged.shape, np.float32)
        for part in batches(np.arange(len(examples))):
            images = pad_images(corpus.images(image_of[shown[part]]), model.image_form)
            states = model.eval().encode_images(images.values.to(model.device))
            ids, mask = to_device(pad_texts(edited.token_ids[part], lengths[part]), model.device)
            logits = model.detect(model.fuse_text(ids, mask, states, local=True)).cpu().numpy()
            doubt[part, : logits.shape[1]] = logits[..., 0] - logits[..., 1]
        values[metric] = average_precision(doubt[judged], edited.changed[judged])
    share = 100 * float(edited.changed[judged].mean())
    return [
        {"metric": metric, "value": value, "baseline": share, "queries": int(judged.sum())}
        for metric, value in values.items()
    ]
