"""Scoring a model on one split, whatever its family, its task and its scorer."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskmill.core import distributed, watchdog
from maskmill.core.files import write_text
from maskmill.core.result import HalfPrecision, Json, Score
from maskmill.core.settings import FinetuneSettings
from maskmill.data.store.choices import choices_of
from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.scoring import choosing, classify, dual, examples
from maskmill.scoring.detection import detection_scores
from maskmill.scoring.half import RankingRule, score_in_half
from maskmill.scoring.joint import Gallery
from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import Columns, Outcomes
from maskmill.scoring.queries import describe_images, describe_texts, wordings
from maskmill.scoring.recall import (
    SIDES,
    Blocks,
    own_pairs,
    pairs_by_wording,
    retrieval_outcomes,
    within_folds,
)
from maskmill.scoring.reranked import Shortlister, compare_methods, reranked_scores
from maskmill.scoring.shortlists import DualScores

T = TypeVar("T")


@dataclass(frozen=True)
class Scoring:
    """One split to score, and the settings to score it with."""

    split: str
    corpus: Corpus
    scorer: Literal["joint", "dual"]
    folder: Path  # receives the predictions and embeddings
    shards: Path  # receives partial scores, from which a stopped job resumes
    captions_per_image: int | None = None  # Use only each image's first captions. None uses all.
    training: Corpus | None = None  # gives the baseline for questions and statements
    shortlister: Shortlister | None = None  # If set, the model reranks this dual encoder's best.
    report: Callable[[int, int], None] = lambda done, total: None  # called with the progress
    training_splits: tuple[str, ...] = ()  # the source's splits in which word counts are taken
    fold_size: int | None = None  # Also score folds of this many images, as for COCO 1K.
    half: bool = False  # Score all pairs in fp16, and recheck the close ones in fp32.
    may_compile: bool = True  # Scoring in fp16 may use torch.compile.
    task: FinetuneSettings = field(default_factory=FinetuneSettings)  # its prompts, or its rules


@dataclass(frozen=True)
class SplitScores:
    """The result of scoring one split."""

    outcomes: Outcomes | None = None  # None where only a test server has the answers
    whole_split: list[Score] = field(default_factory=list)  # scores not derived from outcomes
    examples: Json = field(default_factory=dict)  # for the figures
    methods: list[Json] = field(default_factory=list)  # from `compare_methods`
    half_precision: HalfPrecision | None = None

    @property
    def rows(self) -> list[Score]:
        """Every score of the split."""
        return (scores_of(self.outcomes) if self.outcomes else []) + self.whole_split


def score_split(model: Model, scoring: Scoring) -> SplitScores:
    """Score `model` on one split. Every process must call this. Only process 0 gets the scores."""
    kind = "choices" if scoring.task.wrong_captions else scoring.corpus.store.facts["kind"]
    if scoring.scorer == "joint" and kind in _ON_ALL_PROCESSES:
        return _ON_ALL_PROCESSES[kind](model, scoring)
    return _ON_ONE_PROCESS[kind](model, scoring) if distributed.rank() == 0 else SplitScores()


def _make_outcomes(
    scoring: Scoring, by_kind: dict[str, Columns], **facts: int | str | None
) -> Outcomes:
    store = scoring.corpus.store
    origin = {"store": store.folder.name, "fingerprint": store.facts["fingerprint"]}
    method = {"data": store.facts["kind"], "scorer": scoring.scorer}
    return Outcomes.of(by_kind, {**origin, **method, **facts})


def _text_query_outcomes(
    scoring: Scoring, kind: str, columns: Columns, examples: NDArray, **facts: str
) -> Outcomes:
    """Return outcomes in which the texts of these `examples` are queries of this `kind`."""
    described = describe_texts(scoring.corpus, examples, scoring.training_splits)
    return _make_outcomes(scoring, {kind: described | columns}, **facts)


def _fold_size(scoring: Scoring, gallery: Gallery) -> int | None:
    """Return the images per fold, or None if this gallery is not scored in folds."""
    size = scoring.fold_size
    images = len(gallery.images)
    if not size or images <= size or images % size:
        return None
    if scoring.shortlister:  # A shortlist comes from the whole gallery, so it cannot rank a fold.
        return None
    return size


def _retrieval_outcomes(
    scoring: Scoring, gallery: Gallery, blocks: Mapping[str, Blocks], **facts: int
) -> Outcomes:
    """Return the outcomes of retrieval in both directions. `blocks` has each side's scores."""
    corpus = scoring.corpus
    fold_size = _fold_size(scoring, gallery)
    wording_of = wordings(corpus.values("text", gallery.captions))
    by_side = retrieval_outcomes(blocks, gallery.image_of, wording_of, fold_size)
    captions = describe_texts(corpus, gallery.captions, scoring.training_splits)
    by_kind = {
        "image": captions | by_side["image"],
        "text": describe_images(corpus, gallery.images) | by_side["text"],
    }
    return _make_outcomes(scoring, by_kind, fold_size=fold_size, **facts)


