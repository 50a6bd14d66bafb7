"""Tasks in which an image meets only a few texts: choices, classes, and contrast sets."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from maskmill.core import watchdog
from maskmill.core.errors import Diverged
from maskmill.data.store.choices import Choices
from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.scoring import dual
from maskmill.scoring.joint import PairScorer
from maskmill.scoring.outcomes import Columns
from maskmill.scoring.queries import words_of

_FOLDS = 5
# Given some images, and for each the numbers of its options, it yields each image's scores.
Scorer = Callable[[list[NDArray], list[NDArray]], Iterator[NDArray]]


def joint_scorer(model: Model, token_ids: NDArray, lengths: NDArray) -> Scorer:
    """Score an option by the matching head's logit, averaged over the option's prompts.

    token_ids, lengths: (options, prompts, tokens) and (options, prompts).
    """
    latest: dict[bytes, PairScorer] = {}  # In a task of classes, all images have the same options.

    def scores(images: list[NDArray], options: list[NDArray]) -> Iterator[NDArray]:
        for image, numbers in zip(images, options, strict=True):
            key = numbers.tobytes()
            if key not in latest:
                latest.clear()
                ids = np.concatenate(token_ids[numbers])
                latest[key] = PairScorer(model, ids, lengths[numbers].ravel())
            yield latest[key].scores([image]).reshape(len(numbers), -1).mean(axis=1)

    return scores


def dual_scorer(model: Model, token_ids: NDArray, lengths: NDArray) -> Scorer:
    """Score an option by cosine similarity. The arguments are those of `joint_scorer`.

    As in CLIP_benchmark, an option's embedding is the mean of its prompts' unit vectors,
    normalised again.
    """
    prompts = dual.embed_texts(model, np.concatenate(token_ids), lengths.ravel())
    texts = dual.normalised(prompts.reshape(*lengths.shape, -1).mean(axis=1))

    def scores(images: list[NDArray], options: list[NDArray]) -> Iterator[NDArray]:
        for image, numbers in zip(dual.embed_images(model, [images]), options, strict=True):
            # A matrix product may round equal rows differently, which would break a tie.
            yield (texts[numbers] * image).sum(axis=1)

    return scores


def option_scores(
    scorer: Scorer,
    corpus: Corpus,
    images: NDArray[np.integer],
    options: NDArray[np.integer],
    report: Callable[[int, int], None],
) -> NDArray[np.float32]:
    """Return (queries, columns): the score of each of `options`, or -inf where that is -1.

    images: (queries,), each query's image in the store. Each is read once, for all its queries.
    """
    scores = np.full(options.shape, -np.inf, np.float32)
    numbers, counts = np.unique(images, return_counts=True)
    queries_of = np.split(np.argsort(images, kind="stable"), counts.cumsum()[:-1])
    for batch in dual.batches(np.arange(len(numbers))):
        report(int(batch[0]), len(numbers))
        asked = [options[queries_of[n]] for n in batch]
        distinct = [np.unique(each[each >= 0]) for each in asked]
        scored = scorer(corpus.images(numbers[batch]), distinct)
        for n, each, wanted, values in zip(batch, asked, distinct, scored, strict=True):
            watchdog.feed()
            if not np.isfinite(values).all():
                raise Diverged("The model gave a score that is not finite, so none counts.")
            spread = values[np.searchsorted(wanted, each)]
            scores[queries_of[n]] = np.where(each >= 0, spread, -np.inf)
    return scores


def text_only_credit(choices: Choices, images: NDArray[np.integer]) -> NDArray[np.float64]:
    """Return (queries,): the credit of a judge that sees no image, and breaks ties at random.

    The judge is naive Bayes on a caption's words, pairs of words and length. It learns from the
    right and wrong captions of four fifths of the `images`, and judges those of the others. If it
    does worse than chance, it guesses. That happens where the wrong captions are made of the words
    of other images' right ones: it then learns the words of the fifth that it judges as wrong.
    """
    features = []
    for words in map(words_of, choices.names):
        features.append([*words, *itertools.pairwise(["", *words, ""]), *[None] * len(words)])
    fold_of = np.unique(images, return_inverse=True)[1] % _FOLDS
    queries = [options[options >= 0].tolist() for options in choices.options]
    credit = np.zeros(len(queries))
    for fold in range(_FOLDS):
        counts = defaultdict[object, list[float]](lambda: [1.0, 1.0])  # in right and in wrong ones
        for right, *wrong in itertools.compress(queries, fold_of != fold):
            for option in (right, *wrong):
                for feature in features[option]:
                    counts[feature][option != right] += 1 if option == right else 1 / len(wrong)
        odds = {feature: math.log(right / wrong) for feature, (right, wrong) in counts.items()}
        for n in np.flatnonzero(fold_of == fold):
            scores = [math.fsum(odds.get(f, 0) for f in features[each]) for each in queries[n]]
            is_best = np.isclose(scores, max(scores))
            credit[n] = is_best[0] / is_best.sum()
    chance = 1 / (choices.options >= 0).sum(axis=1)
    return credit if credit.sum() > chance.sum() else chance


def choice_outcomes(choices: Choices, scores: NDArray[np.floating]) -> Columns:
    """Return how many wrong options score above the right one or tie with it, and the credit."""
    own = np.take_along_axis(scores, choices.right[:, None], axis=1)
    higher = (scores > own).sum(axis=1)
    tied = (scores == own).sum(axis=1) - 1
    columns = {"higher": higher, "tied": tied, "credit": (higher + tied == 0).astype(float)}
    return columns | {"group_name": np.array(choices.groups)} if any(choices.groups) else columns


def contrast_outcomes(scores: NDArray[np.floating]) -> Columns:
    """Return, for each case of two captions and two images, whether the model matched them.

    scores: (captions, 2), with each caption's own image first. A case's captions are adjacent.
    `text_right` says that both images prefer their own caption, and `image_right` that both
    captions prefer their own image. A tie fails.
    """
    own, other = scores.reshape(-1, 2, 2).transpose(2, 0, 1)
    return {
        "text_right": (own > other[:, ::-1]).all(axis=1),
        "image_right": (own > other).all(axis=1),
    }
