"""Trying a user's strategy on a few captions, before any run depends on it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from maskmill.masking.captions import Captions, class_number
from maskmill.masking.draws import Draws
from maskmill.masking.plugin import PluginStrategy, bind
from maskmill.masking.strategies import select

# Each token is written as token/tag/PMI group. The lengths differ, down to a single token.
_CAPTIONS = (
    "a/DET/0 snow/NOUN/1 ##board/NOUN/1 ##er/NOUN/1 in/ADP/2 navy/ADJ/3 blue/ADJ/3 jumps/VERB/4",
    "two/NUM/0 red/ADJ/1 dogs/NOUN/2 run/VERB/3 quickly/ADV/4 ./PUNCT/5",
    "paris/PROPN/0",
)


def _captions() -> Captions:
    """Return a padded batch with eight copies of each of _CAPTIONS."""
    rows = [[token.split("/") for token in caption.split()] for caption in _CAPTIONS] * 8
    shape = (len(rows), 2 + max(map(len, rows)))
    word_ids, classes, group_ids = np.full((3, *shape), -1)
    tokens = np.full(shape, "[PAD]", "U8")
    for n, row in enumerate(rows):
        pieces, tags, groups = zip(*row, strict=True)
        inner = slice(1, 1 + len(row))  # between [CLS] and [SEP]
        tokens[n, : len(row) + 2] = ["[CLS]", *pieces, "[SEP]"]
        word_ids[n, inner] = np.cumsum([not piece.startswith("##") for piece in pieces]) - 1
        classes[n, inner] = [class_number(tag) for tag in tags]
        group_ids[n, inner] = [int(group) for group in groups]
    token_ids = np.unique(tokens, return_inverse=True)[1].reshape(shape)
    return Captions(word_ids, classes, group_ids, tokens, token_ids)


def is_repeatable(
    strategy: PluginStrategy, rates: Iterable[float], options: Mapping[str, object] | None = None
) -> bool:
    """Return whether the strategy selects the same tokens when called twice at each rate.

    Any other fault raises an InputError. A strategy that needs the corpus, the images or the model
    is only loaded, and counts as repeatable.
    """
    strategy.load()
    bound = bind(strategy, {"step": 0, "steps": 100}, options)
    if bound is None:
        return True
    captions = _captions() if strategy.needs_pmi else replace(_captions(), group_ids=None)
    draws = Draws.keyed(0, 0, np.arange(len(captions.word_ids)))
    twice = [[select(captions, bound, rate, draws) for _ in range(2)] for rate in rates]
    return all(np.array_equal(first, again) for first, again in twice)
