"""Which tasks and metrics are the main ones."""

import re
from collections.abc import Iterable

import pandas as pd

from maskmill.scoring.metrics import FAIR_SUFFIX, FOLD_SUFFIX

# What is measured. Splits are never pooled, so the split is part of it.
MEASURE = ["task", "split", "metric"]


def is_recall(metric: str) -> bool:
    return bool(re.fullmatch(r"(image|text|video)_r(1|5|10)", metric))


def is_rank(metric: str) -> bool:
    """A median rank is not in percent, and a lower one is better."""
    return metric.endswith("_medr")


def is_extra(metric: str) -> bool:
    """The papers have no such metric, so their figures and claims leave it out."""
    return metric.endswith((FAIR_SUFFIX, FOLD_SUFFIX)) or is_rank(metric) or ":" in metric


def is_snapshot(task: str) -> bool:
    return bool(re.search(r"_step\d+$", task))


def is_headline(task: str, metric: str) -> bool:
    """The paper's main figures have accuracy and R@1 of finetuned final models. A metric that
    we do not know is taken to be a main one."""
    minor = re.fullmatch(r"(image|text)_r(5|10)|consistency|r_sum|detection_ap.*", metric)
    return not (minor or is_extra(metric) or is_snapshot(task) or task.endswith("_zero_shot"))


def papers_metrics(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows without fair recalls, folds, median ranks and the user's own metrics."""
    return rows.loc[[not is_extra(metric) for metric in rows["metric"]]]


def headline(rows: pd.DataFrame, main: bool = True) -> pd.DataFrame:
    """The rows of the paper's main figures, or with `main` false those of its other figures."""
    rows = papers_metrics(rows)
    cells = zip(rows["task"], rows["metric"], strict=True)
    return rows.loc[[is_headline(t, m) == main and not is_snapshot(t) for t, m in cells]]


def main_metrics(metrics: Iterable[str]) -> list[str]:
    """Return those whose mean stands for a task: its recalls, or else its main metrics."""
    names = list(dict.fromkeys(metrics))
    recalls = [name for name in names if is_recall(name)]
    return recalls or [name for name in names if is_headline("", name)] or names


def main_tasks(tasks: Iterable[str]) -> list[str]:
    """Leave out snapshots and zero-shot scores, unless there is nothing else."""
    names = list(dict.fromkeys(tasks))
    return [name for name in names if is_headline(name, "")] or names


def main_split(splits: Iterable[str]) -> str:
    """Given the split of each of a task's rows, return the one that most runs were scored on.

    Of several, that is the one whose name starts with "test".
    """
    counts = pd.Series(list(splits)).value_counts(sort=False)
    return str(max(counts.index, key=lambda name: (counts[name], name.startswith("test"))))
