"""Tokenizers, and captions as token and word numbers."""

import itertools
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from maskmill.core.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class Encoded:
    """Tokenized texts. All arrays but `lengths` have the shape (texts, max_tokens).

    `word_ids` and `offsets` are -1 at [CLS], [SEP] and padding.
    """

    token_ids: NDArray[np.int32]
    word_ids: NDArray[np.int8]  # each token's word number within its text, from 0
    offsets: NDArray[np.int32]  # the character at which each token starts in its text
    lengths: NDArray[np.int64]  # (texts,): the number of tokens, with [CLS] and [SEP]


def definition_of(tokenizer: Any) -> str | None:
    """Return the tokenizer.json of one of transformers' tokenizers, or None if it can have none."""
    if type(tokenizer).__name__ == "SiglipTokenizer":  # transformers has no fast form of it.
        from transformers.convert_slow_tokenizer import SpmConverter

        class Converter(SpmConverter):
            handle_byte_fallback = True

        fast = Converter(tokenizer).converted()
        lower_case = [normalizers.Lowercase()] if tokenizer.do_lower_case else []
        punctuation = normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")
        spaces = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
        fast.normalizer = normalizers.Sequence([*lower_case, punctuation, *spaces, fast.normalizer])
        end = (tokenizer.eos_token, tokenizer.eos_token_id)
        fast.post_processor = processors.TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    elif hasattr(tokenizer, "backend_tokenizer"):
        fast = tokenizer.backend_tokenizer
    else:
        return None
    if tokenizer.pad_token:
        fast.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    return fast.to_str() if len(tokenizer) > len(tokenizer.all_special_ids) else None


