"""Trying a user's strategy on a few captions, before any run depends on it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from maskmill.masking.captions import Captions, class_number
from maskmill.masking.draws import Draws
from maskmill.masking.plugin import PluginStrategy, bind
from maskmill.masking.strategies import select

# token/class/group, of unequal lengths down to one token.
_CAPTIONS = (
    "a/DET/0 snow/NOUN/1 ##board/NOUN/1 ##er/NOUN/1 in/ADP/2 navy/ADJ/3 blue/ADJ/3 jumps/VERB/4",
    "two/NUM/0 red/ADJ/1 dogs/NOUN/2 run/VERB/3 quickly/ADV/4 ./PUNCT/5",
    "paris/PROPN/0",
)


def _captions() -> Captions:
    rows = [[token.split("/") for token in caption.split()] for caption in _CAPTIONS] * 8
    shape = len(rows), 2 + max(map(len, rows))
    (words, classes, groups), tokens = np.full((3, *shape), -1), np.full(shape, "[PAD]", "U8")
    for n, row in enumerate(rows):
        (pieces, tags, numbers), inner = zip(*row, strict=True), slice(1, 1 + len(row))
        tokens[n, : len(row) + 2] = ["[CLS]", *pieces, "[SEP]"]
        words[n, inner] = np.cumsum([not piece.startswith("##") for piece in pieces]) - 1
        classes[n, inner], groups[n, inner] = [*map(class_number, tags)], [*map(int, numbers)]
    token_ids = np.unique(tokens, return_inverse=True)[1].reshape(shape)
    return Captions(words, classes, groups, tokens, token_ids)


def is_repeatable(
    strategy: PluginStrategy, rates: Iterable[float], options: Mapping[str, object] | None = None
) -> bool:
    """Does it select the same when asked twice? Any other fault raises an InputError.

    A strategy that needs the corpus, the images or the model is loaded, and not tried.
    """
    strategy.load()
    bound = bind(strategy, {"step": 0, "steps": 100}, options)
    if bound is None:
        return True
    captions = _captions() if strategy.needs_pmi else replace(_captions(), group_ids=None)
    draws = Draws.keyed(0, 0, np.arange(len(captions.word_ids)))
    twice = [[select(captions, bound, rate, draws) for _ in range(2)] for rate in rates]
    return all(np.array_equal(first, again) for first, again in twice)
