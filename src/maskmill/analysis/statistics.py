"""Means, gains and their standard errors.

A replicate is a pretraining seed, with its finetuning seeds averaged. Where a cell has one
pretraining seed, the finetuning seeds stand in, and the error leaves out pretraining noise.
"""

import numpy as np
import pandas as pd

from maskmill.analysis.scores import MEASURE

_CELL = [*MEASURE, "strategy", "rate"]
BOTH_NOISES, FINETUNING_NOISE, ONE_RUN = "pretraining seeds", "finetuning noise only", "one run"


def cell_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Per measure, strategy and rate: `mean`, `se` (NaN if n is 1), `n`, and which `noise`."""
    rows = []
    for cell, runs in scores.groupby(_CELL, sort=False):
        by_seed = runs.groupby("pretrain_seed", dropna=False)["value"].mean()
        values = by_seed if len(by_seed) > 1 else runs["value"]
        noise = BOTH_NOISES if len(by_seed) > 1 else FINETUNING_NOISE if len(runs) > 1 else ONE_RUN
        rows.append((*cell, values.mean(), values.sem(), len(values), noise))
    return pd.DataFrame(rows, columns=[*_CELL, "mean", "se", "n", "noise"])


def compared_rates(scores: pd.DataFrame, low: float, high: float) -> tuple[float, float]:
    """`low` and `high` if the study has both, else its lowest and highest rate."""
    rates = sorted(scores["rate"].dropna().unique().tolist())
    if {low, high} <= set(rates) or len(rates) < 2:
        return low, high
    return rates[0], rates[-1]


def rate_gain(scores: pd.DataFrame, low: float, high: float) -> pd.DataFrame:
    """Per measure and strategy that has both rates: the `gain` in points, `se`, `n` and `noise`.

    The two cells are taken as independent: se = sqrt(se_low^2 + se_high^2).
    """
    means, keys = cell_means(scores), [*MEASURE, "strategy"]
    both = means[means["rate"] == low].merge(means[means["rate"] == high], on=keys)
    # A gain's error says no more than that of its weaker cell.
    order = [ONE_RUN, FINETUNING_NOISE, BOTH_NOISES]
    weaker = [
        min(pair, key=order.index) for pair in zip(both["noise_x"], both["noise_y"], strict=True)
    ]
    return both[keys].assign(
        gain=both["mean_y"] - both["mean_x"],
        se=np.hypot(both["se_x"].astype(float), both["se_y"].astype(float)),
        n=np.minimum(both["n_x"], both["n_y"]),
        noise=weaker,
    )


def error_note(rows: pd.DataFrame) -> str:
    """What the errors in the rows of `cell_means` or `rate_gain` stand for."""
    kinds = [
        f"{noise} (n = {', '.join(map(str, sorted(set(group['n']))))})"
        for noise, group in rows[rows["noise"] != ONE_RUN].groupby("noise")
    ]
    single = " A single run has none." if (rows["noise"] == ONE_RUN).any() else ""
    if not kinds:
        return "No errors are shown: each cell has one run." if single else ""
    return f"Errors are one standard error: {'; '.join(kinds)}.{single}"
