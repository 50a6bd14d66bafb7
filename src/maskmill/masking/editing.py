"""Swapping words for plausible wrong ones (ViLEM), given a language model's candidates."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.masking.draws import Draws

SAMPLED_FROM = 20  # a replacement is drawn from this many of a word's best candidates
# This many are kept per word, so that SAMPLED_FROM are left once its synonyms are taken out.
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
    """Which words are edited, and what may replace them."""

    rate: float  # the probability that an eligible word is edited
    function_words: bool = True  # articles and prepositions may be edited
    synonyms: bool = True  # a word may be replaced by a synonym


@dataclass(frozen=True)
class Candidates:
    """The words that could replace each word, best first. A word is never its own candidate.

    Every array has the shape (words, CANDIDATES).
    """

    ids: NDArray[np.integer]  # token ids
    logits: NDArray[np.floating]  # -inf where the vocabulary has run out
    synonym: NDArray[np.bool_]  # whether the candidate is a synonym of the word


@dataclass(frozen=True)
class Edited:
    """A batch of captions after editing. Every array has the shape (batch, tokens)."""

    token_ids: NDArray[np.int64]
    changed: NDArray[np.bool_]  # True where a word was replaced
    synonym: NDArray[np.bool_]  # True where it was replaced by a synonym


def one_piece_words(word_ids: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Return (batch, tokens), True at the tokens that are a whole word.

    Editing only these keeps a caption's length.
    """
    padded = np.pad(word_ids, ((0, 0), (1, 1)), constant_values=-1)
    return (word_ids >= 0) & (word_ids != padded[:, :-2]) & (word_ids != padded[:, 2:])


def select_words(eligible: NDArray[np.bool_], rate: float, draws: Draws) -> NDArray[np.bool_]:
    """Pick each `eligible` token, (batch, tokens), with probability `rate`."""
    return eligible & (draws.uniform("edited words", eligible.shape[1]) < rate)


def replace_words(
    token_ids: NDArray[np.integer],
    selected: NDArray[np.bool_],
    candidates: Candidates,
    draws: Draws,
    synonyms: bool = True,
) -> Edited:
    """Replace each selected word by a draw from the softmax of its best candidates.

    token_ids, selected: (batch, tokens).
    candidates: one row per selected word, in the order of `token_ids[selected]`.
    synonyms: whether a synonym may be drawn.

    A word with no allowed candidate stays as it is.
    """
    allowed = np.isfinite(candidates.logits) & (synonyms | ~candidates.synonym)
    allowed &= allowed.cumsum(axis=1) <= SAMPLED_FROM
    logits = np.where(allowed, candidates.logits.astype(np.float64), -1e9)
    cumulative = (allowed * np.exp(logits - logits.max(axis=1, keepdims=True))).cumsum(axis=1)
    drawn = draws.uniform("edit", selected.shape[1])[selected] * cumulative[:, -1]
    chosen = np.arange(len(drawn)), (cumulative > drawn[:, None]).argmax(axis=1)
    edited = Edited(token_ids.astype(np.int64), np.zeros_like(selected), np.zeros_like(selected))
    has_candidate = allowed.any(axis=1)
    edited.changed[selected] = has_candidate
    edited.token_ids[edited.changed] = candidates.ids[chosen][has_candidate]
    edited.synonym[edited.changed] = candidates.synonym[chosen][has_candidate]
    return edited
