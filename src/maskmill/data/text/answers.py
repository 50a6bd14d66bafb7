"""Answers to visual questions: how they are compared and credited, and the classes to predict."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(n) for n, word in enumerate(_NUMBERS.split())} | {"none": "0"}
# Words and whole numbers, in which a hyphen or an apostrophe can only join letters.
_PLAIN_WORDS = re.compile(r"(?:[^\W_]|,? |(?<=[^\W\d])[-'](?=[^\W\d]))+")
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


def as_label(answer: str) -> str:
    """Return a user's answer without its case, extra spaces and full stop. Signs all stay."""
    label = " ".join(answer.lower().split())
    return label.removesuffix(".") or label


def _compared_form(answer: str, answer_count: int) -> str:
    """Return the form in which a user's answer is compared, for a question with so many answers.

    A lone answer is a label. Several are what people typed, and VQA's normalisation evens those
    out. But it would make one answer of B+ and B-, so it is applied only to plain words.
    """
    label = as_label(answer)
    if answer_count > 1 and _PLAIN_WORDS.fullmatch(label):
        return normalise(label) or label
    return label


def credit(matches: int, answers: int) -> float:
    """Return the VQA accuracy, from 0 to 1, of a prediction.

    answers: how many reference answers the question has.
    matches: how many of those equal the prediction.

    The accuracy is min(1, matches / 3), averaged over the ways to leave one answer out. With one
    answer none would be left, so a match counts in full.
    """
    if answers == 1:
        return float(matches)
    one_left_out = matches * min(1, (matches - 1) / 3)
    return (one_left_out + (answers - matches) * min(1, matches / 3)) / answers


def answer_score(prediction: str, answers: Sequence[str], own: bool = False) -> float:
    """Return the VQA accuracy of one prediction, in percent.

    own: whether the question is a user's own. A published one is scored as the VQA server does.
    """
    texts = [trim(text) for text in (prediction, *answers)]
    if own:
        texts = [_compared_form(text, len(answers)) for text in texts]
    # If several annotators all agree, the official script normalises neither their answers nor the
    # prediction.
    elif len(set(texts[1:])) > 1 or len(answers) == 1:
        texts = [normalise(text) for text in texts]
    return 100 * credit(texts[1:].count(texts[0]), len(answers))


def class_of(answer: str, own: bool) -> str:
    """Return the name of the class that `answer` counts towards."""
    return as_label(answer) if own else normalise(answer)


def answer_classes(consensus: Iterable[str], min_count: int, own: bool = False) -> tuple[str, ...]:
    """Return the classes that occur at least `min_count` times, in first-seen order."""
    counts: Counter[str] = Counter()
    for answer, count in Counter(consensus).items():
        counts[class_of(answer, own)] += count
    return tuple(answer for answer, count in counts.items() if count >= min_count)


def soft_targets(
    answers: Sequence[str], classes: dict[str, int], own: bool = False
) -> dict[int, float]:
    """Return the training target, from 0 to 1, for each class number among a question's answers.

    For a user's question, that is the credit which the class would get. For a published one, as in
    ViLT, several people's answers are counted as typed, and a single answer is normalised.
    """
    if own:
        labels = [label for label in dict.fromkeys(map(as_label, answers)) if label in classes]
        return {classes[label]: answer_score(label, answers, own) / 100 for label in labels}
    counts = Counter(answers if len(answers) > 1 else map(normalise, answers))
    return {
        classes[answer]: credit(count, len(answers))
        for answer, count in counts.items()
        if answer in classes
    }


def differ_from_vqa(questions: Iterable[Sequence[str]]) -> bool:
    """Return whether a user's questions, each given as its answers, get other classes or credit
    than VQA's normalisation and full credit for any of two or three answers would give them.

    Runs that were trained in that way have the earlier name, and are not reused.
    """
    labels: set[str] = set()
    for answers in questions:
        if len(answers) in (2, 3):
            return True
        if len(answers) > 1 and any(answer != normalise(answer) for answer in answers):
            return True
        labels.update(map(as_label, answers))
    return len(set(map(normalise, labels))) < len(labels)
