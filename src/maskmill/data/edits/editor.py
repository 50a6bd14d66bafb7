"""A frozen BERT that proposes other words. It sees no image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from maskmill.data.edits.synonyms import synonyms
from maskmill.data.fetch import hub
from maskmill.data.text.bert import load_bert
from maskmill.data.text.tokenizer import SPECIAL_TOKENS, TextTokenizer
from maskmill.files import read_text
from maskmill.masking.editing import CANDIDATES, Candidates

Row = tuple[int, ...]  # a caption in BERT's ids, with one word masked


class Editor:
    """Texts and candidates are in the ids of `tokenizer`, which need not be BERT's own.

    A candidate is a whole ASCII word of both vocabularies. Each word is masked alone, with the
    rest of its caption clean, so its candidates depend on no rate, seed or epoch.
    """

    def __init__(
        self, name: str, tokenizer: TextTokenizer, models: Path | None = None, device: str = "cpu"
    ) -> None:
        model, _ = load_bert(hub.network_folder(name, models), "editor", needs_head=True)
        self._model, self._device = model.to(device), torch.device(device)
        vocabulary = read_text(hub.locate(name, hub.VOCABULARY_FILE, models), "utf-8")
        listed = vocabulary.rstrip("\n").split("\n")
        self._theirs = {piece: number for number, piece in enumerate(listed)}
        self._pieces = tokenizer.wordpieces
        self._lower_case = "The" not in self._theirs and not tokenizer.is_bert_like
        self._spelt: dict[tuple[int, ...], list[int]] = {}
        ours = [n for n, p in enumerate(self._pieces) if p.isalnum() and p.isascii()]
        self._ids = np.array([n for n in ours if self._pieces[n] in self._theirs])
        rows = [self._theirs[self._pieces[n]] for n in self._ids]
        head = model.cls.predictions
        self._decoder = head.decoder.weight[rows].detach(), head.bias[rows].detach()
        number = {self._pieces[n]: n for n in self._ids.tolist()}
        pairs = [
            word * len(self._pieces) + number[other]
            for word, piece in enumerate(self._pieces)
            for other in synonyms().get(piece.lower(), ())
            if other in number
        ]
        self._synonym_pairs = np.array(pairs, np.int64)

    def _spell(self, ids: tuple[int, ...]) -> list[int]:
        """One of our words in BERT's pieces, longest first."""
        if ids not in self._spelt:
            rest, spelt = "".join(self._pieces[n].removeprefix("##") for n in ids), list[int]()
            if self._lower_case:
                rest = rest.lower()
            while rest:
                starts = ("##" * bool(spelt) + rest[:end] for end in range(len(rest), 0, -1))
                if (piece := next((s for s in starts if s in self._theirs), None)) is None:
                    spelt = [self._theirs[SPECIAL_TOKENS[1]]]
                    break
                rest = rest[len(piece) - 2 * bool(spelt) :]
                spelt.append(self._theirs[piece])
            self._spelt[ids] = spelt
        return self._spelt[ids]

    def _rows(self, token_ids: NDArray, word_ids: NDArray, wanted: NDArray) -> Iterator[Row]:
        first, last, mask = (self._theirs[token] for token in SPECIAL_TOKENS[2:])
        for text in np.flatnonzero(wanted.any(axis=1)):
            words: dict[int, list[int]] = {}
            for token, word in zip(token_ids[text].tolist(), word_ids[text].tolist(), strict=True):
                if word >= 0:
                    words.setdefault(word, []).append(token)
            spelt, spans = [first], {}
            for word, tokens in words.items():
                start, spelt = len(spelt), spelt + self._spell(tuple(tokens))
                spans[word] = start, len(spelt)
            for start, end in map(spans.__getitem__, word_ids[text][wanted[text]].tolist()):
                yield (*spelt[:start], mask, *spelt[end:], last)

    @torch.inference_mode()
    def _best(self, rows: list[Row]) -> tuple[NDArray, NDArray]:
        """The likeliest words for the mask in rows of one length, and their log-probabilities."""
        ids = torch.tensor(rows, device=self._device)
        native = self._device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=native):
            states = self._model.bert(ids).last_hidden_state[ids == self._theirs["[MASK]"]]
        logits = F.linear(self._model.cls.predictions.transform(states.float()), *self._decoder)
        values, columns = logits.topk(min(CANDIDATES + 1, len(self._ids)))
        return self._ids[columns.cpu().numpy()], values.log_softmax(dim=1).cpu().numpy()

    def candidates(self, token_ids: NDArray, word_ids: NDArray, wanted: NDArray) -> Candidates:
        """For the one-piece words that `wanted` (texts, tokens) marks, in row order."""
        distinct: dict[Row, int] = {}
        rows = self._rows(token_ids, word_ids, wanted)
        number_of = np.array([distinct.setdefault(row, len(distinct)) for row in rows], np.int64)
        ids: NDArray = np.zeros((len(distinct), CANDIDATES + 1), np.int64)
        logits: NDArray = np.full(ids.shape, -np.inf, np.float32)
        listed, lengths = list(distinct), np.array([len(row) for row in distinct], np.int64)
        tokens = 2**16 if self._device.type == "cuda" else 2**12
        for length in np.unique(lengths).tolist():
            alike = np.flatnonzero(lengths == length)
            for some in np.array_split(alike, -(-len(alike) * length // tokens)):
                best, values = self._best([listed[n] for n in some])
                ids[some, : best.shape[1]], logits[some, : best.shape[1]] = best, values
        originals = token_ids[wanted].astype(np.int64)[:, None]
        kept = np.argsort(ids[number_of] == originals, axis=1, kind="stable")[:, :CANDIDATES]
        ids, logits = (np.take_along_axis(each[number_of], kept, axis=1) for each in (ids, logits))
        synonym = np.isin(originals * len(self._pieces) + ids, self._synonym_pairs)
        return Candidates(ids, logits.astype(np.float16), synonym)
