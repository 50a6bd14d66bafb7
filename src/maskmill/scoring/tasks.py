"""Each kind of task's rows of scores, with their baselines."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from maskmill.data.store.corpus import Corpus
from maskmill.data.text.answers import normalise
from maskmill.runs.result import Score
from maskmill.scoring.accuracy import question_accuracy, statement_scores
from maskmill.scoring.contrasts import CHANCE, contrast_scores
from maskmill.scoring.recall import Ints, chance_recalls, recalls

Scores = list[Score]


def score_rows(
    values: dict[str, float], baselines: dict[str, float], queries: dict[str, int]
) -> Scores:
    return [
        {"metric": name, "value": value, "baseline": baselines[name], "queries": queries[name]}
        for name, value in values.items()
    ]


def retrieval_rows(ranks: dict[str, Ints], image_of: Ints) -> Scores:
    values = recalls(ranks)
    queries = {metric: len(ranks[metric.partition("_")[0]]) for metric in values}
    return score_rows(values, chance_recalls(image_of), queries)


def dual_rows(ranks: dict[str, Ints], image_of: Ints) -> Scores:
    """With R@S, the sum of the six recalls."""
    rows = retrieval_rows(ranks, image_of)
    value, baseline = sum(row["value"] for row in rows), sum(row["baseline"] for row in rows)
    return [*rows, {"metric": "r_sum", "value": value, "baseline": baseline}]


def clip_rows(ranks: dict[str, Ints], image_of: Ints) -> Scores:
    """With each direction's median rank, where lower is better."""
    medians: Scores = [
        {"metric": f"{side}_medr", "value": float(np.median(each)), "queries": len(each)}
        for side, each in ranks.items()
    ]
    rows = dual_rows(ranks, image_of) + medians
    return [{**row, "metric": row["metric"].replace("image", "video")} for row in rows]


def contrast_rows(scores: NDArray[np.floating]) -> Scores:
    return score_rows(contrast_scores(scores), CHANCE, dict.fromkeys(CHANCE, len(scores) // 2))


def question_rows(predicted: list[str], corpus: Corpus, training: Corpus) -> Scores:
    """The baseline gives the commonest answer of `training` to every question."""
    truth = corpus.values("answers")
    if not all(truth):  # Only a test server has these answers.
        return []
    commonest = normalise(Counter(training.each("consensus")).most_common(1)[0][0])
    value, baseline = (question_accuracy(p, truth) for p in (predicted, [commonest] * len(truth)))
    return score_rows({"accuracy": value}, {"accuracy": baseline}, {"accuracy": len(truth)})


def statement_rows(predicted: list[int], corpus: Corpus, training: Corpus) -> Scores:
    labels, groups = corpus.values("label"), corpus.values("group")
    commonest = Counter(training.each("label")).most_common(1)[0][0]
    values = statement_scores(predicted, labels, groups)
    baselines = statement_scores([commonest] * len(labels), labels, groups)
    return score_rows(values, baselines, {"accuracy": len(labels), "consistency": len(set(groups))})
