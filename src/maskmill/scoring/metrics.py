"""Metrics, derived from outcomes. None of them needs the model or the data."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from maskmill.core.result import Score
from maskmill.scoring.outcomes import Outcomes
from maskmill.scoring.recall import KS, SIDES, Standing

FOLD_SUFFIX = "_1k"
# What random scores get on a Winoground case.
CASE_CHANCE = {"text_score": 0.25, "image_score": 0.25, "group_score": 1 / 6}


@dataclass(frozen=True)
class PerQuery:
    """A metric that is a mean over queries. Values and baselines run from 0 to 1."""

    name: str
    rows: NDArray[np.int64]  # its queries, as rows of the outcomes
    values: NDArray  # (queries,)
    baselines: NDArray  # (queries,), or (1,) if they are all equal

    @property
    def score(self) -> Score:
        """The mean value and the mean baseline, in percent."""
        return {
            "metric": self.name,
            "value": 100 * float(np.mean(self.values)),
            "baseline": 100 * float(np.mean(self.baselines)),
            "queries": len(self.rows),
        }


class _RetrievalQueries:
    """The queries of one direction of retrieval. Indexing gives a column, for these queries."""

    def __init__(self, outcomes: Outcomes, side: str) -> None:
        self._outcomes = outcomes
        self._side = side
        self.rows = np.flatnonzero(outcomes.column("kind") == side)
        # The items that these queries choose among are the other direction's queries.
        self._candidates = len(outcomes.table) - len(self.rows)
        self.name = "video" if side == "image" and outcomes.facts["data"] == "clips" else side

    def __getitem__(self, column: str) -> NDArray:
        return self._outcomes.column(column)[self.rows]

    def standing(self, prefix: str = "fair") -> Standing:
        """Return the counts among all items, or with the prefix "fold" within a query's fold."""
        if f"{prefix}_level" not in self._outcomes.table.column_names:
            # Older folds lack two counts. They are those of the gallery, if no caption repeats.
            level = np.minimum(self["fair_level"], self["right"])
            return Standing(self["fold_higher"], self["fold_tied"], level, self["right"])
        return Standing(*(self[f"{prefix}_{field.name}"] for field in fields(Standing)))

    def recalls(self, in_folds: bool = False) -> Iterator[PerQuery]:
        """Yield each recall@k, with ties in random order and captions of equal wording right."""
        standing = self.standing("fold" if in_folds else "fair")
        folds = len(np.unique(self["fold"])) if in_folds else 1
        chance = standing.by_chance(self._candidates // folds)
        for k in KS:
            name = f"{self.name}_r{k}{FOLD_SUFFIX if in_folds else ''}"
            yield PerQuery(name, self.rows, standing.hit(k), chance.hit(k))


def _retrieval_metrics(outcomes: Outcomes) -> Iterator[PerQuery]:
    for in_folds in (False, True) if outcomes.facts.get("fold_size") else (False,):
        for side in SIDES:
            yield from _RetrievalQueries(outcomes, side).recalls(in_folds)


def is_retrieval(outcomes: Outcomes) -> bool:
    return outcomes.facts["data"] in ("captions", "clips")


def ranks(outcomes: Outcomes) -> NDArray[np.float64]:
    """Return the rank of each retrieval query's first right item, averaged over orders of ties."""
    return Standing(*(outcomes.column(f"fair_{field.name}") for field in fields(Standing))).rank


def strict_recalls(outcomes: Outcomes) -> dict[str, float]:
    """Return the recalls as older runs recorded them: a tie or an identical caption is a miss."""
    sides = [_RetrievalQueries(outcomes, side) for side in SIDES if is_retrieval(outcomes)]
    return {
        f"{side.name}_r{k}": 100 * float(np.mean(side["higher"] + side["tied"] < k))
        for side in sides
        for k in KS
    }


def _consistency(outcomes: Outcomes, accuracy: PerQuery) -> PerQuery:
    """Return, for each group of statements, whether all of its statements were judged right.

    A group counts as one query, and takes the row of its first statement.
    """
    _, first_rows, group_of = np.unique(
        outcomes.column("group"), return_index=True, return_inverse=True
    )

    def has_no_error(credit: NDArray) -> NDArray[np.bool_]:
        return np.bincount(group_of, weights=credit < 1) == 0

    values = has_no_error(accuracy.values)
    baselines = has_no_error(accuracy.baselines)
    return replace(
        accuracy, name="consistency", rows=first_rows, values=values, baselines=baselines
    )


def per_query(outcomes: Outcomes) -> list[PerQuery]:
    """Return every metric of these outcomes that is a mean over queries."""
    kind = outcomes.facts["data"]
    rows = np.arange(len(outcomes.table))
    if is_retrieval(outcomes):
        return list(_retrieval_metrics(outcomes))
    if kind == "contrasts":
        text = outcomes.column("text_right")
        image = outcomes.column("image_right")
        passed = {"text_score": text, "image_score": image, "group_score": text & image}
        return [
            PerQuery(name, rows, passed[name], np.array([chance]))
            for name, chance in CASE_CHANCE.items()
        ]
    accuracy = PerQuery("accuracy", rows, outcomes.column("credit"), outcomes.column("baseline"))
    return [accuracy, _consistency(outcomes, accuracy)] if kind == "statements" else [accuracy]


def scores_of(outcomes: Outcomes) -> list[Score]:
    """Return every metric of one split. All are in percent, except the median retrieval ranks."""
    scores = [metric.score for metric in per_query(outcomes)]
    if not is_retrieval(outcomes):
        return scores
    plain_count = len(SIDES) * len(KS)  # The folds' recalls come after these.
    recalls = scores[:plain_count]
    others = scores[plain_count:]
    if outcomes.facts["scorer"] == "dual":  # ViLEM's R@S is the sum of the six recalls.
        value = sum(recall["value"] for recall in recalls)
        baseline = sum(recall["baseline"] for recall in recalls)
        recalls.append({"metric": "r_sum", "value": value, "baseline": baseline})
    medians: list[Score] = []
    for side in SIDES:
        queries = _RetrievalQueries(outcomes, side)
        median = float(np.median(queries.standing().rank))
        medians.append(
            {"metric": f"{queries.name}_medr", "value": median, "queries": len(queries.rows)}
        )
    return [*recalls, *medians, *others]
