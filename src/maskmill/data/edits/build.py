"""Asking the frozen BERT for candidates: for every word of a store, or for a file of captions."""

from pathlib import Path
from typing import Any

import numpy as np

from maskmill.data.edits.cache import EDITS_FILE, write_part
from maskmill.data.edits.editor import Editor
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.readers.documents import read_captions
from maskmill.data.store.reading import Store
from maskmill.data.text.preview import shown_captions
from maskmill.files import write_json
from maskmill.masking import Draws
from maskmill.masking.editing import Editing, replace_words, select_words
from maskmill.masking.strategies import check_rate
from maskmill.planning.cache_recipes import EditsRecipe
from maskmill.planning.caches import building
from maskmill.planning.paths import Paths
from maskmill.planning.specs import read_spec
from maskmill.runs.launch import own_gpus
from maskmill.settings import ComputeSettings, TextSettings
from maskmill.training import hardware


def build_edits(folder: Path, paths: Paths, compute: ComputeSettings) -> None:
    """Cache the candidates of every editable word of a store, as `folder`'s spec asks."""
    recipe = read_spec(folder, EditsRecipe)
    store = Store(paths.folder(recipe.store))
    with building(recipe, folder) as is_needed, own_gpus(compute):
        if not is_needed:
            return
        hardware.join_ranks(compute)
        editor = Editor(recipe.editor, store.tokenizer, paths.models, hardware.accelerator(compute))
        parts = range(len(store.text_parts))
        facts = {
            "editor": recipe.editor,
            "seconds": sum(write_part(folder, store, n, editor.candidates) for n in parts),
            "parts": len(parts),
            "device": hardware.device_name(compute),
            "fingerprint": store.facts["fingerprint"],
        }
        write_json(folder / EDITS_FILE, "edits", facts)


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
    proposer = Editor(editor, tokenizer, device=hardware.accelerator(ComputeSettings()))
    candidates = proposer.candidates(token_ids, word_ids, selected)
    edited = replace_words(token_ids, selected, candidates, draws, editing.synonyms)
    edits = int(edited.changed.sum())
    return {
        "edits": edits,
        "realised_rate": edits / max(1, int(np.sum(word_ids >= 0))),
        "synonym_rate": int(edited.synonym.sum()) / max(1, edits),
        "captions": shown_captions(texts, tokenizer, encoded, edited.changed, edited.token_ids),
    }
