"""A study's scores by cell, and contrasts between cells.

A cell is one strategy at one rate, scored on one task, split and metric. A contrast is a weighted
sum of cells' means, such as the difference between two.

A replicate is a pretraining seed, with its finetuning seeds averaged. If a cell has only one
pretraining seed, the finetuning seeds are the replicates, and the error leaves out pretraining
noise.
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
Runs = dict[float, dict[float, float]]  # scores by pretraining seed, then by finetuning seed


def _replicates(cells: list[Runs]) -> tuple[str, list[dict[float, float]]]:
    """Return the noise that all cells can measure, and each cell's replicates by seed."""
    replicates = []
    if all(len(cell) > 1 for cell in cells):
        for cell in cells:
            means = {seed: float(np.mean(list(runs.values()))) for seed, runs in cell.items()}
            replicates.append(means)
        return BOTH_NOISES, replicates
    # Use one pretraining run of each cell, with the same seed in all cells if they share one.
    shared_seeds = set.intersection(*(set(cell) for cell in cells))
    for cell in cells:
        pretrain_seed = min(shared_seeds or cell)
        replicates.append(dict(cell[pretrain_seed]))
    return FINETUNING_NOISE, replicates


class SeedScores:
    """A table of scores, indexed by measure, by config and by seed.

    paired: whether runs with equal seeds share their initial weights and their data order, as
        maskmill's do. By default this is assumed only if the table has a `pretrain_run` column.
    """

    def __init__(self, scores: pd.DataFrame, paired: bool | None = None) -> None:
        self.paired = "pretrain_run" in scores if paired is None else paired
        self.runs: dict[Measure, dict[Config, Runs]] = {}
        seeds = ["pretrain_seed", "finetune_seed"]
        rows = scores.dropna(subset="rate").fillna(dict.fromkeys(seeds, -1))
        columns = [rows[name].tolist() for name in (*MEASURE, "strategy", "rate", *seeds, "value")]
        for row in zip(*columns, strict=True):
            task, split, metric, strategy, rate, pretrain_seed, finetune_seed, value = row
            cell = self.runs.setdefault((task, split, metric), {}).setdefault((strategy, rate), {})
            cell.setdefault(pretrain_seed, {})[finetune_seed] = value
        self.strategies: list[str] = list(rows["strategy"].unique())

    def contrast(self, measure: Measure, weights: Mapping[Config, float]) -> Estimate | None:
        """Return the weighted sum of some cells' means, or None if one of them has no run."""
        if not all(config in self.runs.get(measure, {}) for config in weights):
            return None
        noise, samples = _replicates([self.runs[measure][config] for config in weights])
        terms = list(zip(weights.values(), samples, strict=True))
        seeds = samples[0].keys()
        if self.paired and len(terms) > 1 and all(sample.keys() == seeds for sample in samples):
            by_seed = [sum(weight * sample[seed] for weight, sample in terms) for seed in seeds]
            return mean_of(by_seed, noise, paired=True)
        means = [(weight, mean_of(list(sample.values()), noise)) for weight, sample in terms]
        return combine(means)

    def independent_groups(
        self, measure: Measure, config: Config, by_pretraining: bool
    ) -> list[list[float]]:
        """Return a cell's scores in one group per pretraining seed, or else in one per run."""
        groups = [list(runs.values()) for runs in self.runs[measure].get(config, {}).values()]
        return groups if by_pretraining else [[value] for group in groups for value in group]