def _joint_retrieval(model: Model, scoring: Scoring) -> SplitScores:
    if scoring.shortlister:
        return _reranked_retrieval(model, scoring, scoring.shortlister)
    gallery = Gallery(scoring.corpus, scoring.shards, scoring.captions_per_image)
    if scoring.half:
        return _half_retrieval(model, scoring, gallery)
    gallery.score_together(model, scoring.report)
    if distributed.rank():
        return SplitScores()
    return SplitScores(_retrieval_outcomes(scoring, gallery, dict.fromkeys(SIDES, gallery.blocks)))


def _half_retrieval(model: Model, scoring: Scoring, gallery: Gallery) -> SplitScores:
    corpus = scoring.corpus
    right = pairs_by_wording(gallery.image_of, wordings(corpus.values("text", gallery.captions)))
    # These must cover every ranking that `retrieval_outcomes` makes.
    rules = [RankingRule(own_pairs(gallery.image_of)), RankingRule(right)]
    fold_size = _fold_size(scoring, gallery)
    if fold_size:
        rules.append(RankingRule(right, within_folds(gallery.image_of, fold_size)))
    rechecked = score_in_half(
        model,
        corpus,
        scoring.shards,
        scoring.captions_per_image,
        rules,
        scoring.report,
        scoring.may_compile,
    )
    if not rechecked:  # This is not process 0.
        return SplitScores()
    scores, facts = rechecked
    block_count = math.ceil(len(scores) / 64)
    blocks = dict.fromkeys(SIDES, lambda: np.array_split(scores, block_count))
    outcomes = _retrieval_outcomes(scoring, gallery, blocks, exact_ranks=facts["exact_ranks"])
    return SplitScores(outcomes, half_precision=facts)


def _reranked_retrieval(model: Model, scoring: Scoring, shortlister: Shortlister) -> SplitScores:
    # If the dual encoder's run is redone, it shortlists other pairs, so it needs other shards.
    shards = scoring.shards.with_name(f"{scoring.split}-{shortlister.checksum[:8]}")
    gallery = Gallery(scoring.corpus, shards, scoring.captions_per_image)
    blocks = reranked_scores(model, gallery, shortlister, scoring.report)
    if distributed.rank():
        return SplitScores()
    scored = SplitScores(_retrieval_outcomes(scoring, gallery, blocks))
    if not shortlister.load:
        return scored
    methods = compare_methods(model, scoring.corpus, gallery, shortlister, blocks)
    return replace(scored, methods=methods)


def _option_scores(
    model: Model, scoring: Scoring, texts: Sequence[NDArray], images: NDArray, options: NDArray
) -> NDArray[np.float32]:
    make = choosing.dual_scorer if scoring.scorer == "dual" else choosing.joint_scorer
    scorer = make(model, *texts)
    return choosing.option_scores(scorer, scoring.corpus, images, options, scoring.report)


def _contrasts(model: Model, scoring: Scoring) -> SplitScores:
    corpus = scoring.corpus
    captions = np.arange(len(corpus))
    texts = [array[:, None] for array in corpus.texts(captions)]
    pairs = corpus.image_rows.ravel(), captions.repeat(2)[:, None]
    scores = _option_scores(model, scoring, texts, *pairs).reshape(-1, 2)
    columns = choosing.contrast_outcomes(scores)
    outcomes = _text_query_outcomes(scoring, "case", columns, captions[::2])
    return SplitScores(outcomes, examples={"contrasts": examples.contrast_examples(corpus, scores)})


