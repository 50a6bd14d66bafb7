"""Accuracy on questions and statements, in percent."""

from collections.abc import Sequence

import numpy as np

from maskmill.data.text.answers import credit, normalise, trim


def answer_score(prediction: str, answers: Sequence[str]) -> float:
    """The official VQA accuracy of one prediction. Against a single answer, an exact match."""
    prediction, answers = trim(prediction), [trim(answer) for answer in answers]
    # The official script leaves a unanimous crowd's answers, and the prediction, as they are.
    if len(set(answers)) > 1 or len(answers) == 1:
        prediction, answers = normalise(prediction), [normalise(answer) for answer in answers]
    return 100 * credit(answers.count(prediction), len(answers))


def question_accuracy(predictions: Sequence[str], answers: Sequence[Sequence[str]]) -> float:
    """Over all questions, whether or not the model has a class for their answer."""
    return float(np.mean([answer_score(p, a) for p, a in zip(predictions, answers, strict=True)]))


def statement_scores(
    predictions: Sequence[int], labels: Sequence[int], groups: Sequence[str]
) -> dict[str, float]:
    """Accuracy, and consistency: the share of groups in which every statement is right."""
    right = np.equal(predictions, labels)
    failed = {group for group, correct in zip(groups, right, strict=True) if not correct}
    return {
        "accuracy": 100 * float(right.mean()),
        "consistency": 100 * (1 - len(failed) / len(set(groups))),
    }
