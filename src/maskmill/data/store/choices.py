"""The queries of a task in which an image picks one of several texts: choices, or classes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maskmill.core import limits
from maskmill.core.errors import InputError, warn
from maskmill.core.settings import FinetuneSettings
from maskmill.data.sources.base import PLACEHOLDER
from maskmill.data.store.corpus import Corpus
from maskmill.data.text.wrong_captions import WrongCaptions

_DEFAULT_PROMPTS = ("a photo of a {}.",)
_CLASS_ID = re.compile(r"(n\d{8}|\d+)[-. ]+(?=[^\W\d])")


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


def _without_ids(names: list[str]) -> list[str]:
    """Drop the ids of "001.Albatross" or "n02085620-Chihuahua", but not the 2 of "2 doors"."""
    are_ids = any(re.match(r"n|0\d|\d+\.", name) for name in names)
    if are_ids and all(map(_CLASS_ID.match, names)):
        return [_CLASS_ID.sub("", name, count=1) for name in names]
    return names


def _classes(corpus: Corpus, prompts: Sequence[str]) -> Choices:
    """Every image chooses among the classes of the whole data set, in whichever split they are."""
    store = corpus.store
    names = sorted(set(store.each("text", np.arange(store.layout["texts"]))))
    texts = [name.join(re.split(PLACEHOLDER, p)) for name in _without_ids(names) for p in prompts]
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


def require_answerable(corpus: Corpus, task: FinetuneSettings) -> None:
    """Refuse options that have the right one's tokens, since no model can then be right.

    Published sets have a few such captions, so a small share of them only gets a warning.
    """
    choices = choices_of(corpus, task)
    tokens = np.unique(choices.token_ids, axis=0, return_inverse=True)[1].ravel()
    tied = []
    for options, column in zip(choices.options, choices.right, strict=True):
        same = options[(options >= 0) & (tokens[options] == tokens[options[column]])]
        if len(same) > 1:
            tied.append(same)
    if tied:
        first, second = (choices.names[option] for option in tied[0][:2])
        message = (
            f"{corpus.store.folder}: no model can answer {len(tied):,} queries of the split "
            f"{corpus.splits[0]}, as texts such as {first!r} and {second!r} get the same tokens. "
            "Reword them: a tokenizer may drop case, punctuation, unknown words and a text's end."
        )
        is_few = len(tied) <= limits.REJECTED_SHARE * len(choices.right)
        if corpus.store.facts["kind"] == "classes" or not is_few:
            raise InputError(message)
        warn(message)
