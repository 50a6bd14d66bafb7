"""Tables of means, of gains, and of how often one strategy beats the others."""

import math
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.measures import MEASURE, is_rank, is_setting
from maskmill.analysis.statistics.estimates import ONE_RUN, ONLY_THESE_MODELS
from maskmill.analysis.statistics.matching import weighted, with_all_columns
from maskmill.analysis.statistics.pooling import NO_NUMBER, by_run, pool
from maskmill.runs.scores import DIVERGED, STOPPED, STRICT
from maskmill.study.arm_kinds import masking_strategies

_ERROR_COLUMNS = ["se", "ci_low", "ci_high", "n", "noise", "images", "scope", "caveat"]
_CAVEATS = {
    ("status", DIVERGED): "diverged, so its scores are those of the runs that did not",
    ("status", STOPPED): "lacks a run that was stopped",
    ("recall", STRICT): "has runs without outcomes, whose recalls count a tie as a miss",
}


def _runs(scores: pd.DataFrame) -> pd.DataFrame:
    return scores if scores.empty else by_run(with_all_columns(scores))


def _summary(runs: pd.DataFrame, paired: bool, name: str) -> dict[str, Any]:
    """Pool weighted runs, and return the value under `name` with the _ERROR_COLUMNS."""
    estimate = pool(runs, paired)
    caveats = [text for (key, bad), text in _CAVEATS.items() if bad in list(runs.get(key, ()))]
    # An error of 0 comes from seeds that agree by chance, or from a ceiling. It is no measure.
    errors = (
        estimate.se or math.nan,
        *estimate.interval(),
        estimate.n,
        estimate.noise,
        estimate.images,
    )
    values = (*errors, estimate.scope, ", and ".join(caveats))
    summary = {name: estimate.value, "p": estimate.p, "paired": estimate.paired}
    return summary | dict(zip(_ERROR_COLUMNS, values, strict=True))


def cell_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the `mean` over seeds for each task, split, metric, strategy and rate.

    Each row also has the standard error `se`, and the 95% interval from `ci_low` to `ci_high`.
    They cover `n` replicates of the kind `noise`. They also cover the choice of `images`, if the
    table holds outcomes or is the `scores` of `open_study`. Settings keep their columns.
    """
    keys = [*MEASURE, "strategy", "rate"]
    settings = list(filter(is_setting, scores.columns))
    rates = ["realised_rate", "realised_image_rate"]
    rows = []
    for cell, runs in _runs(scores).groupby(keys, sort=False):
        row = dict(zip(keys, cell, strict=True))
        row |= {name: runs[name].mean() if name in runs else math.nan for name in rates}
        row |= {name: runs[name].iloc[0] for name in settings}
        rows.append(row | _summary(runs.assign(weight=1, term=""), False, "mean"))
    means = pd.DataFrame(rows, columns=[*keys, "mean", *_ERROR_COLUMNS, *rates, *settings])
    return means.assign(rate=means["rate"].mask(means["rate"] == NO_NUMBER))


def rate_gain(
    scores: pd.DataFrame, low: float, high: float, paired: bool | None = None
) -> pd.DataFrame:
    """Return the `gain` in points from `low` to `high`, for each measure and strategy.

    A strategy that lacks one of the rates has no row. The errors are as in `cell_means`. Each row
    also has the uncorrected two-sided `p`, and says whether the runs were `paired` by seed.
    """
    is_paired = "pretrain_run" in scores if paired is None else paired
    keys = [*MEASURE, "strategy"]
    rows = []
    for cell, runs in _runs(scores).groupby(keys, sort=False):
        at_high, at_low = (runs[runs["rate"] == rate] for rate in (high, low))
        if len(at_high) and len(at_low) and low != high:
            gain = pd.concat([weighted(at_high, 1, "a"), weighted(at_low, -1, "b")])
            rows.append(dict(zip(keys, cell, strict=True)) | _summary(gain, is_paired, "gain"))
    return pd.DataFrame(rows, columns=[*keys, "gain", *_ERROR_COLUMNS, "p", "paired"])


def competitiveness(scores: pd.DataFrame, focus: str = "uniform") -> pd.DataFrame:
    """Return, for each measure and rate, how often `focus` beats the other strategies.

    `competitiveness` is the share of the (focus run, other run) `pairs` that the focus wins, with
    a tie as half a win. It describes these runs, and is no test.
    """
    rivals = [name for name in masking_strategies(scores["strategy"], focus) if name != focus]
    rows = []
    for (task, split, metric, rate), runs in scores.groupby([*MEASURE, "rate"], sort=False):
        own = runs["value"][runs["strategy"] == focus].to_numpy()
        others = runs["value"][runs["strategy"].isin(rivals)].to_numpy()
        wins = np.sign(own[:, None] - others) / 2 + 0.5
        if wins.size and not is_rank(str(metric)):
            rows.append((task, split, metric, rate, wins.mean(), wins.size))
    table = pd.DataFrame(rows, columns=[*MEASURE, "rate", "competitiveness", "pairs"])
    return table.sort_values("rate", kind="stable", ignore_index=True)


def error_note(rows: pd.DataFrame, intervals: bool = False) -> str:
    """Explain the errors, or the `intervals`, in the rows of `cell_means` or `rate_gain`."""
    with_error = rows[rows["noise"] != ONE_RUN]
    kinds = []
    for (noise, has_images), group in with_error.groupby(["noise", with_error["images"] > 0]):
        splits = " and ".join(split for split in group["split"].unique() if split != "unstated")
        images = f"the choice of {splits or 'test'} images"
        counts = ", ".join(str(n) for n in sorted(set(group["n"])))
        if counts == "1":
            kinds.append(f"{images} alone, for a single run")
        else:
            kinds.append(f"{noise} (n = {counts}), {'and' if has_images else 'but not'} {images}")
    subject = "Each 95% interval" if intervals else "An error (±) is one standard error. It"
    sentences = [f"{subject} covers {'; or '.join(kinds)}."]
    if not kinds:
        sentences = ["No errors are shown: each cell has one run (n = 1)."] if len(rows) else []
    elif len(with_error) < len(rows):
        sentences.append("A single run has none.")
    if rows["scope"].any():
        sentences.append(f"With under three pretraining seeds, it holds {ONLY_THESE_MODELS}.")
    marked = rows[rows["caveat"] != ""].drop_duplicates(["strategy", "caveat"])
    return " ".join([*sentences, *(f"{row.strategy} {row.caveat}." for row in marked.itertuples())])
