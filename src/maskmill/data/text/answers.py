"""Answers to visual questions: the official VQA normalisation, and the classes to predict."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(n) for n, word in enumerate(_NUMBERS.split())} | {"none": "0"}
_STEMS = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was "
    "were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'s": "he how somebody someone that there what when where who why",
    "'re": "there they what why you",
    "": "ma'am o'clock 'twas y'all 'ow's'at",
}
# A form that lacks exactly one of its apostrophes is mended.
_CONTRACTIONS = {
    form[:place] + form[place + 1 :]: form
    for form in (stem + suffix for suffix, stems in _STEMS.items() for stem in stems.split())
    for place, character in enumerate(form)
    if character == "'"
} | {"somebody'd": "somebodyd"}  # Backwards in the official table, and kept so.


def trim(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


def normalise(answer: str) -> str:
    """Punctuation, case, number words, articles and contractions, as the VQA server has them."""
    text = original = trim(answer)
    has_thousands = re.search(r"\d,\d", original)
    for mark in _PUNCTUATION:
        delete = has_thousands or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if delete else " ")
    words = (_DIGITS.get(word, word) for word in re.sub(r"\.(?!\d)", "", text).lower().split())
    return " ".join(_CONTRACTIONS.get(w, w) for w in words if w not in ("a", "an", "the"))


def credit(matches: int, answers: int) -> float:
    """The worth, from 0 to 1, of an answer that `matches` of a question's `answers` equal.

    It is min(1, matches / 3), averaged over the ways to leave one answer out. With fewer than
    four answers that could never reach 1, so any match counts in full.
    """
    if answers < 4:
        return float(matches > 0)
    one_left_out = matches * min(1, (matches - 1) / 3)
    return (one_left_out + (answers - matches) * min(1, matches / 3)) / answers


def answer_classes(consensus: Iterable[str], min_count: int) -> tuple[str, ...]:
    """The normalised answers seen at least `min_count` times, in first-seen order."""
    counts: Counter[str] = Counter()
    for answer, seen in Counter(consensus).items():
        counts[normalise(answer)] += seen
    return tuple(answer for answer, seen in counts.items() if seen >= min_count)


def soft_targets(answers: Sequence[str], classes: dict[str, int]) -> dict[int, float]:
    """Class number -> target. As in ViLT, a crowd's answers are counted as they were typed."""
    given = Counter(answers if len(answers) > 1 else map(normalise, answers))
    return {classes[a]: credit(n, len(answers)) for a, n in given.items() if a in classes}
