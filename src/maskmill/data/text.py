"""WordPiece tokenizers, and captions as token and word numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from maskmill.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class Encoded:
    """Arrays of shape (texts, max_tokens). All but `token_ids` have -1 where there is no word."""

    token_ids: NDArray[np.int32]
    word_ids: NDArray[np.int8]
    offsets: NDArray[np.int32]  # where each token starts in its text
    lengths: NDArray[np.int64]  # (texts,): tokens, with [CLS] and [SEP]


class WordPieces:
    """A BERT-style tokenizer. Special tokens typed in a text count as ordinary text."""

    def __init__(self, definition: str, origin: str = "the tokenizer") -> None:
        self.definition = definition
        try:
            self._tokenizer: Any = Tokenizer.from_str(definition)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{origin}: not a tokenizer.json ({error}). Get it again.") from None
        ids: list[Any] = [self._tokenizer.token_to_id(token) for token in SPECIAL_TOKENS]
        if None in ids or self._tokenizer.encode("").ids != ids[2:4]:
            raise InputError(
                f"{origin}: maskmill needs a BERT-style tokenizer, with "
                f"{', '.join(SPECIAL_TOKENS)}. Use one such as google-bert/bert-base-uncased."
            )
        self.pad_id: int = ids[0]
        self.mask_id: int = ids[4]
        self.size: int = self._tokenizer.get_vocab_size()
        self._tokenizer.no_padding()

    @classmethod
    def from_pieces(cls, pieces: Sequence[str]) -> "WordPieces":
        """A tokenizer that treats text as bert-base-uncased does, with another vocabulary."""
        numbers = {piece: number for number, piece in enumerate([*SPECIAL_TOKENS, *pieces])}
        tokenizer = Tokenizer(models.WordPiece(numbers, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(
            ("[SEP]", numbers["[SEP]"]), ("[CLS]", numbers["[CLS]"])
        )
        tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
        return cls(tokenizer.to_str())

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        """Every id but the special and [unused...] ones."""
        return np.sort(
            [
                number
                for piece, number in self._tokenizer.get_vocab().items()
                if piece not in SPECIAL_TOKENS and not re.fullmatch(r"\[unused\d+\]", piece)
            ]
        )

    @cached_property
    def spelling(self) -> NDArray[np.str_]:
        """Each token's text, by its id."""
        return np.array(self.pieces(range(self.size)))

    def encode(self, texts: Sequence[str], max_tokens: int, keep_masks: bool = False) -> Encoded:
        """Tokenize and truncate. With `keep_masks`, a typed [MASK] is the mask token."""
        self._tokenizer.encode_special_tokens = not keep_masks
        self._tokenizer.enable_truncation(max_tokens)
        shape = (len(texts), max_tokens)
        encoded = Encoded(
            np.full(shape, self.pad_id, np.int32),
            np.full(shape, -1, np.int8),
            np.full(shape, -1, np.int32),
            np.zeros(len(texts), np.int64),
        )
        batches = (list(texts[start : start + 1000]) for start in range(0, len(texts), 1000))
        for row, tokens in enumerate(t for b in batches for t in self._tokenizer.encode_batch(b)):
            end = encoded.lengths[row] = len(tokens)
            encoded.token_ids[row, :end] = tokens.ids
            encoded.word_ids[row, 1 : end - 1] = tokens.word_ids[1:-1]
            encoded.offsets[row, 1 : end - 1] = [start for start, _ in tokens.offsets[1:-1]]
        return encoded

    def words(self, text: str) -> list[str]:
        """The lower-cased words that `Encoded.word_ids` numbers. Punctuation marks are words."""
        normalizer = self._tokenizer.normalizer
        normal = normalizer.normalize_str(text) if normalizer else text
        return [word.lower() for word, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(normal)]

    def pieces(self, ids: Sequence[int] | NDArray[np.integer]) -> list[str]:
        return [self._tokenizer.id_to_token(int(number)) for number in ids]
