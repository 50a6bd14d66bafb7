"""The accuracy of an answer, in percent."""

from collections.abc import Sequence

from maskmill.data.text.answers import credit, normalise, trim


def answer_score(prediction: str, answers: Sequence[str]) -> float:
    """The official VQA accuracy of one prediction. Against a single answer, an exact match."""
    prediction, answers = trim(prediction), [trim(answer) for answer in answers]
    # The official script leaves a unanimous crowd's answers, and the prediction, as they are.
    if len(set(answers)) > 1 or len(answers) == 1:
        prediction, answers = normalise(prediction), [normalise(answer) for answer in answers]
    return 100 * credit(answers.count(prediction), len(answers))
