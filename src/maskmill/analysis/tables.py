"""Tables laid out as the paper's are."""

import math

import pandas as pd

from maskmill.analysis.scores import MEASURE
from maskmill.analysis.style import measure_label, strategy_label


def spread_table(rows: pd.DataFrame, value: str, labels: list[str]) -> pd.DataFrame:
    """A row per measure, with `value` ± se under each row's label. A cell without runs says so."""
    table: dict[str, dict[str, str]] = {label: {} for label in labels}
    for label, (_, row) in zip(labels, rows.iterrows(), strict=True):
        error = "" if math.isnan(row["se"]) else f" ± {row['se']:.2f}"
        table[label][measure_label(*row[MEASURE], separator=" ")] = f"{row[value]:.2f}{error}"
    return pd.DataFrame(table).fillna("not run")


def gain_table(gains: pd.DataFrame) -> pd.DataFrame:
    """The rows of `rate_gain` as the paper's Table 4: a column per strategy."""
    return spread_table(gains, "gain", [strategy_label(name) for name in gains["strategy"]])
