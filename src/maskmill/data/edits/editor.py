"""A frozen BERT that proposes other words. It sees no image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers.models import WordPiece
from torch.nn import functional as F

from maskmill.core import limits, watchdog
from maskmill.core.files import read_text
from maskmill.data.edits.synonyms import synonyms
from maskmill.data.fetch import hub
from maskmill.data.text.bert import load_bert
from maskmill.data.text.tokenizer import SPECIAL_TOKENS, TextTokenizer
from maskmill.masking.editing import CANDIDATES, Candidates

MaskedCaption = tuple[int, ...]  # a caption in BERT's ids, with one word masked


class Editor:
    """Proposes replacements for words, by asking a frozen BERT to fill in a mask.

    Texts and candidates are in the ids of `tokenizer`, which need not be BERT's own. A candidate is
    a whole ASCII word of both vocabularies. Each word is masked alone, with the rest of its caption
    clean, so its candidates depend on no rate, seed or epoch.
    """

    def __init__(
        self, name: str, tokenizer: TextTokenizer, models: Path | None = None, device: str = "cpu"
    ) -> None:
        model, _ = load_bert(hub.network_folder(name, models), "editor", needs_head=True)
        self._model = model.to(device)
        self._device = torch.device(device)
        vocabulary = read_text(hub.locate(name, hub.VOCABULARY_FILE, models), "utf-8")
        bert_pieces = vocabulary.rstrip("\n").split("\n")
        self._bert_ids = {piece: number for number, piece in enumerate(bert_pieces)}
        self._wordpiece = WordPiece(self._bert_ids, max_input_chars_per_word=limits.TEXT_CHARACTERS)
        self._pieces = tokenizer.wordpieces
        self._lower_case = "The" not in self._bert_ids and not tokenizer.is_bert_like
        self._bert_spellings: dict[tuple[int, ...], list[int]] = {}
        whole_words = [n for n, p in enumerate(self._pieces) if p.isalnum() and p.isascii()]
        self._candidate_ids = np.array(
            [n for n in whole_words if self._pieces[n] in self._bert_ids]
        )
        # Only the candidates' rows of BERT's output layer are needed.
        rows = [self._bert_ids[self._pieces[n]] for n in self._candidate_ids]
        head = model.cls.predictions
        self._decoder = head.decoder.weight[rows].detach(), head.bias[rows].detach()
        candidate_id = {self._pieces[n]: n for n in self._candidate_ids.tolist()}
        # Each (word, synonym) pair is packed into one number, so that np.isin can look it up.
        pairs = []
        for word_id, piece in enumerate(self._pieces):
            for synonym in synonyms().get(piece.lower(), ()):
                if synonym in candidate_id:
                    pairs.append(word_id * len(self._pieces) + candidate_id[synonym])
        self._synonym_pairs = np.array(pairs, np.int64)

    def _spell_for_bert(self, ids: tuple[int, ...]) -> list[int]:
        """Turn one word from the tokenizer's ids into BERT's, or into [UNK] if it has none."""
        if ids not in self._bert_spellings:
            word = "".join(self._pieces[n].removeprefix("##") for n in ids)
            pieces = self._wordpiece.tokenize(word.lower() if self._lower_case else word)
            self._bert_spellings[ids] = [piece.id for piece in pieces]
        return self._bert_spellings[ids]

    def _masked_captions(
        self, token_ids: NDArray, word_ids: NDArray, wanted: NDArray
    ) -> Iterator[MaskedCaption]:
        """Yield, for each wanted word in row order, its caption with only that word masked."""
        cls_id, sep_id, mask_id = (self._bert_ids[token] for token in SPECIAL_TOKENS[2:])
        for text in np.flatnonzero(wanted.any(axis=1)):
            words: dict[int, list[int]] = {}
            for token, word in zip(token_ids[text].tolist(), word_ids[text].tolist(), strict=True):
                if word >= 0:
                    words.setdefault(word, []).append(token)
            caption = [cls_id]
            spans = {}
            for word, tokens in words.items():
                start = len(caption)
                caption += self._spell_for_bert(tuple(tokens))
                spans[word] = start, len(caption)
            for word in word_ids[text][wanted[text]].tolist():
                start, end = spans[word]
                yield (*caption[:start], mask_id, *caption[end:], sep_id)

    @torch.inference_mode()
    def _best_words(self, captions: list[MaskedCaption]) -> tuple[NDArray, NDArray]:
        """Return the likeliest words for the mask in each caption, and their log-probabilities.

        The captions must be equally long. Both arrays have the shape (captions, CANDIDATES + 1), or
        fewer columns for a tiny vocabulary: one spare, since the masked word itself is dropped.
        """
        ids = torch.tensor(captions, device=self._device)
        use_bf16 = self._device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=use_bf16):
            states = self._model.bert(ids).last_hidden_state[ids == self._bert_ids["[MASK]"]]
        logits = F.linear(self._model.cls.predictions.transform(states.float()), *self._decoder)
        values, columns = logits.topk(min(CANDIDATES + 1, len(self._candidate_ids)))
        return self._candidate_ids[columns.cpu().numpy()], values.log_softmax(dim=1).cpu().numpy()

    def candidates(self, token_ids: NDArray, word_ids: NDArray, wanted: NDArray) -> Candidates:
        """Return the candidates of the one-piece words that `wanted` marks, in row order.

        All three arguments have the shape (texts, tokens).
        """
        # BERT sees each distinct masked caption once.
        distinct: dict[MaskedCaption, int] = {}
        masked = self._masked_captions(token_ids, word_ids, wanted)
        caption_of_word = np.array(
            [distinct.setdefault(caption, len(distinct)) for caption in masked], np.int64
        )
        ids: NDArray = np.zeros((len(distinct), CANDIDATES + 1), np.int64)
        logits: NDArray = np.full(ids.shape, -np.inf, np.float32)
        captions = list(distinct)
        lengths = np.array([len(caption) for caption in captions], np.int64)
        tokens_per_batch = 2**16 if self._device.type == "cuda" else 2**12
        for length in np.unique(lengths).tolist():
            same_length = np.flatnonzero(lengths == length)
            batch_count = -(-len(same_length) * length // tokens_per_batch)
            for batch in np.array_split(same_length, batch_count):
                watchdog.feed()
                best_ids, best_logits = self._best_words([captions[n] for n in batch])
                ids[batch, : best_ids.shape[1]] = best_ids
                logits[batch, : best_ids.shape[1]] = best_logits
        # Sort the original word to the end, and drop the last column.
        originals = token_ids[wanted].astype(np.int64)[:, None]
        kept = np.argsort(ids[caption_of_word] == originals, axis=1, kind="stable")[:, :CANDIDATES]
        ids = np.take_along_axis(ids[caption_of_word], kept, axis=1)
        logits = np.take_along_axis(logits[caption_of_word], kept, axis=1)
        synonym = np.isin(originals * len(self._pieces) + ids, self._synonym_pairs)
        return Candidates(ids, logits.astype(np.float16), synonym)
