"""Trying a user's strategy on a few captions or images, before any run depends on it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.plugin_inputs import only_named_files, with_option_files
from maskmill.core.plugins import Plugin
from maskmill.masking.captions import Captions, class_number
from maskmill.masking.draws import Draws
from maskmill.masking.patches import select_patches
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


def require_repeatable(strategy: Plugin, selections: Callable[[], NDArray[np.bool_]]) -> None:
    """Refuse a strategy if `selections`, which calls it on fixed input, gives other results."""
    is_declared = getattr(strategy.load(), "repeatable", True) is False
    if not is_declared and not np.array_equal(selections(), selections()):
        function = strategy.name.partition(":")[2]
        raise InputError(
            f"{strategy.file}: {strategy} selects other tokens each time it is asked, so its runs "
            "could be neither repeated nor resumed exactly. Take random numbers from its argument "
            f"`draws`. If it must keep a state, write `{function}.repeatable = False` below it."
        )


def try_strategy(
    strategy: PluginStrategy, rate: float, options: Mapping[str, object] | None = None
) -> None:
    """Raise an InputError if the strategy has a fault that shows on a few captions.

    A strategy that needs the corpus, the images or the model is only loaded.
    """
    strategy.load()
    bound = bind(strategy, {"step": 0, "steps": 100}, options)
    if bound is None:
        return
    captions = _captions() if strategy.needs_pmi else replace(_captions(), group_ids=None)
    draws = Draws.keyed(0, 0, np.arange(len(captions.word_ids)))
    with only_named_files([with_option_files(strategy, (options or {}).values())]):
        require_repeatable(strategy, lambda: select(captions, bound, rate, draws))


def try_image_strategy(
    strategy: Plugin, rate: float, images: list[NDArray], patch: int | None = None
) -> bool:
    """Return whether a user's strategy hides any patch of `images`. Raise if it has a fault."""
    draws = Draws.keyed(0, 0, np.arange(len(images)))
    first, second = (select_patches(images, strategy, rate, draws, patch) for _ in range(2))
    if not all(map(np.array_equal, first, second)):
        raise InputError(
            f"{strategy.file}: {strategy} selects other patches each time it is asked, so its runs "
            "could be neither repeated nor resumed exactly. Take random numbers from `draws`."
        )
    return any(hidden.any() for hidden in first)
