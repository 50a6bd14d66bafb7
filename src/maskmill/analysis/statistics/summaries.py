"""Tables of means, gains and noise."""

import math
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.arms import masking_strategies
from maskmill.analysis.measures import MEASURE
from maskmill.analysis.statistics.estimates import ONE_RUN, Estimate
from maskmill.analysis.statistics.replicates import SeedScores

_ERROR_COLUMNS = ["se", "ci_low", "ci_high", "n", "noise"]


def _value_and_errors(estimate: Estimate) -> tuple[Any, ...]:
    return estimate.value, estimate.se, *estimate.interval(), estimate.n, estimate.noise


def cell_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the `mean` over seeds for each task, split, metric, strategy and rate.

    Each row also has the standard error `se`, the 95% interval from `ci_low` to `ci_high`, the
    number of replicates `n`, and the `noise` that the error covers.
    """
    cells = SeedScores(scores)
    rows = []
    for measure, configs in cells.runs.items():
        for config in configs:
            if estimate := cells.contrast(measure, {config: 1}):
                rows.append((*measure, *config, *_value_and_errors(estimate)))
    means = pd.DataFrame(rows, columns=[*MEASURE, "strategy", "rate", "mean", *_ERROR_COLUMNS])
    if "realised_rate" not in scores or means.empty:
        return means.assign(realised_rate=math.nan)
    realised = scores.groupby(["strategy", "rate"])["realised_rate"].mean()
    return means.join(realised, on=["strategy", "rate"])


def compared_rates(scores: pd.DataFrame, low: float, high: float) -> tuple[float, float]:
    """Return `low` and `high` if the study has both, or else its lowest and highest rate."""
    is_masking = scores["strategy"].isin(masking_strategies(scores["strategy"].unique()))
    rates = sorted(scores["rate"][is_masking].dropna().unique().tolist())
    if {low, high} <= set(rates) or len(rates) < 2:
        return low, high
    return rates[0], rates[-1]


def rate_gain(
    scores: pd.DataFrame, low: float, high: float, paired: bool | None = None
) -> pd.DataFrame:
    """Return the `gain` in points from `low` to `high`, for each measure and strategy.

    A strategy that lacks one of the rates has no row. The errors are as in `cell_means`. Each row
    also has the two-sided `p`, and says whether the runs were `paired` by seed.
    """
    cells = SeedScores(scores, paired)
    rows = []
    for measure in cells.runs:
        for strategy in cells.strategies:
            gain = cells.contrast(measure, {(strategy, high): 1, (strategy, low): -1})
            if gain and low != high:
                rows.append((*measure, strategy, *_value_and_errors(gain), gain.p, gain.paired))
    columns = [*MEASURE, "strategy", "gain", *_ERROR_COLUMNS, "p", "paired"]
    return pd.DataFrame(rows, columns=columns)


def _variance_components(cells: list[list[list[float]]]) -> tuple[float, float, float]:
    """Return the variances of finetuning, of pretraining, and of a pretraining run's mean.

    cells: scores by cell, then by pretraining run. A variance that cannot be measured is NaN.
    """
    groups = [group for cell in cells for group in cell]
    within_df = sum(len(group) - 1 for group in groups)
    within = math.nan
    if within_df:
        within = float(sum(np.var(group) * len(group) for group in groups) / within_df)

    replicated = [cell for cell in cells if len(cell) > 1]
    if not replicated:
        return within, math.nan, math.nan
    dfs = [len(cell) - 1 for cell in replicated]
    variances = [np.var([np.mean(group) for group in cell], ddof=1) for cell in replicated]
    of_means = float(np.average(variances, weights=dfs))
    # The variance of a pretraining run's mean includes some of the finetuning noise.
    from_finetuning = [np.mean([within / len(group) for group in cell]) for cell in replicated]
    between = np.maximum(0, of_means - np.average(from_finetuning, weights=dfs))
    return within, between, of_means


def noise_parts(scores: pd.DataFrame) -> pd.DataFrame:
    """Return, for each measure, the standard deviations that finetuning and pretraining add.

    They come from a one-way analysis of variance in each cell, pooled over cells. `finetuning_sd`
    needs several finetuning seeds, and `pretraining_sd` needs several seeds of both kinds.
    `replicate_sd` is the spread of the pretraining runs' means. It includes both noises, and needs
    only several pretraining seeds.
    """
    rows = []
    for measure, configs in SeedScores(scores).runs.items():
        cells = []
        for cell in configs.values():
            cells.append([list(runs.values()) for runs in cell.values()])
        rows.append((*measure, *map(math.sqrt, _variance_components(cells))))
    return pd.DataFrame(rows, columns=[*MEASURE, "finetuning_sd", "pretraining_sd", "replicate_sd"])


def error_note(rows: pd.DataFrame) -> str:
    """Return a sentence that explains the errors in the rows of `cell_means` or `rate_gain`."""
    is_single_run = rows["noise"] == ONE_RUN
    kinds = []
    for noise, group in rows[~is_single_run].groupby("noise"):
        counts = ", ".join(str(n) for n in sorted(set(group["n"])))
        kinds.append(f"{noise} (n = {counts})")
    if not kinds:
        return "No errors are shown: each cell has one run (n = 1)." if is_single_run.any() else ""
    paired = ", paired by seed" if "paired" in rows and rows["paired"].any() else ""
    note = f"An error (±) is one standard error over seeds alone{paired}: {'; '.join(kinds)}."
    if is_single_run.any():
        note += " A single run has none."
    return note
