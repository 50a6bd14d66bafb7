"""Whether texts are such that masking by words, or by English word classes, has a meaning."""

import re
from collections.abc import Collection, Iterator, Sequence

# The words in `accept` that settle each doubt.
UNSPACED_TEXT = "unspaced_text"
ENGLISH_TAGS = "english_tags"
BY_WORDS = ("whole_word", "pmi")  # the built-in strategies that mask whole words
NOT_ENGLISH = "the texts do not look like English sentences, and the tagger knows only English"
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_UNSPACED_RUN = re.compile(rf"{_UNSPACED}{{8}}|^\S*{_UNSPACED}{{3}}\S*$")
_ENGLISH = (
    "a an the of and with in on at to is are for from by his her their its this that while near "
    "next behind over under into through two three some has have it there"
)
_ENGLISH_WORDS = frozenset(_ENGLISH.split())
# Those are 42% of the words in Flickr8k's captions, and 34% in a sample of CC3M's.
_MIN_ENGLISH_SHARE = 0.15
# Some languages share a few of those, such as "a" and "in". Their own commonest words tell them.
_FOREIGN = (
    "der das dem ein eine einem einen einer und mit auf le la les un une et avec dans sur des du "
    "de el los las una con y en il di che een het op um uma com em egy az och ett på og er"
)
_FOREIGN_WORDS = frozenset(_FOREIGN.split())
_MAX_FOREIGN_SHARE = 0.05
_MIN_WORDS = 20  # Fewer are too few to judge by.


def looks_english(texts: Sequence[str]) -> bool:
    """Return whether many of the words are English's commonest, and few another language's."""
    words = [word for text in texts for word in re.findall(r"[^\W\d_]+", text.lower())]
    english = sum(word in _ENGLISH_WORDS for word in words)
    foreign = sum(word in _FOREIGN_WORDS for word in words)
    if foreign > max(1, _MAX_FOREIGN_SHARE * len(words)):
        return False
    is_too_little = len(words) < _MIN_WORDS and has_words(texts)
    return is_too_little or english >= _MIN_ENGLISH_SHARE * len(words)


def has_words(texts: Sequence[str]) -> bool:
    """Return whether spaces divide most of the texts into words."""
    undivided = sum(
        bool(_UNSPACED_RUN.search(text)) or (len(text.split()) == 1 and len(texts) >= _MIN_WORDS)
        for text in texts
    )
    return undivided <= len(texts) / 2


def language_problems(
    texts: Sequence[str],
    strategy: str,
    by_words: bool,
    tagger: str | None,
    accept: Collection[str] | None,
) -> Iterator[str]:
    """Yield the reasons why `strategy` would not do on these texts what its name says.

    by_words: whether it masks or edits whole words.
    tagger: the name of the tagger, if the strategy reads word classes.
    accept: the doubts that the user has settled, or None where there is no data set to say so.
    """

    def override(doubt: str, condition: str) -> str:
        return "" if accept is None else f" {condition}, set `accept: [{doubt}]` on the data set."

    if by_words and UNSPACED_TEXT not in (accept or ()) and not has_words(texts):
        yield (
            f"{strategy} finds no words in these texts, as no spaces divide them. It would take a "
            "whole text, or each character, for a word. Put spaces between the words with a word "
            "segmenter, or use uniform or span." + override(UNSPACED_TEXT, "To go on anyway")
        )
    has_english_tagger = bool(tagger and tagger.startswith("en_"))
    if has_english_tagger and ENGLISH_TAGS not in (accept or ()) and not looks_english(texts):
        yield (
            f"{strategy} reads word classes, but {NOT_ENGLISH}. Set text.tagger (or --tagger) to a "
            "spaCy model for their language, such as de_core_news_sm."
            + override(ENGLISH_TAGS, "If they are English")
        )
