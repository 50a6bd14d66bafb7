"""Where an arm differs from its reference: by rate, by direction, and by kind of query."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.claims.own import ArmContrast
from maskmill.analysis.claims.verdicts import ALPHA
from maskmill.analysis.groups import query_groups
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.measures import is_recall
from maskmill.analysis.statistics.estimates import holm
from maskmill.analysis.statistics.matching import match, with_all_columns
from maskmill.analysis.statistics.pooling import RUN, pool
from maskmill.errors import InputError

_COLUMNS = ["by", "group", "detail", "estimate", "low", "high", "p_against_rest"]
# What it is split by, a group's name and description, the group's rows, and the other rows.
_Split = tuple[str, str, str, pd.DataFrame, pd.DataFrame]


def _of_runs(runs: pd.DataFrame, contrast: ArmContrast) -> Iterator[_Split]:
    rates = sorted(runs["rate"].unique())
    for rate in rates if len(rates) > 1 and "rate" not in contrast.a else ():
        inside = runs["rate"] == rate
        yield "rate", f"masking {rate:.0%}", "", runs[inside], runs[~inside]
    sought = runs["metric"].map(lambda name: name.partition("_")[0] if is_recall(name) else "")
    for side in sought.unique() if sought.nunique() > 1 else ():
        yield "direction", f"finding the {side}", "", runs[sought == side], runs[sought != side]


def _of_queries(measured: Measurements, runs: pd.DataFrame) -> Iterator[_Split]:
    if not measured.outcomes or runs["images"].isna().any():
        return
    table = measured.outcomes.table(set(runs["task"]), set(runs["metric"]))
    table = with_all_columns(table[table["strategy"].isin(runs["strategy"])])
    texts = table.dropna(subset="words").merge(runs[RUN].drop_duplicates(), on=RUN)
    for group in query_groups(texts):
        inside = group.has(texts)
        yield group.by, group.name, group.detail, texts[inside], texts[~inside]


def breakdown(measured: Measurements, contrast: ArmContrast) -> pd.DataFrame:
    """Return the contrast within each group, with its 95% interval.

    `p_against_rest` tests whether it differs there from elsewhere, with Holm's correction.
    """
    sides = contrast.a, contrast.b
    runs = match(measured.runs, *sides).runs.drop(columns=["weight", "term"])
    rows: list[tuple[Any, ...]] = []
    for by, name, detail, *tables in (*_of_runs(runs, contrast), *_of_queries(measured, runs)):
        with suppress(InputError):  # An arm may have been scored on no query of this group.
            inside, outside = (match(table, *sides).runs for table in tables)
            found = pool(inside, measured.paired)
            rest = outside.assign(weight=-outside["weight"], term="other " + outside["term"])
            against_rest = pool(pd.concat([inside, rest]), measured.paired)
            rows.append((by, name, detail, found.value, *found.interval(), against_rest.p))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.assign(p_against_rest=holm(table["p_against_rest"]))


def where(table: pd.DataFrame) -> str:
    """State a `breakdown` in one sentence."""
    if table.empty:
        return ""

    def named(rows: pd.DataFrame) -> str:
        return " and ".join(f"{row.group} ({row.estimate:+.2f})" for row in rows.itertuples())

    ordered = table.sort_values("estimate", ascending=False)
    told = f"It does best on {named(ordered[:1])} and worst on {named(ordered[-1:])}"
    if np.isnan(table["p_against_rest"]).all():
        return f"{told}, with no measure of the noise."
    if (differing := ordered[ordered["p_against_rest"] < ALPHA]).empty:
        return f"{told}, but no group differs from the rest by more than noise."
    return f"{told}; beyond noise, {', '.join(differing['group'])} differ from the rest."
