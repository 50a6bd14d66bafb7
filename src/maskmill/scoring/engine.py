"""Scoring a model on one split, whatever its family, its task and its scorer."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskmill import distributed
from maskmill.data.store.corpus import Corpus
from maskmill.files import write_text
from maskmill.models.base import Model
from maskmill.runs.result import Json, Score
from maskmill.scoring import dual, examples, tasks
from maskmill.scoring.classify import predict_classes
from maskmill.scoring.contrasts import joint_contrasts
from maskmill.scoring.joint import Gallery
from maskmill.scoring.recall import retrieval_ranks
from maskmill.scoring.reranked import Shortlister, compare_methods, reranked_ranks
from maskmill.scoring.shortlists import DualScores

T = TypeVar("T")


@dataclass(frozen=True)
class Scoring:
    """One split to score, and how."""

    split: str
    corpus: Corpus
    scorer: Literal["joint", "dual"]
    folder: Path  # the run's, for predictions and embeddings
    shards: Path  # for scores so far, which a job that is stopped keeps
    captions_per_image: int | None = None
    training: Corpus | None = None  # for the baseline of questions and statements
    shortlister: Shortlister | None = None
    report: Callable[[int, int], None] = lambda done, total: None


@dataclass(frozen=True)
class Scored:
    rows: list[Score]
    examples: Json = field(default_factory=dict)
    methods: list[Json] = field(default_factory=list)


def score_split(model: Model, scoring: Scoring) -> Scored:
    """Every rank must call this. Only the first is sure to get the scores."""
    kind = scoring.corpus.store.facts["kind"]
    if scoring.scorer == "dual":  # Embedding a gallery takes minutes, so one rank does it.
        return _DUAL[kind](model, scoring) if distributed.rank() == 0 else Scored([])
    return _JOINT[kind](model, scoring)


def _joint_retrieval(model: Model, scoring: Scoring) -> Scored:
    if scoring.shortlister:
        return _reranked_retrieval(model, scoring, scoring.shortlister)
    gallery = Gallery(scoring.corpus, scoring.shards, scoring.captions_per_image)
    gallery.score(model, distributed.rank(), distributed.world_size(), scoring.report)
    distributed.barrier()
    ranks = retrieval_ranks(gallery.blocks, gallery.image_of)
    return Scored(tasks.retrieval_rows(ranks, gallery.image_of))


def _reranked_retrieval(model: Model, scoring: Scoring, shortlister: Shortlister) -> Scored:
    # A shortlister that is redone asks for other pairs than the shards so far hold.
    shards = scoring.shards.with_name(f"{scoring.split}-{shortlister.checksum[:8]}")
    gallery = Gallery(scoring.corpus, shards, scoring.captions_per_image)
    ranks = reranked_ranks(model, gallery, shortlister, scoring.report)
    rows = tasks.retrieval_rows(ranks, gallery.image_of)
    if not shortlister.load or distributed.rank():
        return Scored(rows)
    return Scored(rows, methods=compare_methods(model, scoring.corpus, gallery, shortlister, ranks))


def _contrasts(corpus: Corpus, scores: NDArray[np.floating]) -> Scored:
    shown = examples.contrast_examples(corpus, scores)
    return Scored(tasks.contrast_rows(scores), {"contrasts": shown})


def _joint_contrasts(model: Model, scoring: Scoring) -> Scored:
    return _contrasts(scoring.corpus, joint_contrasts(model, scoring.corpus))


def _classes(model: Model, scoring: Scoring) -> Scored:
    corpus, training = scoring.corpus, scoring.training
    assert training is not None
    classes = predict_classes(model, corpus, distributed.rank(), distributed.world_size()).tolist()
    ids = [int(id_) if re.fullmatch("0|[1-9][0-9]*", id_) else id_ for id_ in corpus.values("id")]
    predictions: list[Json]
    if model.heads.answers:
        answers = [model.heads.answers[number] for number in classes]
        # The format that VQA's test server takes.
        predictions = [{"question_id": i, "answer": a} for i, a in zip(ids, answers, strict=True)]
        rows = tasks.question_rows(answers, corpus, training)
    else:
        predictions = [
            {"identifier": i, "label": bool(c)} for i, c in zip(ids, classes, strict=True)
        ]
        rows = tasks.statement_rows(classes, corpus, training)
    if distributed.rank() == 0:
        write_text(scoring.folder / f"predictions-{scoring.split}.json", json.dumps(predictions))
    return Scored(rows)


def _reported(items: Sequence[T], scoring: Scoring) -> Iterator[T]:
    for done, item in enumerate(items):
        scoring.report(done, len(items))
        yield item


def _embed_images(model: Model, scoring: Scoring, numbers: NDArray) -> dual.Vectors:
    parts = _reported(list(dual.batches(numbers)), scoring)
    return dual.embed_images(model, map(scoring.corpus.images, parts))


def _dual_retrieval(model: Model, scoring: Scoring) -> Scored:
    corpus = scoring.corpus
    gallery = Gallery(corpus, scoring.shards, scoring.captions_per_image)
    texts = dual.embed_texts(model, *corpus.texts(gallery.captions))
    scores = DualScores(_embed_images(model, scoring, gallery.images), texts)
    ranks = retrieval_ranks(scores.blocks, gallery.image_of)
    scores.save(scoring.folder, scoring.split)
    rows = tasks.dual_rows(ranks, gallery.image_of) + model.extra_scores(corpus)
    return Scored(rows, {"retrieval": examples.retrieval_examples(corpus, gallery, scores)})


def _dual_contrasts(model: Model, scoring: Scoring) -> Scored:
    corpus = scoring.corpus
    numbers, place = np.unique(corpus.image_rows, return_inverse=True)
    images = _embed_images(model, scoring, numbers)[place.reshape(-1, 2)]
    texts = dual.embed_texts(model, *corpus.texts(np.arange(len(corpus))))
    return _contrasts(corpus, (images * texts[:, None]).sum(axis=2))


def _dual_clips(model: Model, scoring: Scoring) -> Scored:
    from maskmill.data.images.video import frames  # Only this task needs PyAV.

    corpus = scoring.corpus
    gallery = Gallery(corpus, scoring.shards, scoring.captions_per_image)
    clips = (
        [corpus.prepare(frame) for frame in frames(corpus.store.image(number), dual.FRAMES)]
        for number in _reported(gallery.images.tolist(), scoring)
    )
    texts = dual.embed_texts(model, *corpus.texts(gallery.captions))
    ranks = retrieval_ranks(
        DualScores(dual.embed_clips(model, clips), texts).blocks, gallery.image_of
    )
    return Scored(tasks.clip_rows(ranks, gallery.image_of))


# By the kind of the task's data.
_JOINT = {
    "captions": _joint_retrieval,
    "contrasts": _joint_contrasts,
    "questions": _classes,
    "statements": _classes,
}
_DUAL = {"captions": _dual_retrieval, "contrasts": _dual_contrasts, "clips": _dual_clips}
