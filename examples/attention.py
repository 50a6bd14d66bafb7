"""A strategy that masks the tokens which the model attends to most."""

import numpy as np


def attended(captions, rate, draws, *, model, step, steps, warmup=0.1):
    """Draw `rate` of a caption's tokens, each in proportion to the attention that [CLS] gives it.

    An untrained model's attention says little, so the first steps draw uniformly.
    """
    attention = model.attention() if step >= warmup * steps else 1.0
    # The tokens with the lowest keys are a weighted sample without replacement.
    waiting = -np.log1p(-draws.uniform("attended", captions.maskable.shape[1]))
    keys = np.where(captions.maskable, waiting / np.maximum(attention, 1e-12), np.inf)
    budget = rate * captions.maskable.sum(axis=1, keepdims=True) + draws.uniform("budget", 1)
    return keys.argsort(axis=1).argsort(axis=1) < np.floor(budget)


attended.needs_pmi = False
