"""A study's outcomes: as a row for each run, metric and query, or summed up by image."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.analysis.measures import is_recall
from maskmill.analysis.scores import facts_of, noting_if_outdated, read_measurements
from maskmill.analysis.statistics.pooling import RUN, deviations_of, facts_among
from maskmill.core.errors import InputError, suggest
from maskmill.runs.outcomes import OUTCOMES_FILE, read_study_outcomes
from maskmill.runs.seals import check_sealed
from maskmill.scoring.metrics import is_retrieval, per_query, ranks
from maskmill.scoring.outcomes import Outcomes

_LEADING_COLUMNS = [
    *("strategy", "rate", "pretrain_seed", "finetune_seed", "task", "split", "metric"),
    *("image", "query", "value"),
]
FEATURES = ("words", "rarest", "nouns", "verbs", "adjectives", "adverbs")
QueryValues = tuple[NDArray, NDArray]  # the row numbers of a metric's queries, and their values


def _metric_values(outcomes: Outcomes) -> dict[str, QueryValues]:
    """Return the metrics that are means over queries, the user's own included."""
    found = {metric.name: (metric.rows, 100.0 * metric.values) for metric in per_query(outcomes)}
    for name in outcomes.table.column_names:
        if ":" in name:
            values = outcomes.column(name)
            rows = np.flatnonzero(np.isfinite(values))
            found[name] = rows, values[rows]
    return found


def _query_columns(outcomes: Outcomes) -> pa.Table:
    """Return the columns that identify and describe each query."""
    table = outcomes.table
    columns = {"image": table["image"].dictionary_encode(), "query": table["query"]}
    columns |= {name: table[name] for name in ("row", *FEATURES) if name in table.column_names}
    if "group_name" in table.column_names:
        columns["group"] = table["group_name"].dictionary_encode()
    return pa.table(columns | {"rank": ranks(outcomes)} if is_retrieval(outcomes) else columns)


