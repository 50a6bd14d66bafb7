"""Intervals from a record's files, with pandas and SciPy and none of maskmill's code."""

import numpy as np
import pandas as pd
from scipy import special, stats


def by_image(record, run):
    """Return a value for each test image. Their mean is the score, and they are independent."""
    queries = pd.read_parquet(record / "runs" / run / "outcomes-test.parquet")
    # Retrieval's two directions count equally, although one has five times the queries.
    kinds = [_of_one_kind(each) for _, each in queries.groupby("kind", observed=True)]
    return sum(kinds) / len(kinds)


def _of_one_kind(queries):
    if "credit" in queries:
        credit = 100 * queries["credit"]
    else:
        ahead, tied, right = (queries[f"fair_{name}"] for name in ("higher", "tied", "level"))
        # The places that are left in the top k are filled at random from the tied items.
        places = [np.clip(k - ahead, 0, tied + right) for k in (1, 5, 10)]
        missed = sum(special.comb(tied, n) / special.comb(tied + right, n) for n in places)
        credit = pd.Series(100 * (1 - missed / 3), queries.index)
    # Images differ in their numbers of questions, so the score is a ratio, which is linearised.
    residuals = (credit - credit.mean()).groupby(queries["image"]).sum()
    return credit.mean() + residuals * len(residuals) / len(credit)


def variances(table, floor=True):
    """Return the variance of the mean that is due to seeds, and to images, by a two-way ANOVA."""
    values = table.to_numpy()
    seeds, images = values.shape
    residuals = values - values.mean(0) - values.mean(1)[:, None] + values.mean()
    interaction = np.square(residuals).sum() / (seeds - 1) / (images - 1)
    of_images = (seeds * values.mean(0).var(ddof=1) - interaction) / values.size
    return max(stats.sem(values.mean(1)) ** 2, floor * interaction / values.size), max(0, of_images)


def harmonic_df(of_seeds, seed_df, of_images, images):
    return stats.hmean([seed_df, images - 1], weights=[of_seeds, of_images])


def by_seed(record, runs):
    """Return a table with a row for each seed and a column for each image.

    runs: a row of scores.csv for each run of one config.
    """
    images = {run.pretrain_seed: by_image(record, run.run) for run in runs.itertuples()}
    return pd.DataFrame(images).T
