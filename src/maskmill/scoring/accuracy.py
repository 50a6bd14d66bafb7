"""The accuracy of an answer, in percent."""

from collections.abc import Sequence

from maskmill.data.text.answers import credit, normalise, trim


def answer_score(prediction: str, answers: Sequence[str]) -> float:
    """Return the official VQA accuracy of one prediction, in percent.

    With only one true answer, this is an exact match after normalising both.
    """
    prediction = trim(prediction)
    answers = [trim(answer) for answer in answers]
    # If several annotators all agree, the official script normalises neither their answers nor the
    # prediction.
    if len(set(answers)) > 1 or len(answers) == 1:
        prediction = normalise(prediction)
        answers = [normalise(answer) for answer in answers]
    return 100 * credit(answers.count(prediction), len(answers))
