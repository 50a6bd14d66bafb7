"""How much a pretrained model's guesses at masked tokens owe to the image."""

import numpy as np
import torch

from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import spaced
from maskmill.data.stream import other_examples
from maskmill.masking import Draws
from maskmill.models.base import Model
from maskmill.models.packing import pack_examples, to_device
from maskmill.scoring.joint import pairs_per_batch
from maskmill.training.corruption import Corruption, Masking
from maskmill.training.step import Step

_CAPTIONS = 1000


@torch.inference_mode()
def masked_accuracy(
    model: Model, corpus: Corpus, masking: Masking, steps: int = 1
) -> tuple[float, float, int] | None:
    """Return the top-1 accuracy on masked tokens, in percent, with each caption's own image and
    with another, and the number of those tokens.

    Every selected token becomes [MASK]. Captions, masks and wrong images depend on no run's seed.
    A strategy that changes with the step is asked as at the last of `steps`.
    """
    examples = spaced(len(corpus), _CAPTIONS)
    store, image_of = corpus.store, corpus.image_rows[:, 0]
    draws = Draws.keyed(0, 0, examples)
    corruption = Corruption(masking.without_schedule())
    step = Step([corpus], corruption, examples, draws, 0, steps - 1, steps, model=model, alone=True)
    clean, lengths, selected = step.token_ids, step.lengths, step.selected
    if not selected.any() or (image_of == image_of[0]).all():
        return None
    hidden = np.where(selected, store.tokenizer.mask_id, clean)
    shown = {
        "true_image": examples,
        "other_image": other_examples(image_of, examples, draws, 1)[:, 0],
    }
    device, right = model.eval().device, dict.fromkeys(shown, 0)
    for start in range(0, len(examples), size := min(64, pairs_per_batch(model))):
        part = slice(start, start + size)
        places = np.nonzero(selected[part])
        labels = model.mlm_score.class_of[torch.from_numpy(clean[part][places]).long().to(device)]
        for name, owners in shown.items() if len(labels) else ():
            images = corpus.images(image_of[owners[part]])
            inputs = to_device(pack_examples(hidden[part], lengths[part], images), device)
            read = inputs.pairs.starts[places[0]] + torch.from_numpy(places[1]).to(device)
            right[name] += int((model.mlm_score(model(inputs, read)).argmax(dim=1) == labels).sum())
    tokens = int(selected.sum())
    return 100 * right["true_image"] / tokens, 100 * right["other_image"] / tokens, tokens
