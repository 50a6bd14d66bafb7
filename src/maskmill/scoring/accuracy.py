"""The accuracy of an answer, in percent."""

from maskmill.data.text.answers import answer_score

__all__ = ["answer_score"]
