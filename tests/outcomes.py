"""Outcomes from bare arrays, and tables of outcomes with known effects."""

import itertools

import numpy as np
import pandas as pd

from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import Outcomes
from maskmill.scoring.tasks import retrieval_outcomes


def outcomes_of(data, scorer="joint", fold_size=None, **by_kind):
    for columns in by_kind.values():
        columns["query"] = np.arange(len(next(iter(columns.values()))))
        columns["image"] = columns["query"].astype(str)
    return Outcomes.of(by_kind, {"data": data, "scorer": scorer, "fold_size": fold_size})


def retrieved(scores, image_of, wording_of=None, data="captions", **facts):
    blocks = dict.fromkeys(("image", "text"), lambda: np.array_split(scores.astype(float), 3))
    wording_of = np.arange(len(image_of)) if wording_of is None else wording_of
    by_side = retrieval_outcomes(blocks, image_of, wording_of, facts.get("fold_size"))
    return outcomes_of(data, **facts, **by_side)


def values_of(outcomes):
    return {row["metric"]: row["value"] for row in scores_of(outcomes)}


def simulated(
    random, means, seeds=3, images=100, seed_sd=1.0, image_sd=10.0, queries=2, task="vqa"
):
    """`means` maps (strategy, rate) to its true score, and `seeds` may map it to its seeds.

    Every cell shares a seed's and an image's own effect. Each also has its own way with each
    seed, by `seed_sd`, and with each image, by `image_sd`. An image's queries go together.
    """
    of_seed, of_image = random.normal(0, 2, 50), random.normal(0, 20, images)
    image_of, rows = np.repeat(np.arange(images), queries), []
    for cell, mean in means.items():
        own = of_image + random.normal(0, image_sd, images)
        for seed in seeds[cell] if isinstance(seeds, dict) else range(seeds):
            run = mean + of_seed[seed] + random.normal(0, seed_sd) + random.normal(0, 8, images)
            rows.append((*cell, seed, (own + run)[image_of] + random.normal(0, 5, len(image_of))))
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
    return {cell: 50 + truth(*cell) for cell in itertools.product(strategies, rates)}
