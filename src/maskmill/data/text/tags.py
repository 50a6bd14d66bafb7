"""Part-of-speech classes for tokens."""

import importlib.util
import re
import shlex
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.workspace import setup_command
from maskmill.data.sources import scene_language
from maskmill.masking.captions import class_number

# For each text, its words as (first character, one past the last, universal tag).
Tagged = list[tuple[int, int, str]]
Tagger = Callable[[Sequence[str]], Iterable[Tagged]]
# The tagger sees this many characters after the last kept token, which is far more than its window.
_CONTEXT = 400


def require_tagger(name: str) -> None:
    """Raise an InputError that says how to install the spaCy model `name`, if it is missing."""
    if name != "scenes" and not (name.isidentifier() and importlib.util.find_spec(name)):
        without_github = f"install conda-forge's spacy-model-{name}, or a copy of its wheel"
        if setup := setup_command():
            without_github = f"put micromamba or conda on the PATH and run `{setup}`"
        raise InputError(
            f"spaCy's {name} is not installed, and no other tags stand in for it. Run "
            f"`{shlex.quote(sys.executable)} -m spacy download {name}`. If that cannot reach "
            f"GitHub, {without_github}."
        )


def load_tagger(name: str) -> Tagger:
    """Return the spaCy model `name` as a Tagger, or for "scenes" a lookup of the scenes' words."""
    require_tagger(name)
    if name == "scenes":
        return _tag_scenes
    import spacy

    pipeline = spacy.load(name, exclude=["parser", "ner", "lemmatizer"])

    def tag(texts: Sequence[str]) -> Iterable[Tagged]:
        with pipeline.memory_zone():  # Or its vocabulary would grow with the corpus.
            for document in pipeline.pipe(texts, batch_size=256):
                yield [(word.idx, word.idx + len(word), word.pos_) for word in document]

    return tag


def _tag_scenes(texts: Sequence[str]) -> Iterable[Tagged]:
    for text in texts:
        words = re.finditer(r"\w+", text)
        yield [(*word.span(), scene_language.TAGS.get(word[0].lower(), "X")) for word in words]


def token_classes(
    texts: Sequence[str], offsets: NDArray[np.int32], tagger: Tagger
) -> NDArray[np.int8]:
    """Give each token the class of the tagged word that holds its first character.

    The tagger and the tokenizer cut text differently, so their words cannot be paired by number.

    offsets: (texts, tokens), where each token starts in its text, or -1.
    Returns (texts, tokens): indices into WORD_CLASSES, and -1 where `offsets` is.
    """
    classes = np.full(offsets.shape, -1, np.int8)
    ends = (offsets.max(axis=1) + _CONTEXT).tolist()
    shortened = [text[:end] for text, end in zip(texts, ends, strict=True)]
    for row, words in enumerate(tagger(shortened)):
        starts = [start for start, _, _ in words]
        for column, offset in enumerate(offsets[row].tolist()):
            if offset >= 0:
                word = bisect_right(starts, offset) - 1
                is_inside = word >= 0 and offset < words[word][1]
                classes[row, column] = class_number(words[word][2] if is_inside else "X")
    return classes
