"""The queries of a task in which an image picks one of several texts: choices, or classes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.settings import FinetuneSettings
from maskmill.data.sources.base import PLACEHOLDER
from maskmill.data.store.corpus import Corpus
from maskmill.data.text.wrong_captions import WrongCaptions

_DEFAULT_PROMPTS = ("a photo of a {}.",)


@dataclass(frozen=True)
class Choices:
    """Some queries, and the options that each chooses among. An option is a caption or a class."""

    examples: NDArray[np.int64]  # (queries,), ascending: each one's example in the corpus
    groups: list[str]  # (queries,), with "" for a query in no group
    options: NDArray[np.int64]  # (queries, columns): numbers of options, and then -1
    right: NDArray[np.int64]  # (queries,): the column of the right option
    names: list[str]  # (options,)
    token_ids: NDArray[np.int32]  # (options, prompts, tokens). A caption is its own one prompt.
    lengths: NDArray[np.int64]  # (options, prompts)


def _tokenized(corpus: Corpus, texts: Sequence[str], options: int) -> tuple[NDArray, NDArray]:
    width = corpus.store.token_ids.width
    encoded = corpus.store.tokenizer.encode(texts, width)
    return encoded.token_ids.reshape(options, -1, width), encoded.lengths.reshape(options, -1)


def _classes(corpus: Corpus, prompts: Sequence[str]) -> Choices:
    """Every image chooses among the classes of the whole data set, in whichever split they are."""
    store = corpus.store
    names = sorted(set(store.each("text", np.arange(store.layout["texts"]))))
    texts = [name.join(re.split(PLACEHOLDER, prompt)) for name in names for prompt in prompts]
    if store.tokenizer.count_cut(texts, store.token_ids.width):
        raise InputError(
            f"{store.folder}: a prompt such as {max(texts, key=len)!r} is over "
            f"{store.token_ids.width} tokens, so it would lose its end. Shorten the task's "
            "`prompts`, or the class's name."
        )
    number_of = {name: number for number, name in enumerate(names)}
    return Choices(
        np.arange(len(corpus)),
        corpus.values("group"),
        np.broadcast_to(np.arange(len(names)), (len(corpus), len(names))),
        np.array([number_of[name] for name in corpus.each("text")]),
        names,
        *_tokenized(corpus, texts, len(names)),
    )


def _caption_queries(
    corpus: Corpus, task: FinetuneSettings
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each query's example, its group, and its captions with the right one first."""
    texts = corpus.values("text")
    if not task.wrong_captions:
        columns = zip(texts, corpus.each("answers"), corpus.each("group"), strict=True)
        yield from ((n, group, [text, *wrong]) for n, (text, wrong, group) in enumerate(columns))
        return
    maker = WrongCaptions(texts, corpus.image_rows[:, 0].tolist())
    for example in sorted(corpus.first_captions(task.captions_per_image).tolist()):
        for rule in sorted(task.wrong_captions):
            if wrong := maker.make(rule, example):
                yield example, rule, [texts[example], wrong]


def choices_of(corpus: Corpus, task: FinetuneSettings) -> Choices:
    """Return the queries of choices, of classes, or of captions with `task.wrong_captions`."""
    if corpus.store.facts["kind"] == "classes":
        return _classes(corpus, task.prompts or _DEFAULT_PROMPTS)
    queries = list(_caption_queries(corpus, task))
    if not queries:
        raise InputError(
            f"{corpus.store.folder}: `wrong_captions` makes no wrong caption of the split "
            f"{corpus.splits[0]}. Give it more captions, or use a table of `choices`."
        )
    examples, groups, captions = zip(*queries, strict=True)
    counts = np.array([len(texts) for texts in captions])
    columns = np.arange(counts.max())
    options = np.where(columns < counts[:, None], (counts.cumsum() - counts)[:, None] + columns, -1)
    names = [text for texts in captions for text in texts]
    tokens = _tokenized(corpus, names, len(names))
    return Choices(np.array(examples), list(groups), options, np.zeros_like(counts), names, *tokens)
