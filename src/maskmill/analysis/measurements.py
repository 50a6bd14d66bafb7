"""A study's scores, joined with the per-image deviations of the runs that have outcomes."""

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
from maskmill.analysis.statistics.matching import Choice, match_contrast, with_all_columns
from maskmill.analysis.statistics.pooling import RUN, by_run
from maskmill.errors import InputError


def _with_images(runs: pd.DataFrame, outcomes: StudyOutcomes, metrics: set[str]) -> pd.DataFrame:
    """Add the columns `images` and `deviation` (see `by_run`). Runs without outcomes get NaN."""
    table = outcomes.table(metrics=metrics, features=False)
    if table.empty:
        return runs.assign(images=np.nan, deviation=None)
    deviations = by_run(with_all_columns(table))[[*RUN, "images", "deviation"]]
    return runs.merge(deviations, on=RUN, how="left")


class Measurements:
    """The scores from which contrasts are computed. `runs` has a row for each run and metric."""

    def __init__(
        self,
        table: pd.DataFrame,
        paired: bool | None = None,
        study: dict[str, Any] | None = None,
        outcomes: StudyOutcomes | None = None,
        metrics: Collection[str] = (),
    ) -> None:
        self.paired = "pretrain_run" in table if paired is None else paired
        self.study = study or {}
        self.outcomes = outcomes
        self.runs = by_run(with_all_columns(table))
        if outcomes:
            wanted = set(metrics)
            for _, names in self.runs.groupby("task")["metric"]:
                wanted.update(main_metrics(names))
            self.runs = _with_images(self.runs, outcomes, wanted)

    @classmethod
    def read(
        cls, path: str | Path, paired: bool | None = None, metrics: Collection[str] = ()
    ) -> "Measurements":
        """Read a study's folder, or a CSV of scores or outcomes.

        Outcomes are read for the main metrics, those of the study's contrasts, and `metrics`.
        """
        path = Path(path).expanduser()
        if path.suffix == ".parquet":
            path = path.with_name("scores.csv")
        elif path.is_dir():
            path = path / "scores.csv"
        table = read_measurements(path, keys=("image", "query"))
        if table.empty:
            raise InputError(f"{path}: there is no row under the header. Add the scores.")
        study = study_of(path)
        if not study or "run" not in table or "image" in table:
            return cls(table, paired)
        wanted = list(metrics)
        for kind in ("contrasts", "claims"):
            for contrast in study.get("analysis", {}).get(kind, {}).values():
                if contrast:
                    wanted += contrast.get("metric", ())
        return cls(table, paired, study, StudyOutcomes(path), wanted)

    def compare(
        self, a: Choice, b: Choice, shared: Choice | None = None, minus: Choice | None = None
    ) -> Comparison:
        """Return a minus b, as `compare` does. The choices in `shared` apply to both sides."""
        a, b = on_both_sides(a, b, shared or {})
        return comparison_of(match_contrast(self.runs, a, b, minus), self.paired)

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
