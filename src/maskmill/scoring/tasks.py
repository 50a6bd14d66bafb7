"""Each kind of task's outcomes, from what the model scored or predicted."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import MaskmillError
from maskmill.data.store.corpus import Corpus
from maskmill.data.text.answers import answer_score, class_of
from maskmill.scoring.outcomes import Columns
from maskmill.scoring.recall import (
    Blocks,
    Ints,
    own_pairs,
    pairs_by_wording,
    standing,
    within_folds,
)


def retrieval_outcomes(
    blocks: Mapping[str, Blocks], image_of: Ints, wording_of: Ints, fold_size: int | None = None
) -> dict[str, Columns]:
    """Return each side's columns of outcomes.

    blocks: by side, the scores that order its items.
    image_of, wording_of: (captions,), each caption's image and the id of its wording.
    fold_size: also rank within folds of this many images.

    The recalls come from the `fair_` columns, for which a caption is right for every image that
    has one of its wording. The columns without a prefix count only its own image.
    """
    by_side = {}
    right = pairs_by_wording(image_of, wording_of)
    for side, scores in blocks.items():
        strict = standing(scores, side, own_pairs(image_of))
        fair = standing(scores, side, right)
        columns = {"higher": strict.higher, "tied": strict.tied, "right": strict.right}
        columns |= {f"fair_{name}": counts for name, counts in vars(fair).items()}
        if fold_size:
            folded = standing(scores, side, right, within_folds(image_of, fold_size))
            images = image_of if side == "image" else np.arange(len(strict.higher))
            columns |= {"fold": images // fold_size}
            columns |= {f"fold_{name}": counts for name, counts in vars(folded).items()}
        by_side[side] = columns
    return by_side


def contrast_outcomes(scores: NDArray[np.floating]) -> Columns:
    """Return, for each case of two captions and two images, whether the model matched them.

    scores: (captions, 2), with each caption's own image first. A case's captions are adjacent.
    `text_right` says that both images prefer their own caption, and `image_right` that both
    captions prefer their own image. A tie fails.
    """
    if not np.isfinite(scores).all():
        raise MaskmillError("The model gave a score that is not finite, so no case can be judged.")
    own, other = scores.reshape(-1, 2, 2).transpose(2, 0, 1)
    return {
        "text_right": (own > other[:, ::-1]).all(axis=1),
        "image_right": (own > other).all(axis=1),
    }


def question_outcomes(predicted: Sequence[str], corpus: Corpus, training: Corpus) -> Columns | None:
    """Return each question's prediction and credit, or None if the split has no true answers.

    Credit runs from 0 to 1. The baseline gives the commonest answer of `training` every time.
    """
    truth = corpus.values("answers")
    if not all(truth):  # Only a test server has these answers.
        return None
    own = corpus.store.has_own_questions
    commonest = class_of(Counter(training.each("consensus")).most_common(1)[0][0], own)
    credit = [answer_score(*pair, own) for pair in zip(predicted, truth, strict=True)]
    return {
        "prediction": np.array(predicted),
        "credit": np.array(credit) / 100,
        "baseline": np.array([answer_score(commonest, answers, own) for answers in truth]) / 100,
    }


def statement_outcomes(
    predicted: Sequence[int], labels: Sequence[int], groups: Sequence[str], commonest: int
) -> Columns:
    """Return each statement's prediction, credit and group. The baseline predicts `commonest`."""
    return {
        "prediction": np.where(predicted, "true", "false"),
        "credit": np.equal(predicted, labels).astype(float),
        "baseline": np.equal(commonest, labels).astype(float),
        "group": np.unique(groups, return_inverse=True)[1],
    }
