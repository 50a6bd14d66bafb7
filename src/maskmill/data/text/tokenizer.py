"""Tokenizers, and captions as token and word numbers."""

import itertools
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


class TextTokenizer:
    """Any fast tokenizer that has a mask token. Special tokens typed in a text are ordinary text.

    Every text gets one special token before it and one after, which the code calls [CLS] and [SEP].
    """

    def __init__(self, definition: str, origin: str = "the tokenizer") -> None:
        self.definition = definition
        try:
            self._tokenizer: Any = Tokenizer.from_str(definition)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{origin}: not a tokenizer.json ({error}). Get it again.") from None
        self._tokenizer.no_padding()
        self._is_wordpiece = isinstance(self._tokenizer.model, models.WordPiece)
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: n for n, token in added.items() if token.special}
        for token in SPECIAL_TOKENS:
            if (number := self._tokenizer.token_to_id(token)) is not None:
                self._special[token] = number
        mask = self._special_named("mask")
        first, last = (
            self._special_named("cls", "s", "bos"),
            self._special_named("sep", "/s", "eos"),
        )
        if not (mask and first and last):
            lacking = "no tokens to begin and end a text" if mask else "no mask token"
            raise InputError(
                f"{origin}: this tokenizer has {lacking}. Set text.tokenizer to that of a masked "
                "language model, such as google-bert/bert-base-uncased or FacebookAI/roberta-base."
            )
        ends = [self._special[first], self._special[last]]
        if self._tokenizer.encode("").ids != ends:
            self._tokenizer.post_processor = processors.BertProcessing(
                (last, ends[1]), (first, ends[0])
            )
        self.mask_token: str = mask
        self.mask_id: int = self._special[mask]
        self.pad_id: int = self._special[self._special_named("pad") or last]
        self.unknown_id: int = self._special.get(self._special_named("unk") or "", -1)
        self.size: int = self._tokenizer.get_vocab_size()

    def _special_named(self, *names: str) -> str | None:
        """Return the first special token with one of these names, in any brackets and case."""
        by_name = {token.strip("[]<>|").lower(): token for token in self._special}
        return next((by_name[name] for name in names if name in by_name), None)

    @property
    def is_bert_like(self) -> bool:
        return self._is_wordpiece and all(token in self._special for token in SPECIAL_TOKENS)

    @classmethod
    def from_pieces(cls, pieces: Sequence[str]) -> "TextTokenizer":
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
        special = SPECIAL_TOKENS if self.is_bert_like else self._special
        return np.sort(
            [
                number
                for piece, number in self._tokenizer.get_vocab().items()
                if piece not in special and not re.fullmatch(r"\[unused\d+\]", piece)
            ]
        )

    @cached_property
    def spelling(self) -> NDArray[np.str_]:
        """Each token's text, by its id."""
        return np.array(self.pieces(range(self.size)))

    @cached_property
    def wordpieces(self) -> list[str]:
        """Each token as a BERT would write it: with ## unless it begins a word."""
        pieces = self.pieces(range(self.size))
        if self._is_wordpiece:
            return pieces
        begins = (self._tokenizer.id_to_token(n).startswith(("Ġ", "▁")) for n in range(self.size))
        return [p if first else f"##{p}" for p, first in zip(pieces, begins, strict=True)]

    def encode(self, texts: Sequence[str], max_tokens: int, keep_masks: bool = False) -> Encoded:
        """Tokenize and truncate. With `keep_masks`, a typed [MASK] is the mask token."""
        self._tokenizer.encode_special_tokens = not keep_masks
        if keep_masks:
            texts = [text.replace("[MASK]", self.mask_token) for text in texts]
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
            numbers, offsets = self._words_of(texts[row], tokens)
            encoded.word_ids[row, 1 : end - 1] = numbers
            encoded.offsets[row, 1 : end - 1] = offsets
        if not keep_masks and (unknown := self._special_named("unk")):
            # SentencePiece also lists its special tokens as pieces, and so finds them in a text.
            typed = np.isin(encoded.token_ids, list(self._special.values()))
            encoded.token_ids[typed & (encoded.word_ids >= 0)] = self._special[unknown]
        return encoded

    def count_unknown(self, token_ids: NDArray, word_ids: NDArray) -> tuple[int, int]:
        """Return how many of these texts' tokens are [UNK], and how many they have."""
        return int((token_ids[word_ids >= 0] == self.unknown_id).sum()), int((word_ids >= 0).sum())

    def _words_of(self, text: str, tokens: Any) -> tuple[list[int], list[int]]:
        """Return each inner token's word number, and where in the text it starts.

        Other tokenizers than WordPiece keep spaces in their tokens. A token then starts at its
        first other character, and one that is only spaces belongs to the next word.
        """
        given, starts = tokens.word_ids[1:-1], [start for start, _ in tokens.offsets[1:-1]]
        if self._is_wordpiece:
            return given, starts
        starts = [len(text) - len(text[start:].lstrip()) for start in starts]
        numbers = [0] * len(starts)
        for n in range(1, len(starts)):
            moved = starts[n - 1] < starts[n] < len(text)
            begins = moved and (given[n] != given[n - 1] or text[starts[n] - 1].isspace())
            numbers[n] = numbers[n - 1] + begins
        return numbers, starts

    def words(self, text: str) -> list[str]:
        """The lower-cased words that `Encoded.word_ids` numbers. Punctuation marks are words."""
        if self._is_wordpiece:
            normalizer = self._tokenizer.normalizer
            normal = normalizer.normalize_str(text) if normalizer else text
            cut = self._tokenizer.pre_tokenizer.pre_tokenize_str(normal)
            return [word.lower() for word, _ in cut]
        text = f" {text}"  # A word is cut as it is in the middle of a caption.
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        numbers, starts = self._words_of(text, self._tokenizer.encode(text))
        firsts = [start for n, start in enumerate(starts) if n == 0 or numbers[n] > numbers[n - 1]]
        words = (text[a:b].strip().lower() for a, b in itertools.pairwise([*firsts, len(text)]))
        return [word for word in words if word]

    def pieces(self, ids: Sequence[int] | NDArray[np.integer]) -> list[str]:
        """Return each token as text: "##board" for WordPiece, and else "board", with no space."""
        if self._is_wordpiece:
            return [self._tokenizer.id_to_token(int(number)) for number in ids]
        alone = [[int(number)] for number in ids]
        return [p.strip() for p in self._tokenizer.decode_batch(alone, skip_special_tokens=False)]
