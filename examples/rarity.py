"""A strategy that masks rare tokens more often than common ones."""

import numpy as np


def rare(captions, rate, draws, *, corpus, power=0.5):
    """A token's chance falls with its count in the corpus, to the `power`.

    A caption's chances add up to `rate` times its length, unless some reach 1. The form
    `rarity:rare_matched` has that rate exactly.
    """
    weight = (1.0 + corpus.token_counts[captions.token_ids]) ** -power * captions.maskable
    budget = rate * captions.maskable.sum(axis=1, keepdims=True)
    chance = budget * weight / np.maximum(weight.sum(axis=1, keepdims=True), 1e-30)
    return draws.uniform("rare", weight.shape[1]) < chance


rare.needs_pmi = False  # It reads no `captions.group_ids`, so no PMI table is built for it.