class StudyOutcomes:
    """The outcomes beside a study's scores.csv. `scores` is that table, if it is already read."""

    def __init__(self, scores_path: str | Path, scores: pd.DataFrame | None = None) -> None:
        path = Path(scores_path).with_name(OUTCOMES_FILE)
        if not path.exists() and "rows" in facts_of(scores_path):
            raise InputError(f"{path}: it is missing. Restore it, or run the study again.")
        check_sealed(path)
        self.scores = read_measurements(Path(scores_path)) if scores is None else scores
        self.parts = read_study_outcomes(path) if "run" in self.scores else {}

    def _by_part(self, scores: pd.DataFrame) -> Iterator[tuple[Outcomes, pd.DataFrame]]:
        """Yield each run's outcomes on a split, with its rows of `scores`."""
        for key, rows in scores.groupby(["run", "task", "split"], sort=False) if self.parts else ():
            if key in self.parts:
                yield self.parts[key], rows

    def lacking(self, tasks: Collection[str] | None = None) -> list[str]:
        """Return the names of the runs that have scores on these tasks, and no outcomes."""
        scores = self.scores if tasks is None else self.scores[self.scores["task"].isin(tasks)]
        with_outcomes = {run for run, _, _ in self.parts}
        return [run for run in dict.fromkeys(scores.get("run", ())) if run not in with_outcomes]

    def scores_with_images(self) -> pd.DataFrame:
        """Return the scores with `images` and `deviation`, as `by_run` gives them, or with NaN."""
        parts = [part.table["image"].unique().to_pylist() for part in self.parts.values()]
        names = pd.Index(list(dict.fromkeys(name for part in parts for name in part)))
        found: dict[Any, tuple[Any, NDArray]] = {}
        for outcomes, rows in self._by_part(self.scores):
            image_of = names.get_indexer(pd.Index(outcomes.column("image")))
            by_metric = {}
            for metric, (queries, values) in _metric_values(outcomes).items():
                sums = np.bincount(image_of[queries], values, len(names))
                counts = np.bincount(image_of[queries], minlength=len(names))
                by_metric[metric] = np.count_nonzero(counts), deviations_of(sums, counts)
            if recalls := [each for metric, each in by_metric.items() if is_recall(metric)]:
                by_metric["r_sum"] = recalls[0][0], np.sum([moves for _, moves in recalls], axis=0)
            found |= {n: by_metric[name] for n, name in rows["metric"].items() if name in by_metric}
        columns = [found.get(number, (np.nan, None)) for number in self.scores.index]
        added = pd.DataFrame(columns, self.scores.index, ["images", "deviation"])
        return self.scores.join(added)

    def table(
        self, tasks: Collection[str] | None = None, metrics: Collection[str] | None = None
    ) -> pd.DataFrame:
        """Return a row for each run, metric and query. None takes all tasks, or all metrics."""
        scores = self.scores
        for column, wanted in (("task", tasks), ("metric", metrics)):
            scores = scores if wanted is None else scores[scores[column].isin(wanted)]
        blocks: dict[Any, pa.Table] = {}  # by the row of the score that is their mean
        for outcomes, rows in self._by_part(scores):
            queries = _query_columns(outcomes)
            by_metric = _metric_values(outcomes)
            for number, metric in rows["metric"].items():
                if metric in by_metric:
                    chosen, values = by_metric[metric]
                    blocks[number] = queries.take(chosen).append_column("value", pa.array(values))
                    if metric == "accuracy" and "baseline" in outcomes.table.column_names:
                        blind = pa.array(100.0 * outcomes.column("baseline")[chosen])
                        blocks[number] = blocks[number].append_column("baseline", blind)
        if not blocks:
            return pd.DataFrame(columns=_LEADING_COLUMNS)
        table = pa.concat_tables(blocks.values(), promote_options="default").to_pandas()
        block_of = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks.values()])
        for name in scores.columns.intersection([*RUN, "run", *facts_among(scores)]):
            column = scores.loc[list(blocks), name]
            if pd.api.types.is_numeric_dtype(column):
                table[name] = column.to_numpy(float)[block_of]
            else:  # Categories take a byte or two for each row, where text would take tens.
                codes, categories = pd.factorize(column)
                table[name] = pd.Categorical.from_codes(codes[block_of], categories)
        return table[[*_LEADING_COLUMNS, *(name for name in table if name not in _LEADING_COLUMNS)]]


def load_outcomes(
    folder: str | Path,
    task: str | Collection[str] | None = None,
    metric: str | Collection[str] | None = None,
) -> pd.DataFrame:
    """Return a row for each run, metric and query, from a study's folder such as results/demo.

    A score is the mean of its rows' `value`, in percent. `task` and `metric` load only those.
    """
    path = Path(folder).expanduser()
    path = path.parent if path.is_file() else path
    if not (path / "study.json").exists():
        raise InputError(f"{folder}: has no study.json. Name a study's folder, as results/demo.")
    outcomes = StudyOutcomes(path / "scores.csv")
    tasks = [task] if isinstance(task, str) else task
    metrics = [metric] if isinstance(metric, str) else metric
    known_tasks = outcomes.scores["task"].unique().tolist()
    for name in tasks or ():
        if name not in known_tasks:
            hint = suggest(name, known_tasks)
            raise InputError(f"{folder}: has no outcomes of the task {name}. {hint}")
    if lacking := outcomes.lacking(tasks):
        raise InputError(
            f"{folder}: {len(lacking)} run(s) have no outcomes, such as {lacking[0]}, so the table "
            "would not hold the whole study. `maskmill rescore` adds them to a run that has its "
            "weights. Or use `load_scores`, which has every run."
        )
    table = outcomes.table(tasks, metrics)
    for name in metrics or ():
        if name not in table["metric"].unique():
            hint = suggest(name, outcomes.table(tasks)["metric"].unique())
            raise InputError(f"{folder}: no query has a value for the metric {name}. {hint}")
    return noting_if_outdated(table, path / "scores.csv")
