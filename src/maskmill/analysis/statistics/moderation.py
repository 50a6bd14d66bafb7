"""The moderated variance: a contrast also learns about the seeds' noise from cells like its own."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from maskmill.analysis.statistics.estimates import BOTH_NOISES, Estimate

_PRIOR_DF = 4  # The other cells count as this many seeds, however many they have.
_CONFIG = ["strategy", "rate"]


def _borrowed(used: pd.DataFrame, like: pd.DataFrame) -> tuple[float, int]:
    """Fit score = config + seed to the runs in `like`, which include those that are `used`.

    Return the variance that the fit gives the weighted sum of `used`, and its degrees of freedom.
    """
    scores = like.groupby([*_CONFIG, "pretrain_seed"])["value"].mean()
    configs = pd.get_dummies(pd.Series([key[:2] for key in scores.index]))
    seeds = pd.get_dummies(scores.index.get_level_values("pretrain_seed"))
    design = np.column_stack([configs, seeds]).astype(float)
    solve = np.linalg.pinv(design)
    df = len(scores) - np.linalg.matrix_rank(design)
    residuals = scores.to_numpy() - design @ solve @ scores.to_numpy()
    weights = used.drop_duplicates([*_CONFIG, "metric", "term"]).groupby(_CONFIG)["weight"].sum()
    # Unless the weights cancel, the sum also has the seeds' own effects, which the fit takes out.
    if not df or abs(weights.sum()) > 1e-9:
        return 0, 0
    by_run = np.array([weights.get(config, 0) for config in configs]) @ solve[: configs.shape[1]]
    return residuals @ residuals / df * (by_run @ by_run), df


def moderated(estimate: Estimate, runs: pd.DataFrame, table: pd.DataFrame) -> Estimate:
    """Blend the noise of like cells into an estimate. Its own variance is never lowered.

    runs: those that gave it, paired by seed. table: all of the study's, as `by_run` gives them.
    Like cells share a task, a split, the metrics, a family and a scorer.
    """
    if estimate.noise != BOTH_NOISES or runs["pretrain_seed"].min() < 0:
        return estimate
    alike = [name for name in ("task", "split", "family", "scorer") if name in runs]
    parts = []
    for _, used in runs.groupby(alike, dropna=False):
        like = table[table["pretrain_seed"] >= 0].merge(used[[*alike, "metric"]].drop_duplicates())
        parts.append(_borrowed(used, like))
    # Tasks share their pretraining runs, so their errors are taken to be perfectly correlated.
    prior = sum(math.sqrt(variance) for variance, _ in parts) ** 2
    own, own_df = estimate.seed_variance, estimate.seed_df
    prior_df = min(_PRIOR_DF, min(df for _, df in parts) - own_df)
    if prior_df <= 0:
        return estimate
    blend = (own * own_df + prior * prior_df) / (own_df + prior_df)
    return replace(estimate, seed_variance=max(own, blend), seed_df=own_df + prior_df)
