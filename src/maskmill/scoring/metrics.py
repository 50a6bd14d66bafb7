"""Metrics, derived from outcomes. None of them needs the model or the data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from maskmill.runs.result import Score
from maskmill.scoring.outcomes import Outcomes
from maskmill.scoring.recall import KS, SIDES, chance_hit, expected_hit

FAIR_SUFFIX, FOLD_SUFFIX = "_fair", "_1k"
CASE_CHANCE = {"text_score": 0.25, "image_score": 0.25, "group_score": 1 / 6}


@dataclass(frozen=True)
class PerQuery:
    """A metric that is a mean over queries. Values and baselines run from 0 to 1."""

    name: str
    rows: NDArray[np.int64]  # its queries, as rows of the outcomes
    values: NDArray
    baselines: NDArray

    @property
    def score(self) -> Score:
        return {
            "metric": self.name,
            "value": 100 * float(np.mean(self.values)),
            "baseline": 100 * float(np.mean(self.baselines)),
            "queries": len(self.rows),
        }


class _Side:
    """The queries of one direction of retrieval."""

    def __init__(self, outcomes: Outcomes, side: str) -> None:
        self._outcomes, self._side = outcomes, side
        self.rows = np.flatnonzero(outcomes.column("kind") == side)
        self._candidates = len(outcomes.table) - len(self.rows)
        self.name = "video" if side == "image" and outcomes.facts["data"] == "clips" else side

    def __getitem__(self, column: str) -> NDArray:
        return self._outcomes.column(column)[self.rows]

    @property
    def ranks(self) -> NDArray:
        return 1 + self["higher"] + self["tied"]

    def recall(self, k: int) -> PerQuery:
        chance = chance_hit(k, self["right"], self._candidates)
        return PerQuery(f"{self.name}_r{k}", self.rows, self.ranks <= k, chance)

    def fair_recall(self, k: int) -> PerQuery:
        credit = expected_hit(k, self["fair_higher"], self["fair_tied"], self["fair_level"])
        chance = chance_hit(k, self["fair_right"], self._candidates)
        return PerQuery(f"{self.name}_r{k}{FAIR_SUFFIX}", self.rows, credit, chance)

    def fold_recall(self, k: int) -> PerQuery:
        found = self["fold_higher"] + self["fold_tied"] < k
        folds = len(np.unique(self["fold"]))
        chance = chance_hit(k, self["right"], self._candidates // folds)
        return PerQuery(f"{self.name}_r{k}{FOLD_SUFFIX}", self.rows, found, chance)


def _of_retrieval(outcomes: Outcomes) -> Iterator[PerQuery]:
    sides = [_Side(outcomes, side) for side in SIDES]
    yield from (side.recall(k) for side in sides for k in KS)
    yield from (side.fair_recall(k) for side in sides for k in KS)
    if outcomes.facts.get("fold_size"):
        yield from (side.fold_recall(k) for side in sides for k in KS)


def _consistency(outcomes: Outcomes, accuracy: PerQuery) -> PerQuery:
    """A group of statements is one query, which stands on its first statement's row."""
    _, firsts, group_of = np.unique(
        outcomes.column("group"), return_index=True, return_inverse=True
    )
    values, baselines = (
        np.bincount(group_of, weights=credit < 1) == 0
        for credit in (accuracy.values, accuracy.baselines)
    )
    return replace(accuracy, name="consistency", rows=firsts, values=values, baselines=baselines)


def per_query(outcomes: Outcomes) -> list[PerQuery]:
    kind, rows = outcomes.facts["data"], np.arange(len(outcomes.table))
    if kind in ("captions", "clips"):
        return list(_of_retrieval(outcomes))
    if kind == "contrasts":
        text, image = outcomes.column("text_right"), outcomes.column("image_right")
        passed = zip(CASE_CHANCE.items(), (text, image, text & image), strict=True)
        return [PerQuery(name, rows, right, np.array([chance])) for (name, chance), right in passed]
    accuracy = PerQuery("accuracy", rows, outcomes.column("credit"), outcomes.column("baseline"))
    return [accuracy, _consistency(outcomes, accuracy)] if kind == "statements" else [accuracy]


def scores_of(outcomes: Outcomes) -> list[Score]:
    """Return every metric of one split. Median ranks are ranks, and the rest are in percent."""
    scores = [metric.score for metric in per_query(outcomes)]
    if outcomes.facts["data"] not in ("captions", "clips"):
        return scores
    recalls, others = scores[: len(SIDES) * len(KS)], scores[len(SIDES) * len(KS) :]
    if outcomes.facts["scorer"] == "dual":  # ViLEM's R@S
        value, baseline = sum(r["value"] for r in recalls), sum(r["baseline"] for r in recalls)
        recalls.append({"metric": "r_sum", "value": value, "baseline": baseline})
    medians: list[Score] = [
        {"metric": f"{s.name}_medr", "value": float(np.median(s.ranks)), "queries": len(s.rows)}
        for s in (_Side(outcomes, side) for side in SIDES)
    ]
    return [*recalls, *medians, *others]