def _choices(model: Model, scoring: Scoring) -> SplitScores:
    """Score choices or classes. The baseline is what can be had without the image."""
    corpus = scoring.corpus
    choices = choices_of(corpus, scoring.task)
    images = corpus.image_rows[choices.examples, 0]
    texts = choices.token_ids, choices.lengths
    scores = _option_scores(model, scoring, texts, images, choices.options)
    columns = choosing.choice_outcomes(choices, scores)
    if corpus.store.facts["kind"] == "classes":
        columns["prediction"] = np.array(choices.names)[scores.argmax(axis=1)]
        columns["baseline"] = (choices.right == np.bincount(choices.right).argmax()).astype(float)
        return SplitScores(_text_query_outcomes(scoring, "class", columns, choices.examples))
    columns["baseline"] = choosing.text_only_credit(choices, images)
    outcomes = _text_query_outcomes(scoring, "choice", columns, choices.examples, data="choices")
    return SplitScores(outcomes)


def _classification(model: Model, scoring: Scoring) -> SplitScores:
    """Predict answers to questions or the truth of statements, and write the predictions."""
    corpus = scoring.corpus
    training = scoring.training
    assert training is not None
    ranks = distributed.rank(), distributed.world_size()
    classes = classify.predict_classes(model, corpus, *ranks).tolist()
    if distributed.rank():
        return SplitScores()
    ids = [int(id_) if re.fullmatch("0|[1-9][0-9]*", id_) else id_ for id_ in corpus.values("id")]
    predictions: list[Json]
    if model.heads.answers:
        answers = [model.heads.answers[number] for number in classes]
        # This is the format that VQA's test server takes.
        predictions = [
            {"question_id": id_, "answer": answer} for id_, answer in zip(ids, answers, strict=True)
        ]
        kind = "question"
        columns = classify.question_outcomes(answers, corpus, training)
    else:
        predictions = [
            {"identifier": id_, "label": bool(label)}
            for id_, label in zip(ids, classes, strict=True)
        ]
        commonest = Counter(training.each("label")).most_common(1)[0][0]
        labels = corpus.values("label")
        groups = corpus.values("group")
        kind = "statement"
        columns = classify.statement_outcomes(classes, labels, groups, commonest)
    write_text(scoring.folder / f"predictions-{scoring.split}.json", json.dumps(predictions))
    if not columns:
        return SplitScores()
    return SplitScores(_text_query_outcomes(scoring, kind, columns, np.arange(len(corpus))))


def _with_progress(items: Sequence[T], scoring: Scoring) -> Iterator[T]:
    for done, item in enumerate(items):
        watchdog.feed()
        scoring.report(done, len(items))
        yield item


def _dual_retrieval(model: Model, scoring: Scoring) -> SplitScores:
    corpus = scoring.corpus
    gallery = Gallery(corpus, scoring.shards, scoring.captions_per_image)
    texts = dual.embed_texts(model, *corpus.texts(gallery.captions))
    parts = _with_progress(list(dual.batches(gallery.images)), scoring)
    scores = DualScores(dual.embed_images(model, map(corpus.images, parts)), texts)
    outcomes = _retrieval_outcomes(scoring, gallery, dict.fromkeys(SIDES, scores.blocks))
    scores.save(scoring.folder, scoring.split)
    shown = {"retrieval": examples.retrieval_examples(corpus, gallery, scores)}
    detection = detection_scores(model, corpus) if model.detects_edits and corpus.edits else []
    return SplitScores(outcomes, detection, dict(shown))


def _dual_clips(model: Model, scoring: Scoring) -> SplitScores:
    from maskmill.data.images.video import frames  # Only this task needs PyAV.

    corpus = scoring.corpus
    gallery = Gallery(corpus, scoring.shards, scoring.captions_per_image)
    clips = (
        [corpus.prepare(frame) for frame in frames(corpus.store.image(number), dual.FRAMES)]
        for number in _with_progress(gallery.images.tolist(), scoring)
    )
    texts = dual.embed_texts(model, *corpus.texts(gallery.captions))
    scores = DualScores(dual.embed_clips(model, clips), texts)
    return SplitScores(_retrieval_outcomes(scoring, gallery, dict.fromkeys(SIDES, scores.blocks)))


# The functions that score each kind of task. Only the joint scorer's longest tasks are shared out.
_ON_ALL_PROCESSES = {
    "captions": _joint_retrieval,
    "questions": _classification,
    "statements": _classification,
}
_ON_ONE_PROCESS = {
    "captions": _dual_retrieval,
    "clips": _dual_clips,
    "contrasts": _contrasts,
    "choices": _choices,
    "classes": _choices,
}
