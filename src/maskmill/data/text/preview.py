"""Masking or editing a file of captions exactly as training would."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError, warn
from maskmill.core.plugins import is_plugin
from maskmill.core.settings import TextSettings
from maskmill.data.edits.vocabulary import Editable
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.readers.documents import read_captions
from maskmill.data.store.accounts import store_warnings
from maskmill.data.text.language import BY_WORDS, language_problems
from maskmill.data.text.pmi_files import read_table, token_groups
from maskmill.data.text.tags import load_tagger, token_classes
from maskmill.data.text.tokenizer import Encoded, TextTokenizer
from maskmill.masking import Captions, Draws, corrupt, select
from maskmill.masking.corpus import CorpusCounts
from maskmill.masking.editing import Editing, replace_words, select_words
from maskmill.masking.grouping import Grouper
from maskmill.masking.plugin import bind, find_own_strategy
from maskmill.masking.strategies import MATCHED_SUFFIX, check_rate, find_strategy
from maskmill.masking.words import Words


def shown_captions(
    texts: list[str],
    tokenizer: TextTokenizer,
    encoded: Encoded,
    selected: NDArray,
    corrupted: NDArray,
) -> list[dict[str, Any]]:
    """Return each caption's text, tokens, selection and corrupted tokens, for display.

    `selected` is a mask and `corrupted` holds token ids, both of shape (texts, max_tokens).
    [CLS], [SEP] and padding are left out.
    """
    captions = []
    for row, (text, in_word) in enumerate(zip(texts, encoded.word_ids >= 0, strict=True)):
        corrupted_tokens = [
            "[MASK]" if piece == tokenizer.mask_token else piece
            for piece in tokenizer.pieces(corrupted[row, in_word])
        ]
        captions.append(
            {
                "text": text,
                "tokens": tokenizer.pieces(encoded.token_ids[row, in_word]),
                "selected": selected[row, in_word].tolist(),
                "corrupted": corrupted_tokens,
            }
        )
    return captions


def mask_file(
    path: Path,
    arm: str,
    rate: float,
    matched: bool,
    seed: int,
    pmi: Path | None,
    tokenizer: str,
    tagger: str,
) -> dict[str, Any]:
    """Mask a file with one caption per line, and return the report of `maskmill mask`.

    arm: a strategy's name or a user's `module:function`. The suffix "_matched" sets `matched`.
    pmi: the file of a PMI table.
    tokenizer, tagger: their names.
    """
    name = arm.removesuffix(MATCHED_SUFFIX)
    plugin = find_own_strategy(name, [Path()]) if is_plugin(name) else None
    matched = matched or name != arm
    check_rate(rate)
    if not plugin and find_strategy(name).needs_groups and pmi is None:
        raise InputError(
            f"--strategy pmi needs a table. Build one with `maskmill pmi {path} --out pmi.arrow`, "
            "then add `--pmi pmi.arrow`."
        )
    texts = list(read_captions(path))
    tagger = "scenes" if tokenizer == "scenes" else tagger
    tags_from = tagger if not plugin and find_strategy(name).needs_classes else None
    for problem in language_problems(texts, name, name in BY_WORDS, tags_from, accept=None):
        raise InputError(f"{path}: {problem}")
    text_tokenizer = load_tokenizer(tokenizer)
    if text_tokenizer.mask_id is None:
        raise InputError(f"--tokenizer {tokenizer}: it has no mask token. Name one that has.")
    encoded = text_tokenizer.encode(texts, TextSettings.max_tokens)
    unknown, tokens = text_tokenizer.count_unknown(encoded.token_ids, encoded.word_ids)
    for remark in store_warnings({"unknown_share": unknown / max(1, tokens)}):
        warn(f"{path}: {remark}")
    classes = None
    groups = encoded.word_ids  # Without a table, each word is a group.
    if plugin or find_strategy(name).needs_classes:
        classes = token_classes(texts, encoded.offsets, load_tagger(tagger))
    if pmi:
        words = Words.of(map(text_tokenizer.words, texts))
        grouper = Grouper(read_table(pmi), words.vocabulary)
        groups = token_groups(grouper, words.stream, encoded.word_ids)
    captions = Captions(
        encoded.word_ids,
        classes,
        groups,
        text_tokenizer.spelling[encoded.token_ids],
        encoded.token_ids,
    )
    counts = CorpusCounts.of([(encoded.token_ids, encoded.word_ids)], text_tokenizer.size)
    bound = bind(plugin, {"step": 0, "steps": 1, "corpus": counts}) if plugin else None
    if plugin and not bound:
        raise InputError(
            f"--strategy {name}: it needs images, a model or options, which a file of captions "
            "does not give. Run it in a study."
        )
    draws = Draws.keyed(seed, 0, np.arange(len(texts)))
    selected = select(captions, bound or name, rate, draws, matched)
    corrupted = corrupt(
        encoded.token_ids, selected, draws, text_tokenizer.mask_id, text_tokenizer.ordinary_ids
    )
    return {
        "strategy": name,
        "rate": rate,
        "matched": matched,
        "realised_rate": float(selected.sum() / max(1, captions.maskable.sum())),
        "empty_share": float((~selected.any(axis=1)).mean()),
        "captions": shown_captions(texts, text_tokenizer, encoded, selected, corrupted),
    }


def edit_file(path: Path, editing: Editing, seed: int, editor: str) -> dict[str, Any]:
    """Edit a file of captions as training would, and return the report of `maskmill edit`.

    `editor` names the frozen BERT.
    """
    import torch  # `maskmill mask` does without it.

    from maskmill.data.edits.editor import Editor

    check_rate(editing.rate)
    texts = list(read_captions(path))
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
