"""How much a pretrained model's guesses at masked tokens owe to the image."""

import numpy as np
import torch

from maskmill.data.corpus import Corpus
from maskmill.data.packing import pack_examples, to_device
from maskmill.data.pretrain_batches import Masking
from maskmill.data.store import spaced
from maskmill.data.stream import other_examples
from maskmill.evaluation.all_pairs import pairs_per_batch
from maskmill.masking import Captions, Draws
from maskmill.vilt.model import Vilt

_CAPTIONS = 1000


@torch.inference_mode()
def masked_accuracy(model: Vilt, corpus: Corpus, masking: Masking) -> dict[str, float] | None:
    """Top-1 accuracy on masked tokens, in percent, with each caption's own image and with another.

    Every selected token becomes [MASK]. Captions, masks and wrong images depend on no run's seed.
    """
    examples = spaced(len(corpus), _CAPTIONS)
    store, rows, image_of = corpus.store, corpus.rows[examples], corpus.image_rows[:, 0]
    groups = None if corpus.groups is None else corpus.groups[rows]
    captions = Captions(store.word_ids[rows], store.classes[rows], groups)
    draws, (clean, lengths) = Draws.keyed(0, 0, examples), corpus.texts(examples)
    selected = masking.select(captions, clean, store.tokenizer, draws)
    if not selected.any() or (image_of == image_of[0]).all():
        return None
    hidden = np.where(selected, store.tokenizer.mask_id, clean)
    shown = {
        "true_image": examples,
        "other_image": other_examples(image_of, examples, draws, 1)[:, 0],
    }
    device, right = model.eval().transformer.cls_token.device, dict.fromkeys(shown, 0)
    for start in range(0, len(examples), size := min(64, pairs_per_batch(model))):
        part = slice(start, start + size)
        places = np.nonzero(selected[part])
        labels = model.mlm_score.class_of[torch.from_numpy(clean[part][places]).long().to(device)]
        for name, owners in shown.items() if len(labels) else ():
            images = corpus.patches(image_of[owners[part]])
            inputs = to_device(pack_examples(hidden[part], lengths[part], images), device)
            read = inputs.pairs.starts[places[0]] + torch.from_numpy(places[1]).to(device)
            right[name] += int((model.mlm_score(model(inputs, read)).argmax(dim=1) == labels).sum())
    tokens = int(selected.sum())
    return {name: 100 * count / tokens for name, count in right.items()} | {"tokens": tokens}
