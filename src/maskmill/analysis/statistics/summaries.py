"""Tables of means, gains and noise."""

import math
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.arms import contenders
from maskmill.analysis.measures import MEASURE
from maskmill.analysis.statistics.estimates import ONE_RUN, Estimate
from maskmill.analysis.statistics.replicates import SeedScores

_DESCRIBED = ["se", "ci_low", "ci_high", "n", "noise"]


def _described(estimate: Estimate) -> tuple[Any, ...]:
    return estimate.value, estimate.se, *estimate.interval(), estimate.n, estimate.noise


def cell_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Per measure, strategy and rate: `mean`, `se`, the 95% interval, `n`, and which `noise`."""
    cells = SeedScores(scores)
    rows = [
        (*measure, *config, *_described(estimate))
        for measure, configs in cells.runs.items()
        for config in configs
        if (estimate := cells.contrast(measure, {config: 1}))
    ]
    means = pd.DataFrame(rows, columns=[*MEASURE, "strategy", "rate", "mean", *_DESCRIBED])
    if "realised_rate" not in scores or means.empty:
        return means.assign(realised_rate=math.nan)
    realised = scores.groupby(["strategy", "rate"])["realised_rate"].mean()
    return means.join(realised, on=["strategy", "rate"])


def compared_rates(scores: pd.DataFrame, low: float, high: float) -> tuple[float, float]:
    """`low` and `high` if the study has both, else its lowest and highest rate."""
    compared = scores["strategy"].isin(contenders(scores["strategy"].unique()))
    rates = sorted(scores["rate"][compared].dropna().unique().tolist())
    if {low, high} <= set(rates) or len(rates) < 2:
        return low, high
    return rates[0], rates[-1]


def rate_gain(
    scores: pd.DataFrame, low: float, high: float, paired: bool | None = None
) -> pd.DataFrame:
    """Per measure and strategy that has both rates: the `gain` in points, described as in
    `cell_means`, its two-sided `p`, and whether the runs were `paired` by seed."""
    cells = SeedScores(scores, paired)
    rows = [
        (*measure, strategy, *_described(gain), gain.p, gain.paired)
        for measure in cells.runs
        for strategy in cells.strategies
        if low != high
        and (gain := cells.contrast(measure, {(strategy, high): 1, (strategy, low): -1}))
    ]
    return pd.DataFrame(rows, columns=[*MEASURE, "strategy", "gain", *_DESCRIBED, "p", "paired"])


def noise_parts(scores: pd.DataFrame) -> pd.DataFrame:
    """Per measure, the standard deviation that finetuning adds and the one that pretraining adds.

    A one-way analysis of variance in each cell, pooled. `finetuning_sd` needs several finetuning
    seeds, and `pretraining_sd` several of both. `replicate_sd`, the spread of the pretraining runs'
    means, has both noises in it, and needs only several pretraining seeds.
    """
    rows = []
    for measure, configs in SeedScores(scores).runs.items():
        cells = [[[*runs.values()] for runs in cell.values()] for cell in configs.values()]
        groups = [group for cell in cells for group in cell]
        within_df = sum(len(group) - 1 for group in groups)
        within = sum(np.var(g) * len(g) for g in groups) / within_df if within_df else math.nan
        replicated = [cell for cell in cells if len(cell) > 1]
        dfs = [len(cell) - 1 for cell in replicated]
        spread = between = math.nan
        if replicated:
            variances = [np.var([*map(np.mean, cell)], ddof=1) for cell in replicated]
            spread = np.average(variances, weights=dfs)
            # The variance of a pretraining run's mean has some of the finetuning noise in it.
            shares = [np.mean([within / len(group) for group in cell]) for cell in replicated]
            between = np.maximum(0, spread - np.average(shares, weights=dfs))
        rows.append((*measure, *map(math.sqrt, (within, between, spread))))
    return pd.DataFrame(rows, columns=[*MEASURE, "finetuning_sd", "pretraining_sd", "replicate_sd"])


def error_note(rows: pd.DataFrame) -> str:
    """What the errors in the rows of `cell_means` or `rate_gain` stand for."""
    kinds = [
        f"{noise} (n = {', '.join(map(str, sorted(set(group['n']))))})"
        for noise, group in rows[rows["noise"] != ONE_RUN].groupby("noise")
    ]
    single = " A single run has none." if (rows["noise"] == ONE_RUN).any() else ""
    if not kinds:
        return "No errors are shown: each cell has one run (n = 1)." if single else ""
    paired = ", paired by seed" if "paired" in rows and rows["paired"].any() else ""
    return (
        f"An error (±) is one standard error over seeds alone{paired}: {'; '.join(kinds)}.{single}"
    )
