"""Tables laid out as the paper's are."""

import math
from collections.abc import Sequence

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.measures import MEASURE
from maskmill.analysis.plots.style import measure_label, strategy_label


def _by_measure(rows: pd.DataFrame, columns: Sequence[str], cells: Sequence[str]) -> pd.DataFrame:
    """A row per measure, with a published one right under ours. A cell without runs says so."""
    labels = [measure_label(*measure, separator=" ") for measure in rows[MEASURE].to_numpy()]
    if {paper.SPLIT} < set(rows["split"]):
        ours = rows["split"] != paper.SPLIT
        labels = [
            f"{label}, ours" if own else label for label, own in zip(labels, ours, strict=True)
        ]
    table: dict[str, dict[str, str]] = {column: {} for column in columns}
    for column, label, cell in zip(columns, labels, cells, strict=True):
        table[column][label] = cell
    keys = list(zip(rows["task"], rows["metric"], strict=True))
    order = sorted(
        dict(zip(labels, keys, strict=True)).items(), key=lambda item: keys.index(item[1])
    )
    return pd.DataFrame(table, index=[label for label, _ in order]).fillna("not run")


def spread_table(rows: pd.DataFrame, value: str, columns: Sequence[str]) -> pd.DataFrame:
    cells = [
        f"{mean:.2f}" + ("" if math.isnan(se) else f" ± {se:.2f}")
        for mean, se in zip(rows[value], rows["se"], strict=True)
    ]
    return _by_measure(rows, columns, cells)


def gain_table(gains: pd.DataFrame) -> pd.DataFrame:
    """The rows of `rate_gain` as the paper's Table 4: a column per strategy."""
    return spread_table(gains, "gain", [strategy_label(name) for name in gains["strategy"]])


def competitiveness_table(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of `competitiveness` as the paper's Table 2: a column per rate."""
    cells = [
        f"{share:.2f} ({pairs} pairs" + (")" if math.isnan(p) else f", p = {p:.2f})")
        for share, pairs, p in zip(rows["competitiveness"], rows["pairs"], rows["p"], strict=True)
    ]
    return _by_measure(rows, [f"{rate:.0%}" for rate in rows["rate"]], cells)


def beside_published(
    ours: pd.DataFrame, published: pd.DataFrame, tasks: Sequence[str]
) -> pd.DataFrame:
    """Our rows, and the published ones of the comparable `tasks`, with a column that says whose."""
    theirs = published[published["task"].isin(tasks)].assign(source="published")
    parts = [rows for rows in (ours.assign(source="ours"), theirs) if len(rows)]
    return pd.concat(parts, ignore_index=True) if parts else ours.assign(source="ours")
