"""A study's outcomes as a table with a row for each run, metric and query."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from maskmill.analysis.scores import study_of
from maskmill.errors import InputError, suggest, warn
from maskmill.runs.outcomes import OUTCOMES_FILE, read_study_outcomes
from maskmill.scoring.metrics import per_query
from maskmill.scoring.outcomes import Outcomes

_RUN_COLUMNS = ("strategy", "rate", "pretrain_seed", "finetune_seed", "task")
_NAME_COLUMNS = ("family", "run", "pretrain_run")
_LEADING_COLUMNS = (*_RUN_COLUMNS, "split", "metric", "image", "query", "value")
FEATURES = ("words", "rarest", "nouns", "verbs", "adjectives", "adverbs")


def study_folder(path: str | Path) -> Path:
    """Return a study's folder, given that folder or any file in it."""
    path = Path(path).expanduser()
    folder = path.parent if path.is_file() else path
    if not (folder / "study.json").exists():
        raise InputError(f"{path}: has no study.json. Name a study's folder, such as results/demo.")
    return folder


def _metric_values(
    outcomes: Outcomes, own_metrics: Collection[str]
) -> Iterator[tuple[str, NDArray, NDArray]]:
    """Yield each metric's name, the row numbers of its queries, and their values."""
    for metric in per_query(outcomes):
        yield metric.name, metric.rows, 100.0 * metric.values
    for name in own_metrics:
        if name in outcomes.table.column_names:
            values = outcomes.column(name)
            rows = np.flatnonzero(np.isfinite(values))
            yield name, rows, values[rows]


def _query_columns(outcomes: Outcomes, features: bool) -> pa.Table:
    """Return the columns that identify each query, and with `features` its rank and FEATURES."""
    table = outcomes.table
    columns = {"image": table["image"].dictionary_encode(), "query": table["query"]}
    if features:
        names = [name for name in ("row", *FEATURES) if name in table.column_names]
        columns |= {name: table[name] for name in names}
        if "higher" in table.column_names:
            columns["rank"] = 1 + outcomes.column("higher") + outcomes.column("tied")
    return pa.table(columns)


class StudyOutcomes:
    """The outcomes beside a study's scores.csv. Runs of the first release have none."""

    def __init__(self, scores_path: str | Path) -> None:
        entries = study_of(scores_path).get("runs", ())
        self._entries = {
            (entry["run"], entry["task"]): entry for entry in entries if not entry["control"]
        }
        stored = read_study_outcomes(Path(scores_path).with_name(OUTCOMES_FILE))
        # The keys are (run, task, split).
        self.parts = {key: part for key, part in stored.items() if key[:2] in self._entries}

    @property
    def lacking(self) -> list[str]:
        """The names of the runs that have no outcomes."""
        with_outcomes = {run for run, _, _ in self.parts}
        return list(dict.fromkeys(run for run, _ in self._entries if run not in with_outcomes))

    def table(
        self,
        tasks: Collection[str] | None = None,
        metrics: Collection[str] | None = None,
        features: bool = True,
    ) -> pd.DataFrame:
        """Return a row for each run, metric and query. None takes all tasks, or all metrics."""
        blocks: list[pa.Table] = []  # one for each run, split and metric
        keys: list[dict[str, Any]] = []  # the values that all rows of a block share
        for (run, task, split), outcomes in self.parts.items():
            if tasks is not None and task not in tasks:
                continue
            entry = self._entries[run, task]
            queries = _query_columns(outcomes, features)
            for metric, rows, values in _metric_values(outcomes, entry.get("metrics", ())):
                if metrics is None or metric in metrics:
                    blocks.append(queries.take(rows).append_column("value", pa.array(values)))
                    keys.append(entry | {"split": split, "metric": metric})
        if not blocks:
            return pd.DataFrame(columns=[*_LEADING_COLUMNS, *_NAME_COLUMNS])
        table = pa.concat_tables(blocks, promote_options="default").to_pandas()
        block_of = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
        for name in (*_RUN_COLUMNS, "split", "metric", *_NAME_COLUMNS):
            given = [key.get(name) for key in keys]
            if name in ("rate", "pretrain_seed", "finetune_seed"):
                table[name] = np.array(given, float)[block_of]
            else:  # Categories take a byte or two for each row, where text would take tens.
                codes, categories = pd.factorize(pd.Series(given))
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
    outcomes = StudyOutcomes(study_folder(folder) / "scores.csv")
    tasks = [task] if isinstance(task, str) else task
    metrics = [metric] if isinstance(metric, str) else metric
    known_tasks = list(dict.fromkeys(name for _, name, _ in outcomes.parts))
    for name in tasks or ():
        if known_tasks and name not in known_tasks:
            hint = suggest(name, known_tasks)
            raise InputError(f"{folder}: has no outcomes of the task {name}. {hint}")
    table = outcomes.table(tasks, metrics)
    for name in metrics or ():
        if known_tasks and name not in table["metric"].unique():
            hint = suggest(name, outcomes.table(tasks, features=False)["metric"].unique())
            raise InputError(f"{folder}: no query has a value for the metric {name}. {hint}")
    if lacking := outcomes.lacking:
        warn(
            f"{len(lacking)} run(s) have no outcomes and are left out, such as {lacking[0]}. "
            "`maskmill rescore` adds them to a run that has its weights."
        )
    return table
