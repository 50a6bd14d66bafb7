"""A probe of how much a pretrained model uses the image to predict masked tokens."""

import numpy as np
import torch

from maskmill.core import watchdog
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import evenly_spaced
from maskmill.data.stream import other_examples
from maskmill.masking import Draws
from maskmill.models.base import Model
from maskmill.models.packing import pack_examples, to_device
from maskmill.scoring.joint import pairs_per_batch
from maskmill.training.corruption import Masking
from maskmill.training.step import Step

_CAPTIONS = 1000


@torch.inference_mode()
def masked_accuracy(
    model: Model, corpus: Corpus, masking: Masking, steps: int = 1
) -> tuple[float, float, int] | None:
    """Return (accuracy with the true image, accuracy with another image, masked tokens).

    Accuracies are top-1 on the masked tokens, in percent. Return None if no token is selected, or
    if the corpus has only one image.

    Every selected token becomes [MASK]. The captions, masks and wrong images do not depend on the
    run's seed. A strategy that changes with the step is called as at the last of `steps`.
    """
    examples = evenly_spaced(len(corpus), _CAPTIONS)
    store = corpus.store
    image_of = corpus.image_rows[:, 0]
    draws = Draws.keyed(0, 0, examples)
    masking = masking.without_schedule()
    step = Step([corpus], masking, examples, draws, 0, steps - 1, steps, model=model, alone=True)
    clean = step.token_ids
    lengths = step.lengths
    selected = step.selected
    if not selected.any() or (image_of == image_of[0]).all():
        return None
    assert store.tokenizer.mask_id is not None  # A model with an MLM head has a mask token.
    masked_ids = np.where(selected, store.tokenizer.mask_id, clean)
    # For each caption, the example whose image is shown with it.
    image_sources = {
        "true_image": examples,
        "other_image": other_examples(image_of, examples, draws, 1)[:, 0],
    }
    device = model.eval().device
    correct = dict.fromkeys(image_sources, 0)
    batch_size = min(64, pairs_per_batch(model))
    for start in range(0, len(examples), batch_size):
        watchdog.feed()
        part = slice(start, start + batch_size)
        positions = np.nonzero(selected[part])
        true_ids = torch.from_numpy(clean[part][positions]).long().to(device)
        labels = model.mlm_score.class_of[true_ids]
        if not len(labels):
            continue
        for name, sources in image_sources.items():
            images = corpus.images(image_of[sources[part]])
            inputs = to_device(pack_examples(masked_ids[part], lengths[part], images), device)
            read = inputs.pairs.starts[positions[0]] + torch.from_numpy(positions[1]).to(device)
            predicted = model.mlm_score(model(inputs, read)).argmax(dim=1)
            correct[name] += int((predicted == labels).sum())
    tokens = int(selected.sum())
    return 100 * correct["true_image"] / tokens, 100 * correct["other_image"] / tokens, tokens
