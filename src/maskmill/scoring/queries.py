"""What is kept of a query beside its outcome: its image's name, and numbers about its text."""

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

_COUNTED = {
    "nouns": ("NOUN", "PROPN"),
    "verbs": ("VERB",),
    "adjectives": ("ADJ",),
    "adverbs": ("ADV",),
}


def _words(text: str) -> list[str]:
    """No tokenizer has a say, so arms with different ones are grouped alike."""
    return re.findall(r"\w+", text.casefold())


def wordings(texts: Sequence[str]) -> NDArray[np.int64]:
    """Number the texts, so that those which differ only in case and spacing are equal."""
    numbers: dict[tuple[str, ...], int] = {}
    parts = (tuple(re.findall(r"\w+|\S", text.casefold())) for text in texts)
    return np.array([numbers.setdefault(each, len(numbers)) for each in parts], np.int64)


@lru_cache(maxsize=2)  # One job scores many runs on the same data.
def _word_counts(folder: Path, fingerprint: str, splits: tuple[str, ...]) -> Counter[str]:
    store = Store(folder)
    return Counter(word for text in store.each("text", store.rows(splits)) for word in _words(text))


def _class_counts(store: Store, rows: NDArray) -> Columns:
    word_ids, classes = store.word_ids[rows], store.classes[rows]
    starts_word = np.diff(word_ids, axis=1, prepend=-1) > 0
    return {
        name: (starts_word & np.isin(classes, [WORD_CLASSES.index(tag) for tag in tags])).sum(1)
        for name, tags in _COUNTED.items()
    }


def describe_images(corpus: Corpus, numbers: NDArray) -> Columns:
    return {"image": np.array(corpus.store.image_names(numbers)), "query": np.arange(len(numbers))}


def describe_texts(corpus: Corpus, examples: NDArray, training_splits: Sequence[str]) -> Columns:
    """An example with two images goes with its first. Only captions have word classes."""
    store, rows = corpus.store, corpus.rows[examples]
    words = [_words(text) for text in corpus.values("text", examples)]
    columns = describe_images(corpus, corpus.image_rows[examples, 0])
    columns |= {"row": rows.astype(np.int64), "words": np.array([len(each) for each in words])}
    if splits := tuple(split for split in training_splits if store.facts["texts"].get(split)):
        counts = _word_counts(store.folder, store.facts["fingerprint"], splits)
        columns["rarest"] = np.array([min((counts[w] for w in each), default=0) for each in words])
    return columns | _class_counts(store, rows) if store.facts["kind"] == "captions" else columns
