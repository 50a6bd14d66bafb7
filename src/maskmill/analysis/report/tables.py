"""Tables laid out as the paper's are."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.measures import MEASURE, is_rank
from maskmill.analysis.plots.style import config_label, measure_label, metric_label, strategy_label


def _by_measure(rows: pd.DataFrame, columns: Sequence[str], cells: Sequence[str]) -> pd.DataFrame:
    """Pivot to one row per measure, with each published row directly under ours.

    `columns` and `cells` give the column and the text for each of the `rows`.
    """
    labels = [measure_label(*measure, separator=" ") for measure in rows[MEASURE].to_numpy()]
    splits = set(rows["split"])
    if paper.SPLIT in splits and len(splits) > 1:
        ours = rows["split"] != paper.SPLIT
        labels = [
            f"{label}, ours" if own else label for label, own in zip(labels, ours, strict=True)
        ]
    table: dict[str, dict[str, str]] = {column: {} for column in columns}
    for column, label, cell in zip(columns, labels, cells, strict=True):
        table[column][label] = cell
    keys = list(zip(rows["task"], rows["metric"], strict=True))
    key_of = dict(zip(labels, keys, strict=True))
    order = sorted(key_of, key=lambda label: keys.index(key_of[label]))
    return pd.DataFrame(table, index=order).fillna("not run")


def _with_interval(row: dict[Any, Any]) -> str:
    """Return "21.1 [20.3, 21.9]". The interval is cut to the values that its metric can have."""
    metric = row["metric"]
    if math.isnan(row["ci_low"]):
        return f"{row['mean']:.1f} [no interval]"
    least: float
    least, most = (1, math.inf) if is_rank(metric) else (0, 600 if metric == "r_sum" else 100)
    if ":" in metric:  # The user's own may have any range.
        least, most = -math.inf, math.inf
    return f"{row['mean']:.1f} [{max(least, row['ci_low']):.1f}, {min(most, row['ci_high']):.1f}]"


def score_table(means: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """Lay out the rows of `cell_means` as configs by metrics, each with its 95% interval.

    If the `scores` have baselines, the first row has what can be had without the image.
    """
    cells = list(map(_with_interval, means.to_dict("records")))
    table = _by_measure(means, list(map(config_label, means["strategy"], means["rate"])), cells)
    measures = scores.merge(means[MEASURE].drop_duplicates()).drop_duplicates(MEASURE)
    measures.index = [measure_label(*each, separator=" ") for each in measures[MEASURE].to_numpy()]
    if "baseline" in measures and measures["baseline"].notna().any():
        blind = measures["baseline"].map("{:.1f}".format).replace("nan", "")
        table.insert(0, "Without the image", blind)
    if len(measures[["task", "split"]].drop_duplicates()) == 1:
        table = table.rename(index=dict(measures["metric"].map(metric_label)))
    return table.T


def gain_table(gains: pd.DataFrame) -> pd.DataFrame:
    """Lay out the rows of `rate_gain` as the paper's Table 4: a column per strategy."""
    cells = [
        f"{gain:.2f}" + ("" if math.isnan(se) else f" ± {se:.2f}")
        for gain, se in zip(gains["gain"], gains["se"], strict=True)
    ]
    return _by_measure(gains, [strategy_label(name) for name in gains["strategy"]], cells)


def competitiveness_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Lay out the rows of `competitiveness` as the paper's Table 2: a column per rate."""
    shares = zip(rows["competitiveness"], rows["pairs"], strict=True)
    cells = [f"{share:.2f} ({pairs} pairs)" for share, pairs in shares]
    return _by_measure(rows, [f"{rate:.0%}" for rate in rows["rate"]], cells)


def beside_published(
    ours: pd.DataFrame, published: pd.DataFrame, tasks: Sequence[str]
) -> pd.DataFrame:
    """Return our rows and the published rows of `tasks`, told apart by a `source` column."""
    theirs = published[published["task"].isin(tasks)].assign(source="published")
    parts = [rows for rows in (ours.assign(source="ours"), theirs) if len(rows)]
    return pd.concat(parts, ignore_index=True) if parts else ours.assign(source="ours")
