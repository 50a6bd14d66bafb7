"""A study's scores by cell, and contrasts between cells.

A replicate is a pretraining seed, with its finetuning seeds averaged. Where a cell has one
pretraining seed, the finetuning seeds stand in, and the error leaves out pretraining noise.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from maskmill.analysis.measures import MEASURE
from maskmill.analysis.statistics.estimates import (
    BOTH_NOISES,
    FINETUNING_NOISE,
    Estimate,
    combine,
    mean_of,
)

Measure = tuple[str, str, str]  # task, split, metric
Config = tuple[str, float]  # strategy, rate
Runs = dict[float, dict[float, float]]  # by pretraining seed, then by finetuning seed


class SeedScores:
    """paired: runs with equal seeds share their first weights and their data order. Ours do. By
    default that is assumed only of a table that has our `pretrain_run` column."""

    def __init__(self, scores: pd.DataFrame, paired: bool | None = None) -> None:
        self.paired = "pretrain_run" in scores if paired is None else paired
        self.runs: dict[Measure, dict[Config, Runs]] = {}
        seeds = ["pretrain_seed", "finetune_seed"]
        rows = scores.dropna(subset="rate").fillna(dict.fromkeys(seeds, -1))
        columns = (rows[name].tolist() for name in (*MEASURE, "strategy", "rate", *seeds, "value"))
        for task, split, metric, strategy, rate, first, second, value in zip(*columns, strict=True):
            cell = self.runs.setdefault((task, split, metric), {}).setdefault((strategy, rate), {})
            cell.setdefault(first, {})[second] = value
        self.strategies: list[str] = list(rows["strategy"].unique())

    def contrast(self, measure: Measure, weights: Mapping[Config, float]) -> Estimate | None:
        """The weighted sum of some cells' means, or None if one of them has no run."""
        if not all(config in self.runs.get(measure, {}) for config in weights):
            return None
        cells = [self.runs[measure][config] for config in weights]
        if min(map(len, cells)) > 1:
            noise = BOTH_NOISES
            samples = [{s: np.mean([*runs.values()]) for s, runs in c.items()} for c in cells]
        else:  # Every cell is cut to one pretraining run: that of the seed they share, if any.
            noise, shared = FINETUNING_NOISE, set.intersection(*map(set, cells))
            seeds = [min(shared or cell) for cell in cells]
            samples = [dict(cell[seed]) for cell, seed in zip(cells, seeds, strict=True)]  # type: ignore[arg-type]
        terms = list(zip(weights.values(), samples, strict=True))
        if self.paired and len(terms) > 1 and all(s.keys() == samples[0].keys() for s in samples):
            return mean_of([sum(w * s[seed] for w, s in terms) for seed in samples[0]], noise, True)
        return combine([(weight, mean_of([*sample.values()], noise)) for weight, sample in terms])

    def units(self, measure: Measure, config: Config, by_pretraining: bool) -> list[list[float]]:
        """A cell's values, in the groups that are independent of one another."""
        groups = [list(runs.values()) for runs in self.runs[measure].get(config, {}).values()]
        return groups if by_pretraining else [[value] for group in groups for value in group]
