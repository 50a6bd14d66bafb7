"""Scoring a model on one split, whatever its task."""

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.data.answers import normalise
from maskmill.data.corpus import Corpus
from maskmill.evaluation.accuracy import question_accuracy, statement_scores
from maskmill.evaluation.all_pairs import Gallery
from maskmill.evaluation.classify import predict_classes
from maskmill.evaluation.contrasts import CHANCE, contrast_scores
from maskmill.evaluation.recall import Ints, chance_recalls, recalls, retrieval_ranks
from maskmill.files import write_text
from maskmill.vilt.model import Vilt

Scores = list[dict[str, Any]]


def evaluate(
    model: Vilt,
    corpus: Corpus,
    training: Corpus | None,
    captions_per_image: int | None,
    shards: Path,
    predictions: Path,
    ranks: tuple[int, int],
    report: Callable[[int, int], None],
) -> Scores:
    """Rows of metric, value, baseline and queries. `ranks` is (this process, all of them).

    The baseline is chance for retrieval, and else the commonest answer of `training`.
    """
    heads = model.blueprint.heads
    if not (heads.answers or heads.statement_images):
        gallery = Gallery(corpus, shards, captions_per_image)
        gallery.score(model, *ranks, report)
        if ranks[1] > 1:
            torch.distributed.barrier()
        return retrieval_rows(retrieval_ranks(gallery.blocks, gallery.image_of), gallery.image_of)
    assert training is not None
    classes = predict_classes(model, corpus, *ranks).tolist()
    ids = [int(id_) if re.fullmatch("0|[1-9][0-9]*", id_) else id_ for id_ in corpus.values("id")]
    if heads.answers:
        answers = [heads.answers[number] for number in classes]
        # The format that VQA's test server takes.
        rows = [{"question_id": i, "answer": a} for i, a in zip(ids, answers, strict=True)]
        scores = _questions(answers, corpus, training)
    else:
        rows = [{"identifier": i, "label": bool(c)} for i, c in zip(ids, classes, strict=True)]
        scores = _statements(classes, corpus, training)
    if ranks[0] == 0:
        write_text(predictions, json.dumps(rows))
    return scores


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
    sums = {key: sum(row[key] for row in rows) for key in ("value", "baseline")}
    return [*rows, {"metric": "r_sum", **sums}]


def clip_rows(ranks: dict[str, Ints], image_of: Ints) -> Scores:
    """With each direction's median rank, where lower is better."""
    medians = [
        {"metric": f"{side}_medr", "value": float(np.median(each)), "queries": len(each)}
        for side, each in ranks.items()
    ]
    rows = dual_rows(ranks, image_of) + medians
    return [row | {"metric": row["metric"].replace("image", "video")} for row in rows]


def contrast_rows(scores: NDArray[np.floating]) -> Scores:
    return score_rows(contrast_scores(scores), CHANCE, dict.fromkeys(CHANCE, len(scores) // 2))


def _questions(predicted: list[str], corpus: Corpus, training: Corpus) -> Scores:
    truth = corpus.values("answers")
    if not all(truth):  # Only a test server has these answers.
        return []
    commonest = normalise(Counter(training.each("consensus")).most_common(1)[0][0])
    value, baseline = (question_accuracy(p, truth) for p in (predicted, [commonest] * len(truth)))
    return score_rows({"accuracy": value}, {"accuracy": baseline}, {"accuracy": len(truth)})


def _statements(predicted: list[int], corpus: Corpus, training: Corpus) -> Scores:
    labels, groups = corpus.values("label"), corpus.values("group")
    commonest = Counter(training.each("label")).most_common(1)[0][0]
    values = statement_scores(predicted, labels, groups)
    baselines = statement_scores([commonest] * len(labels), labels, groups)
    return score_rows(values, baselines, {"accuracy": len(labels), "consistency": len(set(groups))})
