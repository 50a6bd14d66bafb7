"""The queries on which two arms differ most."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from maskmill.analysis.datasets import Sample, StudyData
from maskmill.analysis.measures import main_split, main_tasks
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.parameters.paths import find_scores
from maskmill.analysis.parameters.values import match_name, parse_rate
from maskmill.analysis.plots.style import config_label, strategy_label, use_labels
from maskmill.analysis.scores import study_of
from maskmill.core.errors import InputError

# The metrics that have a value for each query, and what their queries are.
_QUERIES = {"image_r1": "caption", "video_r1": "caption", "text_r1": "image", "accuracy": "text"}
_COLUMNS = ["task", "split", "query", "ahead", "image", "a", "b", "sample"]


def _config(scores: pd.DataFrame, typed: object, parameter: str, rate: float) -> pd.DataFrame:
    """Return the rows of an arm, given as "Span, 60%", or as "span" for the nearest `rate`."""
    labels = {name: strategy_label(name) for name in scores["strategy"].unique()}
    text = str(typed).strip()
    name = match_name(text, list(labels), parameter, labels)
    with_rate = None if name else re.fullmatch(r"(.*?)[\s,]+(?:at\s+)?([\d.]+ ?%?)", text)
    if with_rate:
        name = match_name(with_rate[1], list(labels), parameter, labels)
        rate = parse_rate(with_rate[2], parameter)
    rows = scores[scores["strategy"] == name]
    distance = (rows["rate"].fillna(rate) - rate).abs()
    if rows.empty or (with_rate and distance.min() > 1e-9):
        valid = dict.fromkeys(map(config_label, scores["strategy"], scores["rate"]))
        raise InputError(f"{parameter}: there is no {text!r}. Valid: {'; '.join(valid)}.")
    nearest = rows["rate"][distance == distance.min()].max()
    return rows[(rows["rate"] == nearest) | rows["rate"].isna()]


class Differences:
    """Two arms of a study, side by side on each query.

    a, b: each is an arm's name or label, with its rate as in "Span, 60%", or else taken at its
        nearest rate to `rate`. By default `b` is the first arm `among` those given, or of the
        study, and `a` is the next one.
    `labels` has both, and is empty if the study has only one config.
    """

    def __init__(
        self,
        study: str | Path,
        a: object = None,
        b: object = None,
        rate: float = 0.6,
        among: Collection[str] | None = None,
    ) -> None:
        self._path = find_scores(study)
        use_labels(self._path)
        self._outcomes = StudyOutcomes(self._path)
        scores = self._outcomes.scores
        sides = {
            side: _config(scores, typed, side, rate)
            for side, typed in (("a", a), ("b", b))
            if typed is not None
        }
        for side in ("b", "a"):
            rest = (scores[scores["strategy"].isin(among)] if among else scores).drop(
                [n for rows in sides.values() for n in rows.index], errors="ignore"
            )
            if side not in sides and len(rest):
                other_arms = rest[
                    ~rest["strategy"].isin([each["strategy"].iloc[0] for each in sides.values()])
                ]
                arm = (other_arms if len(other_arms) else rest)["strategy"].iloc[0]
                sides[side] = _config(rest, arm, side, rate)
        self._sides = sides if len(sides) == 2 else {}
        self.labels = {
            side: config_label(rows["strategy"].iloc[0], rows["rate"].iloc[0])
            for side, rows in sorted(self._sides.items())
        }
        if len(set(self.labels.values())) == 1:
            raise InputError(f"a and b are both {self.labels['a']}. Name two arms, or two rates.")

    def largest(self, count: int = 3, data_path: str | Path | None = None) -> pd.DataFrame:
        """Return, for each task and kind of `query`, the `count` that each side is most `ahead` on.

        `a` and `b` are the median rank over the side's runs, or for a task that has no ranks their
        mean score. `sample` has the query's `images` and `text`. It is None without the prepared
        data, and for a study with a record, whose results must not hold the data's images.
        """
        has_record = study_of(self._path).get("has_record")
        data = None if has_record else StudyData(data_path or self._path.with_name("data.json"))
        rows = [row for task in self._tasks() for row in self._of_task(task, count, data)]
        return pd.DataFrame(rows, columns=_COLUMNS)

    def _tasks(self) -> list[str]:
        if not self._sides or not self._outcomes.parts:
            return []
        of_a, of_b = (self._sides[side]["task"] for side in "ab")
        return main_tasks(of_a[of_a.isin(of_b)])

    def _of_task(self, task: str, count: int, data: StudyData | None) -> Iterator[tuple]:
        table = self._outcomes.table([task], _QUERIES)
        if table.empty:
            return
        split = main_split(table["split"].astype(str))
        table = table[table["split"] == split].astype({"image": str, "metric": str})
        a, b = (table[table["run"].isin(self._sides[side]["run"])] for side in "ab")
        keys = ["metric", "image", "query"]
        column, summary = ("rank", "median") if "rank" in table else ("value", "mean")
        both = pd.concat([rows.groupby(keys)[column].agg(summary) for rows in (a, b)], axis=1)
        both = both.set_axis(["a", "b"], axis=1).dropna()
        # A fall from rank 1 to 20 matters more than one from 500 to 600.
        both["lead"] = np.log(both["b"] / both["a"]) if column == "rank" else both["a"] - both["b"]
        both["row"] = a.groupby(keys)["row"].first()
        first_text = a.groupby("image")["row"].first()  # An image as a query has no text's row.
        for metric, of_metric in both.reset_index().groupby("metric"):
            facts = self._outcomes.parts[a["run"].iloc[0], task, split].facts
            for side, sign in (("a", 1), ("b", -1)):
                ahead = of_metric[sign * of_metric["lead"] > 0]
                ahead = ahead.sort_values("lead", ascending=sign < 0, kind="stable")
                top = ahead.drop_duplicates("image").head(count)
                texts = top["row"].fillna(top["image"].map(first_text)).astype(int).tolist()
                store = str(facts["store"]), str(facts["fingerprint"])
                found: list[Sample] = data.examples(*store, texts) if data and texts else []
                for n, each in enumerate(top.itertuples()):
                    where = task, split, _QUERIES[str(metric)], side, each.image
                    yield *where, each.a, each.b, found[n] if found else None
