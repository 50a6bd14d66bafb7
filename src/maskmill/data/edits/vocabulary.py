"""Which of a tokenizer's tokens ViLEM may edit."""

import numpy as np
from numpy.typing import NDArray

from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.masking.editing import FUNCTION_WORDS, one_piece_words


class Editable:
    """Finds the words that may be edited, in texts that `tokenizer` has encoded."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self.pieces = tokenizer.wordpieces
        self._alphanumeric = np.array([piece.isalnum() for piece in self.pieces])
        self._function_word = np.array([piece.lower() in FUNCTION_WORDS for piece in self.pieces])

    def words(
        self, token_ids: NDArray, word_ids: NDArray, function_words: bool = True
    ) -> NDArray[np.bool_]:
        """Return (texts, tokens), True at the alphanumeric words that are a single token.

        Without `function_words`, articles and prepositions are left out.
        """
        allowed = function_words | ~self._function_word[token_ids]
        return one_piece_words(word_ids) & self._alphanumeric[token_ids] & allowed
