"""Break down an arm's difference from its reference: by rate, direction and kind of query."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from maskmill.analysis.claims.own import ArmContrast
from maskmill.analysis.groups import query_groups
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.measures import is_recall
from maskmill.analysis.statistics.estimates import ALPHA, holm
from maskmill.analysis.statistics.matching import match, with_all_columns
from maskmill.analysis.statistics.pooling import RUN, pool
from maskmill.core.errors import InputError

_COLUMNS = ["by", "group", "detail", "estimate", "low", "high", "p_against_rest"]


class _Subset(NamedTuple):
    """One group's rows, and the remaining rows with which they are compared."""

    by: str  # what the rows are grouped by, such as "rate"
    name: str
    detail: str
    inside: pd.DataFrame
    outside: pd.DataFrame


def _run_subsets(runs: pd.DataFrame, contrast: ArmContrast) -> Iterator[_Subset]:
    """Yield the runs at each rate, and the recalls in each direction of retrieval."""
    rates = sorted(runs["rate"].unique())
    if len(rates) > 1 and "rate" not in contrast.a:
        for rate in rates:
            inside = runs["rate"] == rate
            yield _Subset("rate", f"masking {rate:.0%}", "", runs[inside], runs[~inside])
    targets = runs["metric"].map(lambda name: name.partition("_")[0] if is_recall(name) else "")
    if targets.nunique() > 1:
        for target in targets.unique():
            inside = targets == target
            yield _Subset("direction", f"finding the {target}", "", runs[inside], runs[~inside])


def _query_subsets(measured: Measurements, runs: pd.DataFrame) -> Iterator[_Subset]:
    """Yield the outcomes in each group of text queries, if all the runs have outcomes."""
    if not measured.outcomes or runs["deviation"].isna().any():
        return
    table = measured.outcomes.table(set(runs["task"]), set(runs["metric"]))
    table = with_all_columns(table[table["strategy"].isin(runs["strategy"])])
    if "words" not in table:
        return
    texts = table.dropna(subset="words").merge(runs[RUN].drop_duplicates(), on=RUN)
    for group in query_groups(texts):
        inside = group.contains(texts)
        yield _Subset(group.by, group.name, group.detail, texts[inside], texts[~inside])


def breakdown(measured: Measurements, contrast: ArmContrast) -> pd.DataFrame:
    """Return the contrast within each group, with its 95% interval.

    `p_against_rest` tests whether the contrast differs between the group and the remaining rows,
    with Holm's correction.
    """
    runs = match(measured.runs, contrast.a, contrast.b).runs.drop(columns=["weight", "term"])
    rows: list[tuple[Any, ...]] = []
    for subset in (*_run_subsets(runs, contrast), *_query_subsets(measured, runs)):
        with suppress(InputError):  # An arm may have been scored on no query of this group.
            inside = match(subset.inside, contrast.a, contrast.b).runs
            outside = match(subset.outside, contrast.a, contrast.b).runs
            estimate = pool(inside, measured.paired)
            minus_rest = outside.assign(weight=-outside["weight"], term="other " + outside["term"])
            against_rest = pool(pd.concat([inside, minus_rest]), measured.paired)
            group = (subset.by, subset.name, subset.detail)
            rows.append((*group, estimate.value, *estimate.interval(), against_rest.p))
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return table.assign(p_against_rest=holm(table["p_against_rest"]))


def describe_breakdown(table: pd.DataFrame) -> str:
    """State a `breakdown` in one sentence."""
    if table.empty:
        return ""
    ordered = table.sort_values("estimate", ascending=False)
    best = ordered.iloc[0]
    worst = ordered.iloc[-1]
    extremes = (
        f"It does best on {best['group']} ({best['estimate']:+.2f}) "
        f"and worst on {worst['group']} ({worst['estimate']:+.2f})"
    )
    if np.isnan(table["p_against_rest"]).all():
        return f"{extremes}, with no measure of the noise."
    differing = ordered[ordered["p_against_rest"] < ALPHA]
    if differing.empty:
        return f"{extremes}, but no group differs from the rest by more than noise."
    return f"{extremes}; beyond noise, {', '.join(differing['group'])} differ from the rest."
