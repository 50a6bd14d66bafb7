"""Masking a file of captions exactly as training would."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.readers.documents import read_captions
from maskmill.data.store.accounts import remarks
from maskmill.data.text.pmi_files import read_table, token_groups
from maskmill.data.text.tags import load_tagger, token_classes
from maskmill.data.text.tokenizer import Encoded, TextTokenizer
from maskmill.errors import InputError, warn
from maskmill.masking import Captions, Draws, corrupt, select
from maskmill.masking.corpus import CorpusCounts
from maskmill.masking.grouping import Grouper
from maskmill.masking.plugin import bind, find_own_strategy
from maskmill.masking.strategies import MATCHED_SUFFIX, check_rate, find_strategy
from maskmill.masking.words import Words
from maskmill.plugins import is_plugin
from maskmill.settings import TextSettings


def shown_captions(
    texts: list[str], pieces: TextTokenizer, encoded: Encoded, selected: NDArray, corrupted: NDArray
) -> list[dict[str, Any]]:
    return [
        {
            "text": text,
            "tokens": pieces.pieces(encoded.token_ids[row, real]),
            "selected": selected[row, real].tolist(),
            "corrupted": [
                "[MASK]" if piece == pieces.mask_token else piece
                for piece in pieces.pieces(corrupted[row, real])
            ],
        }
        for row, (text, real) in enumerate(zip(texts, encoded.word_ids >= 0, strict=True))
    ]


def mask_file(
    path: Path, arm: str, rate: float, matched: bool, seed: int, pmi: Path | None, tokenizer: str
) -> dict[str, Any]:
    name = arm.removesuffix(MATCHED_SUFFIX)
    own, matched = (
        find_own_strategy(name, [Path()]) if is_plugin(name) else None,
        matched or name != arm,
    )
    check_rate(rate)
    if not own and find_strategy(name).needs_groups and pmi is None:
        raise InputError(
            f"--strategy pmi needs a table. Build one with `maskmill pmi {path} --out pmi.arrow`, "
            "then add `--pmi pmi.arrow`."
        )
    texts, pieces = read_captions(path), load_tokenizer(tokenizer)
    encoded = pieces.encode(texts, TextSettings.max_tokens)
    unknown, tokens = pieces.count_unknown(encoded.token_ids, encoded.word_ids)
    for remark in remarks({"unknown_share": unknown / max(1, tokens)}):
        warn(f"{path}: {remark}")
    classes, groups = None, encoded.word_ids  # Without a table, each word is a group.
    if own or find_strategy(name).needs_classes:
        tagger = load_tagger("scenes" if tokenizer == "scenes" else TextSettings.tagger)
        classes = token_classes(texts, encoded.offsets, tagger)
    if pmi:
        words = Words.of(map(pieces.words, texts))
        grouper = Grouper(read_table(pmi), words.vocabulary)
        groups = token_groups(grouper, words.stream, encoded.word_ids)
    captions = Captions(
        encoded.word_ids, classes, groups, pieces.spelling[encoded.token_ids], encoded.token_ids
    )
    counts = CorpusCounts.of([(encoded.token_ids, encoded.word_ids)], pieces.size)
    bound = bind(own, {"step": 0, "steps": 1, "corpus": counts}) if own else None
    if own and not bound:
        raise InputError(
            f"--strategy {name}: it needs images, a model or options, which a file of captions "
            "does not give. Run it in a study."
        )
    draws = Draws.keyed(seed, 0, np.arange(len(texts)))
    selected = select(captions, bound or name, rate, draws, matched)
    corrupted = corrupt(encoded.token_ids, selected, draws, pieces.mask_id, pieces.ordinary_ids)
    return {
        "strategy": name,
        "rate": rate,
        "matched": matched,
        "realised_rate": float(selected.sum() / max(1, captions.maskable.sum())),
        "empty_share": float((~selected.any(axis=1)).mean()),
        "captions": shown_captions(texts, pieces, encoded, selected, corrupted),
    }
