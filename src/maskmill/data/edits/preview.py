"""Editing a file of captions exactly as training would."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskmill.core.settings import TextSettings
from maskmill.data.edits.editor import Editor
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.readers.documents import read_captions
from maskmill.data.text.preview import shown_captions
from maskmill.masking import Draws
from maskmill.masking.editing import Editing, replace_words, select_words
from maskmill.masking.strategies import check_rate


def edit_file(path: Path, editing: Editing, seed: int, editor: str) -> dict[str, Any]:
    """Edit a file of captions as training would, and return the report of `maskmill edit`.

    `editor` names the frozen BERT.
    """
    check_rate(editing.rate)
    texts = read_captions(path)
    tokenizer = load_tokenizer(TextSettings.tokenizer)
    encoded = tokenizer.encode(texts, TextSettings.max_tokens)
    draws = Draws.keyed(seed, 0, range(len(texts)))
    token_ids = encoded.token_ids
    word_ids = encoded.word_ids
    eligible = Editable(tokenizer).words(token_ids, word_ids, editing.function_words)
    selected = select_words(eligible, editing.rate, draws)
    proposer = Editor(editor, tokenizer, device="cuda" if torch.cuda.is_available() else "cpu")
    candidates = proposer.candidates(token_ids, word_ids, selected)
    edited = replace_words(token_ids, selected, candidates, draws, editing.synonyms)
    edits = int(edited.changed.sum())
    return {
        "edits": edits,
        "realised_rate": edits / max(1, int(np.sum(word_ids >= 0))),
        "synonym_rate": int(edited.synonym.sum()) / max(1, edits),
        "captions": shown_captions(texts, tokenizer, encoded, edited.changed, edited.token_ids),
    }
