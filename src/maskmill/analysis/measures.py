"""Decide which tasks, splits and metrics are the main ones."""

import re
from collections.abc import Iterable

import pandas as pd

from maskmill.scoring.metrics import FOLD_SUFFIX
from maskmill.study.arm_kinds import is_vilem_arm
from maskmill.study.variants import SECTIONS

# The columns that define a measure. Splits are not pooled, so the split is one of them.
MEASURE = ["task", "split", "metric"]


def is_setting(column: str) -> bool:
    """Return whether a column holds a swept or tuned setting, such as pretrain.lr."""
    return column == "editor" or column.startswith(tuple(f"{name}." for name in SECTIONS))


def is_vilem(rows: pd.DataFrame) -> pd.Series:
    """Return a boolean mask of the rows whose strategy is one of ViLEM's arms."""
    return rows["strategy"].map(is_vilem_arm).astype(bool)


def is_recall(metric: str) -> bool:
    return bool(re.fullmatch(r"(image|text|video)_r(1|5|10)", metric))


def is_rank(metric: str) -> bool:
    """Return True for a median rank, which is not in percent and is better if lower."""
    return metric.endswith("_medr")


def is_extra(metric: str) -> bool:
    """Return True for a metric that the papers lack, which their figures and claims leave out."""
    return metric.endswith(FOLD_SUFFIX) or is_rank(metric) or ":" in metric


def is_snapshot(task: str) -> bool:
    """Return True for a task that scores an intermediate checkpoint, such as vqa_step500."""
    return bool(re.search(r"_step\d+$", task))


def is_final_finetuned(task: str) -> bool:
    """Return whether `task` scores finetuned models, and not zero-shot ones or snapshots."""
    return not (is_snapshot(task) or task.endswith("_zero_shot"))


def is_headline(task: str, metric: str) -> bool:
    """Return whether a score belongs in the paper's main figures.

    Those show the accuracy and R@1 of final, finetuned models. An unknown metric counts as main.
    """
    minor = re.fullmatch(r"(image|text)_r(5|10)|consistency|r_sum|detection_ap.*", metric)
    return is_final_finetuned(task) and not (minor or is_extra(metric))


def papers_metrics(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows without folds, median ranks and the user's own metrics."""
    return rows.loc[[not is_extra(metric) for metric in rows["metric"]]]


def headline(rows: pd.DataFrame, main: bool = True) -> pd.DataFrame:
    """Return the rows of the paper's main figures, or with `main=False` of its other figures.

    If there is no main score, as with zero-shot ones alone, the others take that place.
    """
    rows = papers_metrics(rows)
    pairs = zip(rows["task"], rows["metric"], strict=True)
    is_main = pd.Series([is_headline(*pair) for pair in pairs], rows.index, bool)
    if not is_main.any():
        return rows if main else rows[:0]
    return rows[is_main] if main else rows[~is_main & ~rows["task"].map(is_snapshot)]


def main_metrics(metrics: Iterable[str]) -> list[str]:
    """Return the metrics whose mean stands for a task: its recalls, or else its headline ones."""
    names = list(dict.fromkeys(metrics))
    recalls = [name for name in names if is_recall(name)]
    return recalls or [name for name in names if is_headline("", name)] or names


def main_tasks(tasks: Iterable[str]) -> list[str]:
    """Leave out snapshots and zero-shot scores, unless there is nothing else."""
    names = list(dict.fromkeys(tasks))
    return [name for name in names if is_headline(name, "")] or names


def main_split(splits: Iterable[str]) -> str:
    """Given the split of each of a task's rows, return the one that most runs were scored on.

    In a tie, a split whose name starts with "test" is preferred.
    """
    counts = pd.Series(list(splits)).value_counts(sort=False)
    return str(max(counts.index, key=lambda name: (counts[name], name.startswith("test"))))
