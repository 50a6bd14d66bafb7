"""Answers to visual questions: the official VQA normalisation, and the classes to predict."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(n) for n, word in enumerate(_NUMBERS.split())} | {"none": "0"}
# For each ending of a contraction, the stems that take it.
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


def _contractions() -> dict[str, str]:
    """Map each contraction that lacks exactly one of its apostrophes to its correct form."""
    corrections = {}
    for suffix, stems in _STEMS.items():
        for stem in stems.split():
            form = stem + suffix
            for position, character in enumerate(form):
                if character == "'":
                    corrections[form[:position] + form[position + 1 :]] = form
    corrections["somebody'd"] = "somebodyd"  # The official table has this one backwards.
    return corrections


_CONTRACTIONS = _contractions()


def trim(answer: str) -> str:
    """Turn newlines and tabs into spaces, and strip both ends."""
    return answer.replace("\n", " ").replace("\t", " ").strip()


def normalise(answer: str) -> str:
    """Normalise punctuation, case, numbers, articles and contractions as the VQA server does."""
    original = trim(answer)
    text = original
    has_thousands = re.search(r"\d,\d", original)
    for mark in _PUNCTUATION:
        delete = has_thousands or f"{mark} " in original or f" {mark}" in original
        text = text.replace(mark, "" if delete else " ")
    text = re.sub(r"\.(?!\d)", "", text)  # Keep only decimal points.
    words = [_DIGITS.get(word, word) for word in text.lower().split()]
    words = [word for word in words if word not in ("a", "an", "the")]
    return " ".join(_CONTRACTIONS.get(word, word) for word in words)


def credit(matches: int, answers: int) -> float:
    """Return the VQA accuracy, from 0 to 1, of a prediction.

    answers: how many reference answers the question has.
    matches: how many of those equal the prediction.

    The accuracy is min(1, matches / 3), averaged over the ways to leave one answer out. With fewer
    than four answers that could never reach 1, so any match counts in full.
    """
    if answers < 4:
        return float(matches > 0)
    one_left_out = matches * min(1, (matches - 1) / 3)
    return (one_left_out + (answers - matches) * min(1, matches / 3)) / answers


def answer_classes(consensus: Iterable[str], min_count: int) -> tuple[str, ...]:
    """Return the normalised answers that occur at least `min_count` times, in first-seen order."""
    counts: Counter[str] = Counter()
    for answer, count in Counter(consensus).items():
        counts[normalise(answer)] += count
    return tuple(answer for answer, count in counts.items() if count >= min_count)


def soft_targets(answers: Sequence[str], classes: dict[str, int]) -> dict[int, float]:
    """Return the training target, from 0 to 1, for each class number among a question's answers.

    As in ViLT, several people's answers are counted as typed. A single answer is normalised.
    """
    counts = Counter(answers if len(answers) > 1 else map(normalise, answers))
    return {
        classes[answer]: credit(count, len(answers))
        for answer, count in counts.items()
        if answer in classes
    }
