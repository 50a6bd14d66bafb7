"""The columns that describe a query: its image's name, and statistics of its text."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.masking.captions import WORD_CLASSES
from maskmill.scoring.outcomes import Columns

_TAGS_BY_COLUMN = {
    "nouns": ("NOUN", "PROPN"),
    "verbs": ("VERB",),
    "adjectives": ("ADJ",),
    "adverbs": ("ADV",),
}


def words_of(text: str) -> list[str]:
    """Split a text without a tokenizer, so that all arms' queries are grouped alike."""
    return re.findall(r"\w+", text.casefold())


def wordings(texts: Sequence[str]) -> NDArray[np.int64]:
    """Return (texts,) ids, which are equal for texts that differ only in case and spacing."""
    ids: dict[tuple[str, ...], int] = {}
    normalised = (tuple(re.findall(r"\w+|\S", text.casefold())) for text in texts)
    return np.array([ids.setdefault(wording, len(ids)) for wording in normalised], np.int64)


@lru_cache(maxsize=2)  # One job scores many runs on the same data.
def _word_counts(folder: Path, fingerprint: str, splits: tuple[str, ...]) -> Counter[str]:
    """Count the words in these splits of a store. `fingerprint` is only part of the cache's key."""
    store = Store(folder)
    return Counter(
        word for text in store.each("text", store.rows(splits)) for word in words_of(text)
    )


def _class_counts(store: Store, rows: NDArray) -> Columns:
    """Return how many nouns, verbs, adjectives and adverbs each of these texts has."""
    word_ids = store.word_ids[rows]
    classes = store.classes[rows]
    starts_word = np.diff(word_ids, axis=1, prepend=-1) > 0
    counts = {}
    for name, tags in _TAGS_BY_COLUMN.items():
        has_tag = np.isin(classes, [WORD_CLASSES.index(tag) for tag in tags])
        counts[name] = (starts_word & has_tag).sum(1)
    return counts


def describe_images(corpus: Corpus, numbers: NDArray) -> Columns:
    """Return the columns `image` and `query`, for queries about the images with these numbers."""
    return {"image": np.array(corpus.store.image_names(numbers)), "query": np.arange(len(numbers))}


def describe_texts(corpus: Corpus, examples: NDArray, training_splits: Sequence[str]) -> Columns:
    """Return the columns that describe these examples' texts as queries.

    An example with two images gets the name of its first. `rarest` is the count, in
    `training_splits`, of a text's rarest word. Only captions get counts of word classes.
    """
    store = corpus.store
    rows = corpus.rows[examples]
    words_by_text = [words_of(text) for text in corpus.values("text", examples)]
    columns = describe_images(corpus, corpus.image_rows[examples, 0])
    columns["row"] = rows.astype(np.int64)
    columns["words"] = np.array([len(words) for words in words_by_text])
    splits = tuple(split for split in training_splits if store.facts["texts"].get(split))
    if splits:
        counts = _word_counts(store.folder, store.facts["fingerprint"], splits)
        rarest = [min((counts[word] for word in words), default=0) for words in words_by_text]
        columns["rarest"] = np.array(rarest)
    if store.facts["kind"] == "captions":
        columns |= _class_counts(store, rows)
    return columns
