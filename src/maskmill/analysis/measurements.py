"""A study's scores, with what its outcomes say of the test images wherever a run has them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.measures import main_metrics, main_split, main_tasks
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.scores import read_measurements, study_of
from maskmill.analysis.statistics.comparison import (
    Comparison,
    comparison_of,
    on_both_sides,
)
from maskmill.analysis.statistics.matching import Choice, match, with_all_columns
from maskmill.analysis.statistics.pooling import RUN, by_run
from maskmill.errors import InputError


def _with_images(runs: pd.DataFrame, outcomes: StudyOutcomes, metrics: set[str]) -> pd.DataFrame:
    table = outcomes.table(metrics=metrics, features=False)
    if table.empty:
        return runs.assign(images=np.nan, deviation=None)
    known = by_run(with_all_columns(table))[[*RUN, "images", "deviation"]]
    return runs.merge(known, on=RUN, how="left")


class Measurements:
    """`runs` has a row for each run and metric, as `match` takes it."""

    def __init__(
        self,
        table: pd.DataFrame,
        paired: bool | None = None,
        study: dict[str, Any] | None = None,
        outcomes: StudyOutcomes | None = None,
        metrics: Collection[str] = (),
    ) -> None:
        self.paired = "pretrain_run" in table if paired is None else paired
        self.study, self.outcomes = study or {}, outcomes
        self.runs = by_run(with_all_columns(table))
        if outcomes:
            by_task = self.runs.groupby("task")["metric"]
            main = {name for _, names in by_task for name in main_metrics(names)}
            self.runs = _with_images(self.runs, outcomes, main | {*metrics})

    @classmethod
    def read(
        cls, path: str | Path, paired: bool | None = None, metrics: Collection[str] = ()
    ) -> "Measurements":
        """`path` is a study's folder, or a CSV of scores or outcomes.

        Outcomes are read for the main metrics, those of the study's contrasts, and `metrics`.
        """
        path = Path(path).expanduser()
        path = path.with_name("scores.csv") if path.suffix == ".parquet" else path
        path = path / "scores.csv" if path.is_dir() else path
        table = read_measurements(path, keys=("image", "query"))
        if table.empty:
            raise InputError(f"{path}: there is no row under the header. Add the scores.")
        if not (study := study_of(path)) or "run" not in table or "image" in table:
            return cls(table, paired)
        asked = study.get("analysis", {})
        contrasts = (
            each for key in ("contrasts", "claims") for each in asked.get(key, {}).values()
        )
        named = [name for each in contrasts if each for name in each.get("metric", ())]
        return cls(table, paired, study, StudyOutcomes(path), [*metrics, *named])

    def compare(self, a: Choice, b: Choice, shared: Choice | None = None) -> Comparison:
        """`shared` holds for both sides."""
        return comparison_of(match(self.runs, *on_both_sides(a, b, shared or {})), self.paired)

    def tasks(self, strategies: Collection[str]) -> dict[str, str]:
        """Return the main tasks on which these strategies were scored, each with its main split."""
        rows = self.runs[self.runs["strategy"].isin(strategies)]
        return {
            task: main_split(rows["split"][rows["task"] == task])
            for task in main_tasks(rows["task"])
        }

    def of_task(self, task: str, split: str) -> pd.DataFrame:
        """Return the rows of a task's main metrics."""
        rows = self.runs[(self.runs["task"] == task) & (self.runs["split"] == split)]
        return rows[rows["metric"].isin(main_metrics(rows["metric"]))]
