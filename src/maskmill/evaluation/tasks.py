"""Scoring a model on one split, whatever its task."""

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from maskmill.data.answers import normalise
from maskmill.data.corpus import Corpus
from maskmill.evaluation.accuracy import question_accuracy, statement_scores
from maskmill.evaluation.all_pairs import Gallery
from maskmill.evaluation.classify import predict_classes
from maskmill.evaluation.recall import chance_recalls, recalls, retrieval_ranks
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
        return _retrieval(gallery)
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


def _rows(values: dict[str, float], baselines: dict[str, float], queries: dict[str, int]) -> Scores:
    return [
        {"metric": name, "value": value, "baseline": baselines[name], "queries": queries[name]}
        for name, value in values.items()
    ]


def _retrieval(gallery: Gallery) -> Scores:
    ranks = retrieval_ranks(gallery.blocks, gallery.image_of)
    values = recalls(ranks)
    queries = {metric: len(ranks[metric.partition("_")[0]]) for metric in values}
    return _rows(values, chance_recalls(gallery.image_of), queries)


def _questions(predicted: list[str], corpus: Corpus, training: Corpus) -> Scores:
    truth = corpus.values("answers")
    if not all(truth):  # Only a test server has these answers.
        return []
    commonest = normalise(Counter(training.each("consensus")).most_common(1)[0][0])
    value, baseline = (question_accuracy(p, truth) for p in (predicted, [commonest] * len(truth)))
    return _rows({"accuracy": value}, {"accuracy": baseline}, {"accuracy": len(truth)})


def _statements(predicted: list[int], corpus: Corpus, training: Corpus) -> Scores:
    labels, groups = corpus.values("label"), corpus.values("group")
    commonest = Counter(training.each("label")).most_common(1)[0][0]
    values = statement_scores(predicted, labels, groups)
    baselines = statement_scores([commonest] * len(labels), labels, groups)
    return _rows(values, baselines, {"accuracy": len(labels), "consistency": len(set(groups))})
