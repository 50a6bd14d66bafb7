"""Swapping words for plausible wrong ones (ViLEM), given a language model's candidates."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.draws import Draws

SAMPLED_FROM = 20
# Kept per word, so that SAMPLED_FROM are left once its synonyms are taken out.
CANDIDATES = 32
_ARTICLES = "a an the"
_PREPOSITIONS = (
    "aboard about above across after against along alongside amid amidst among amongst around as "
    "at atop before behind below beneath beside besides between beyond by despite down during "
    "except for from in inside into like near of off on onto opposite out outside over past per "
    "since through throughout till to toward towards under underneath until up upon versus via "
    "with within without"
)
FUNCTION_WORDS = frozenset(f"{_ARTICLES} {_PREPOSITIONS}".split())


@dataclass(frozen=True)
class Editing:
    rate: float
    function_words: bool = True  # articles and prepositions may be edited
    synonyms: bool = True  # a word may be replaced by a synonym


@dataclass(frozen=True)
class Candidates:
    """Arrays of shape (words, CANDIDATES), best first. A word is not among its own."""

    ids: NDArray[np.integer]
    logits: NDArray[np.floating]  # -inf where the vocabulary has run out
    synonym: NDArray[np.bool_]


@dataclass(frozen=True)
class Edited:
    """Arrays of shape (batch, tokens)."""

    token_ids: NDArray[np.int64]
    changed: NDArray[np.bool_]
    synonym: NDArray[np.bool_]


def one_piece_words(word_ids: NDArray[np.integer]) -> NDArray[np.bool_]:
    """The tokens that are a word on their own. Editing only these keeps a caption's length."""
    padded = np.pad(word_ids, ((0, 0), (1, 1)), constant_values=-1)
    return (word_ids >= 0) & (word_ids != padded[:, :-2]) & (word_ids != padded[:, 2:])


def select_words(eligible: NDArray[np.bool_], rate: float, draws: Draws) -> NDArray[np.bool_]:
    return eligible & (draws.uniform("edited words", eligible.shape[1]) < rate)


def replace_words(
    token_ids: NDArray[np.integer],
    selected: NDArray[np.bool_],
    candidates: Candidates,
    draws: Draws,
    synonyms: bool = True,
) -> Edited:
    """Draw from the softmax of each selected word's best candidates, which come in row order.

    A word with no candidate stays.
    """
    allowed = np.isfinite(candidates.logits) & (synonyms | ~candidates.synonym)
    allowed &= allowed.cumsum(axis=1) <= SAMPLED_FROM
    logits = np.where(allowed, candidates.logits.astype(np.float64), -1e9)
    weights = (allowed * np.exp(logits - logits.max(axis=1, keepdims=True))).cumsum(axis=1)
    drawn = draws.uniform("edit", selected.shape[1])[selected] * weights[:, -1]
    chosen = np.arange(len(drawn)), (weights > drawn[:, None]).argmax(axis=1)
    edited = Edited(token_ids.astype(np.int64), np.zeros_like(selected), np.zeros_like(selected))
    edited.changed[selected] = found = allowed.any(axis=1)
    edited.token_ids[edited.changed] = candidates.ids[chosen][found]
    edited.synonym[edited.changed] = candidates.synonym[chosen][found]
    return edited