class TextTokenizer:
    """Wraps any Hugging Face fast tokenizer that has a token to end a text.

    Every text gets one special token before it and one after, which the code calls [CLS] and [SEP].
    A tokenizer that puts none before a text, as SigLIP's, gets its last token there too.
    Special tokens that are typed in a text count as ordinary text.

    definition: the content of a tokenizer.json.
    origin: where it came from, for error messages.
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
        self._special_ids = {token.content: n for n, token in added.items() if token.special}
        for token in SPECIAL_TOKENS:
            number = self._tokenizer.token_to_id(token)
            if number is not None:
                self._special_ids[token] = number
        mask = self._special_named("mask")
        empty = self._tokenizer.encode("")
        added_ends = empty.tokens
        self._special_ids |= dict(zip(added_ends, empty.ids, strict=True))
        sep_token = self._special_named("sep", "/s", "eos") or next(reversed(added_ends), None)
        if not sep_token:
            raise InputError(
                f"{origin}: this tokenizer has no token to end a text. Set text.tokenizer to that "
                "of a text encoder, such as google-bert/bert-base-uncased or "
                "FacebookAI/roberta-base."
            )
        cls_token = self._special_named("cls", "s", "bos") or next(iter(added_ends), sep_token)
        end_ids = [self._special_ids[cls_token], self._special_ids[sep_token]]
        if self._tokenizer.encode("").ids != end_ids:
            self._tokenizer.post_processor = processors.BertProcessing(
                (sep_token, end_ids[1]), (cls_token, end_ids[0])
            )
        self.mask_token = mask
        self.mask_id = self._special_ids[mask] if mask else None
        self.pad_id: int = self._special_ids[self._special_named("pad") or sep_token]
        self.unknown_id: int = self._special_ids.get(self._special_named("unk") or "", -1)
        self.size: int = self._tokenizer.get_vocab_size()

    def _special_named(self, *names: str) -> str | None:
        """Return the first special token with one of these names, in any brackets and case."""
        by_name = {token.strip("[]<>|").lower(): token for token in self._special_ids}
        return next((by_name[name] for name in names if name in by_name), None)

    @property
    def is_bert_like(self) -> bool:
        """Whether this is a WordPiece tokenizer with all of BERT's special tokens."""
        return self._is_wordpiece and all(token in self._special_ids for token in SPECIAL_TOKENS)

    @classmethod
    def from_pieces(cls, pieces: Sequence[str]) -> "TextTokenizer":
        """Return a tokenizer like bert-base-uncased's, with `pieces` as its vocabulary."""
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
        """The sorted ids of all tokens but the special and [unused...] ones."""
        special = SPECIAL_TOKENS if self.is_bert_like else self._special_ids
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
        wordpieces = []
        for number, piece in enumerate(pieces):
            # Byte-level BPE marks the start of a word with Ġ, and SentencePiece with ▁.
            # CLIP's marks only the end, so a token with that mark is taken for a whole word.
            begins_word = re.search("^[Ġ▁]|</w>$", self._tokenizer.id_to_token(number))
            wordpieces.append(piece if begins_word else f"##{piece}")
        return wordpieces

    def encode(self, texts: Sequence[str], max_tokens: int, keep_masks: bool = False) -> Encoded:
        """Tokenize the texts, and truncate or pad each to `max_tokens`, with [CLS] and [SEP].

        With `keep_masks`, a typed [MASK] becomes the mask token.
        """
        self._tokenizer.encode_special_tokens = not keep_masks
        if keep_masks and self.mask_token:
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
        encodings = itertools.chain.from_iterable(map(self._tokenizer.encode_batch, batches))
        for row, tokens in enumerate(encodings):
            end = len(tokens)
            encoded.lengths[row] = end
            encoded.token_ids[row, :end] = tokens.ids
            numbers, offsets = self._word_numbers_and_starts(texts[row], tokens)
            encoded.word_ids[row, 1 : end - 1] = numbers
            encoded.offsets[row, 1 : end - 1] = offsets
        unknown = self._special_named("unk")
        if unknown and not keep_masks:
            # SentencePiece also lists its special tokens as pieces, and so finds them in a text.
            # Those become [UNK].
            is_special = np.isin(encoded.token_ids, list(self._special_ids.values()))
            encoded.token_ids[is_special & (encoded.word_ids >= 0)] = self._special_ids[unknown]
        return encoded

    def count_cut(self, texts: Sequence[str], max_tokens: int) -> int:
        """Return how many of the texts lose tokens when `encode` cuts them to `max_tokens`."""
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.enable_truncation(max_tokens + 1)
        batches = (list(texts[start : start + 1000]) for start in range(0, len(texts), 1000))
        encodings = itertools.chain.from_iterable(map(self._tokenizer.encode_batch, batches))
        return sum(len(tokens) > max_tokens for tokens in encodings)

    def count_unknown(self, token_ids: NDArray, word_ids: NDArray) -> tuple[int, int]:
        """Return the number of [UNK] tokens and of all tokens, without the special ones."""
        return int((token_ids[word_ids >= 0] == self.unknown_id).sum()), int((word_ids >= 0).sum())

    def _word_numbers_and_starts(self, text: str, tokens: Any) -> tuple[list[int], list[int]]:
        """Return the word number and start offset of each token between [CLS] and [SEP].

        Tokenizers other than WordPiece keep spaces in their tokens. A token then starts at its
        first character that is not a space, and a token of only spaces belongs to the next word.
        """
        library_ids = tokens.word_ids[1:-1]
        starts = [start for start, _ in tokens.offsets[1:-1]]
        if self._is_wordpiece:
            return library_ids, starts
        starts = [len(text) - len(text[start:].lstrip()) for start in starts]
        numbers = [0] * len(starts)
        for n in range(1, len(starts)):
            has_advanced = starts[n - 1] < starts[n] < len(text)
            begins_word = has_advanced and (
                library_ids[n] != library_ids[n - 1] or text[starts[n] - 1].isspace()
            )
            numbers[n] = numbers[n - 1] + 1 if begins_word else numbers[n - 1]
        return numbers, starts

    def words(self, text: str) -> list[str]:
        """Return the lower-cased words that `Encoded.word_ids` numbers.

        Punctuation marks count as words.
        """
        if self._is_wordpiece:
            normalizer = self._tokenizer.normalizer
            normalised = normalizer.normalize_str(text) if normalizer else text
            split = self._tokenizer.pre_tokenizer.pre_tokenize_str(normalised)
            return [word.lower() for word, _ in split]
        text = f" {text}"  # A word is cut as it is in the middle of a caption.
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        numbers, starts = self._word_numbers_and_starts(text, self._tokenizer.encode(text))
        word_starts = [
            start for n, start in enumerate(starts) if n == 0 or numbers[n] > numbers[n - 1]
        ]
        words = (
            text[begin:end].strip().lower()
            for begin, end in itertools.pairwise([*word_starts, len(text)])
        )
        return [word for word in words if word]

    def pieces(self, ids: Sequence[int] | NDArray[np.integer]) -> list[str]:
        """Return each token as text: "##board" for WordPiece, otherwise "board" with no space."""
        if self._is_wordpiece:
            return [self._tokenizer.id_to_token(int(number)) for number in ids]
        single_tokens = [[int(number)] for number in ids]
        decoded = self._tokenizer.decode_batch(single_tokens, skip_special_tokens=False)
        return [piece.removesuffix("</w>").strip() for piece in decoded]
