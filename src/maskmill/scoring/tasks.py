"""Each kind of task's outcomes, from what the model scored or predicted."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.data.text.answers import normalise
from maskmill.errors import MaskmillError
from maskmill.scoring.accuracy import answer_score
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
    """By side. `blocks` has the scores by which each side's items are ordered."""
    by_side, own = {}, own_pairs(image_of)
    for side, scores in blocks.items():
        strict = standing(scores, side, own)
        fair = standing(scores, side, pairs_by_wording(image_of, wording_of))
        columns = {"higher": strict.higher, "tied": strict.tied, "right": strict.right}
        columns |= {f"fair_{name}": counts for name, counts in vars(fair).items()}
        if fold_size:
            folded = standing(scores, side, own, within_folds(image_of, fold_size))
            images = image_of if side == "image" else np.arange(len(strict.higher))
            columns |= {"fold": images // fold_size}
            columns |= {"fold_higher": folded.higher, "fold_tied": folded.tied}
        by_side[side] = columns
    return by_side


def contrast_outcomes(scores: NDArray[np.floating]) -> Columns:
    """`scores` is (captions, 2), with each caption's own image first. A tie fails."""
    if not np.isfinite(scores).all():
        raise MaskmillError("The model gave a score that is not finite, so no case can be judged.")
    own, other = scores.reshape(-1, 2, 2).transpose(2, 0, 1)
    return {
        "text_right": (own > other[:, ::-1]).all(axis=1),
        "image_right": (own > other).all(axis=1),
    }


def question_outcomes(predicted: Sequence[str], corpus: Corpus, training: Corpus) -> Columns | None:
    """The baseline gives the commonest answer of `training` to every question."""
    truth = corpus.values("answers")
    if not all(truth):  # Only a test server has these answers.
        return None
    commonest = normalise(Counter(training.each("consensus")).most_common(1)[0][0])
    return {
        "prediction": np.array(predicted),
        "credit": np.array(list(map(answer_score, predicted, truth))) / 100,
        "baseline": np.array([answer_score(commonest, answers) for answers in truth]) / 100,
    }


def statement_outcomes(
    predicted: Sequence[int], labels: Sequence[int], groups: Sequence[str], commonest: int
) -> Columns:
    return {
        "prediction": np.where(predicted, "true", "false"),
        "credit": np.equal(predicted, labels).astype(float),
        "baseline": np.equal(commonest, labels).astype(float),
        "group": np.unique(groups, return_inverse=True)[1],
    }
