"""Outcomes from bare arrays, and tables of outcomes with known effects."""

import itertools

import numpy as np
import pandas as pd

from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import Outcomes
from maskmill.scoring.recall import retrieval_outcomes


def outcomes_of(data, scorer="joint", fold_size=None, **by_kind):
    """Return Outcomes from columns by kind of query. Every query gets an image of its own."""
    for columns in by_kind.values():
        columns["query"] = np.arange(len(next(iter(columns.values()))))
        columns["image"] = columns["query"].astype(str)
    return Outcomes.of(by_kind, {"data": data, "scorer": scorer, "fold_size": fold_size})


def retrieved(scores, image_of, wording_of=None, data="captions", **facts):
    """Return the retrieval outcomes of (images, captions) scores, read in a few blocks."""
    blocks = min(3, len(scores))
    ordered = dict.fromkeys(("image", "text"), lambda: np.array_split(scores.astype(float), blocks))
    wording_of = np.arange(len(image_of)) if wording_of is None else wording_of
    by_side = retrieval_outcomes(ordered, image_of, wording_of, facts.get("fold_size"))
    return outcomes_of(data, **facts, **by_side)


def values_of(outcomes):
    """Return each metric's value by its name."""
    return {row["metric"]: row["value"] for row in scores_of(outcomes)}


def simulated(
    random, means, seeds=3, images=100, seed_sd=1.0, image_sd=10.0, queries=2, task="vqa"
):
    """Return a table of outcomes, with a row per run and query, around known true scores.

    means: the true score of each cell, which is a (strategy, rate).
    seeds: the number of pretraining seeds, or a dict with each cell's seeds.
    seed_sd, image_sd: the standard deviations, in points, of a cell's interaction with each seed
        and with each image. Seeds and images also have effects that all cells share.
    queries: per image. They share their image's effects.
    """
    seed_effects = random.normal(0, 2, 50)
    image_effects = random.normal(0, 20, images)
    image_of = np.repeat(np.arange(images), queries)
    rows = []
    for cell, mean in means.items():
        cell_effects = image_effects + random.normal(0, image_sd, images)
        cell_seeds = seeds[cell] if isinstance(seeds, dict) else range(seeds)
        for seed in cell_seeds:
            run = (
                mean + seed_effects[seed] + random.normal(0, seed_sd) + random.normal(0, 8, images)
            )
            by_query = (cell_effects + run)[image_of] + random.normal(0, 5, len(image_of))
            rows.append((*cell, seed, by_query))
    *keys, values = zip(*rows, strict=True)
    table = {
        name: np.repeat(column, len(image_of))
        for name, column in zip(("strategy", "rate", "pretrain_seed"), keys, strict=True)
    }
    table |= {"image": np.tile(image_of, len(rows)), "value": np.concatenate(values)}
    table["query"] = np.tile(np.arange(len(image_of)), len(rows))
    shared = {"finetune_seed": 0, "task": task, "split": "test", "metric": "accuracy"}
    return pd.DataFrame(table | shared | {"pretrain_run": "any"})


def grid_of(truth, strategies, rates=(0.15, 0.6)):
    """Return `means` for `simulated`: each cell scores 50 plus `truth(strategy, rate)`."""
    return {cell: 50 + truth(*cell) for cell in itertools.product(strategies, rates)}
