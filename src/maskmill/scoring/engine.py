"""Scoring a model on one split, whatever its family, its task and its scorer."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskmill import distributed
from maskmill.data.store.corpus import Corpus
from maskmill.files import write_text
from maskmill.models.base import Model
from maskmill.runs.result import HalfPrecision, Json, Score
from maskmill.scoring import dual, examples, tasks
from maskmill.scoring.classify import predict_classes
from maskmill.scoring.contrasts import joint_contrasts
from maskmill.scoring.half import score_in_half
from maskmill.scoring.joint import Gallery
from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import Columns, Outcomes
from maskmill.scoring.queries import describe_images, describe_texts, wordings
from maskmill.scoring.recall import SIDES, Blocks, own_pairs, pairs_by_wording, within_folds
from maskmill.scoring.rechecking import Question
from maskmill.scoring.reranked import Shortlister, compare_methods, reranked_scores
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
    training_splits: tuple[str, ...] = ()  # the source's, in which words are counted
    fold_size: int | None = None
    half: bool = False  # All pairs are scored in fp16, and rechecked.
    may_compile: bool = True


@dataclass(frozen=True)
class Scored:
    outcomes: Outcomes | None = None  # None where only a test server has the answers
    whole_split: list[Score] = field(default_factory=list)  # scores that no one query has
    examples: Json = field(default_factory=dict)
    methods: list[Json] = field(default_factory=list)
    half_precision: HalfPrecision | None = None

    @property
    def rows(self) -> list[Score]:
        return (scores_of(self.outcomes) if self.outcomes else []) + self.whole_split


def score_split(model: Model, scoring: Scoring) -> Scored:
    """Every rank must call this. Only the first is sure to get the scores."""
    kind = scoring.corpus.store.facts["kind"]
    if scoring.scorer == "dual":  # Embedding a gallery takes minutes, so one rank does it.
        return _DUAL[kind](model, scoring) if distributed.rank() == 0 else Scored()
    return _JOINT[kind](model, scoring)


def _outcomes(scoring: Scoring, by_kind: dict[str, Columns], **facts: int | None) -> Outcomes:
    store = scoring.corpus.store
    origin = {"store": store.folder.name, "fingerprint": store.facts["fingerprint"]}
    how = {"data": store.facts["kind"], "scorer": scoring.scorer}
    return Outcomes.of(by_kind, {**origin, **how, **facts})


def _of_texts(scoring: Scoring, kind: str, columns: Columns, every: int = 1) -> Outcomes:
    examples = np.arange(0, len(scoring.corpus), every)
    described = describe_texts(scoring.corpus, examples, scoring.training_splits)
    return _outcomes(scoring, {kind: described | columns})


def _fold_size(scoring: Scoring, gallery: Gallery) -> int | None:
    size, count = scoring.fold_size, len(gallery.images)
    # A shortlist is made from the whole gallery, so it says nothing of a fold.
    return None if not size or count <= size or count % size or scoring.shortlister else size


def _retrieved(
    scoring: Scoring, gallery: Gallery, blocks: Mapping[str, Blocks], **facts: int
) -> Outcomes:
    corpus, size = scoring.corpus, _fold_size(scoring, gallery)
    wording_of = wordings(corpus.values("text", gallery.captions))
    found = tasks.retrieval_outcomes(blocks, gallery.image_of, wording_of, size)
    by_kind = {
        "image": describe_texts(corpus, gallery.captions, scoring.training_splits) | found["image"],
        "text": describe_images(corpus, gallery.images) | found["text"],
    }
    return _outcomes(scoring, by_kind, fold_size=size, **facts)


def _joint_retrieval(model: Model, scoring: Scoring) -> Scored:
    if scoring.shortlister:
        return _reranked_retrieval(model, scoring, scoring.shortlister)
    gallery = Gallery(scoring.corpus, scoring.shards, scoring.captions_per_image)
    if scoring.half:
        return _half_retrieval(model, scoring, gallery)
    gallery.score_together(model, scoring.report)
    if distributed.rank():
        return Scored()
    return Scored(_retrieved(scoring, gallery, dict.fromkeys(SIDES, gallery.blocks)))


def _half_retrieval(model: Model, scoring: Scoring, gallery: Gallery) -> Scored:
    corpus, own = scoring.corpus, own_pairs(gallery.image_of)
    wording_of = wordings(corpus.values("text", gallery.captions))
    # Every ranking that `retrieval_outcomes` makes.
    questions = [Question(own), Question(pairs_by_wording(gallery.image_of, wording_of))]
    if size := _fold_size(scoring, gallery):
        questions.append(Question(own, within_folds(gallery.image_of, size)))
    how = (scoring.captions_per_image, questions, scoring.report, scoring.may_compile)
    if not (found := score_in_half(model, corpus, scoring.shards, *how)):
        return Scored()
    scores, facts = found
    blocks = dict.fromkeys(SIDES, lambda: np.array_split(scores, -(-len(scores) // 64)))
    outcomes = _retrieved(scoring, gallery, blocks, exact_ranks=facts["exact_ranks"])
    return Scored(outcomes, half_precision=facts)


def _reranked_retrieval(model: Model, scoring: Scoring, shortlister: Shortlister) -> Scored:
    # A shortlister that is redone asks for other pairs than the shards so far hold.
    shards = scoring.shards.with_name(f"{scoring.split}-{shortlister.checksum[:8]}")
    gallery = Gallery(scoring.corpus, shards, scoring.captions_per_image)
    blocks = reranked_scores(model, gallery, shortlister, scoring.report)
    if distributed.rank():
        return Scored()
    scored = Scored(_retrieved(scoring, gallery, blocks))
    if not shortlister.load:
        return scored
    methods = compare_methods(model, scoring.corpus, gallery, shortlister, blocks)
    return replace(scored, methods=methods)


def _contrasts(scoring: Scoring, scores: NDArray[np.floating]) -> Scored:
    outcomes = _of_texts(scoring, "case", tasks.contrast_outcomes(scores), every=2)
    shown = examples.contrast_examples(scoring.corpus, scores)
    return Scored(outcomes, examples={"contrasts": shown})


def _joint_contrasts(model: Model, scoring: Scoring) -> Scored:
    return _contrasts(scoring, joint_contrasts(model, scoring.corpus))


def _classes(model: Model, scoring: Scoring) -> Scored:
    corpus, training = scoring.corpus, scoring.training
    assert training is not None
    classes = predict_classes(model, corpus, distributed.rank(), distributed.world_size()).tolist()
    if distributed.rank():
        return Scored()
    ids = [int(id_) if re.fullmatch("0|[1-9][0-9]*", id_) else id_ for id_ in corpus.values("id")]
    predictions: list[Json]
    if model.heads.answers:
        answers = [model.heads.answers[number] for number in classes]
        # The format that VQA's test server takes.
        predictions = [{"question_id": i, "answer": a} for i, a in zip(ids, answers, strict=True)]
        kind, columns = "question", tasks.question_outcomes(answers, corpus, training)
    else:
        predictions = [
            {"identifier": i, "label": bool(c)} for i, c in zip(ids, classes, strict=True)
        ]
        commonest = Counter(training.each("label")).most_common(1)[0][0]
        truth = corpus.values("label"), corpus.values("group")
        kind, columns = "statement", tasks.statement_outcomes(classes, *truth, commonest)
    write_text(scoring.folder / f"predictions-{scoring.split}.json", json.dumps(predictions))
    return Scored(_of_texts(scoring, kind, columns) if columns else None)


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
    outcomes = _retrieved(scoring, gallery, dict.fromkeys(SIDES, scores.blocks))
    scores.save(scoring.folder, scoring.split)
    shown = {"retrieval": examples.retrieval_examples(corpus, gallery, scores)}
    return Scored(outcomes, model.extra_scores(corpus), dict(shown))


def _dual_contrasts(model: Model, scoring: Scoring) -> Scored:
    corpus = scoring.corpus
    numbers, place = np.unique(corpus.image_rows, return_inverse=True)
    images = _embed_images(model, scoring, numbers)[place.reshape(-1, 2)]
    texts = dual.embed_texts(model, *corpus.texts(np.arange(len(corpus))))
    return _contrasts(scoring, (images * texts[:, None]).sum(axis=2))


def _dual_clips(model: Model, scoring: Scoring) -> Scored:
    from maskmill.data.images.video import frames  # Only this task needs PyAV.

    corpus = scoring.corpus
    gallery = Gallery(corpus, scoring.shards, scoring.captions_per_image)
    clips = (
        [corpus.prepare(frame) for frame in frames(corpus.store.image(number), dual.FRAMES)]
        for number in _reported(gallery.images.tolist(), scoring)
    )
    texts = dual.embed_texts(model, *corpus.texts(gallery.captions))
    scores = DualScores(dual.embed_clips(model, clips), texts)
    return Scored(_retrieved(scoring, gallery, dict.fromkeys(SIDES, scores.blocks)))


# By the kind of the task's data.
_JOINT = {
    "captions": _joint_retrieval,
    "contrasts": _joint_contrasts,
    "questions": _classes,
    "statements": _classes,
}
_DUAL = {"captions": _dual_retrieval, "contrasts": _dual_contrasts, "clips": _dual_clips}
