"""The estimates on which the masking paper's claims are tested: from runs, or from its tables."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from maskmill.analysis import paper
from maskmill.analysis.arms import masking_strategies
from maskmill.analysis.statistics.competition import Competition, chance_tails, competition_in
from maskmill.analysis.statistics.estimates import Estimate, combine
from maskmill.analysis.statistics.replicates import Config, Measure, SeedScores

# If a test still passes with a standard error this many times larger, its power is about 80%.
_POWER_FACTOR = (1.96 + 0.84) / 1.96


class Evidence:
    """Gains, contrasts and competitiveness, computed from a study's runs.

    While `projected_seeds` is set, each method returns what that many replicates would probably
    give, if the observed means and spreads were the true ones.
    """

    published = False

    def __init__(self, cells: SeedScores, low: float, high: float, focus: str = "") -> None:
        self._cells = cells
        self.low = low
        self.high = high
        self.measures: list[Measure] = list(cells.runs)
        self.arms = cells.strategies
        self.strategies = masking_strategies(cells.strategies, focus)
        self.projected_seeds: int | None = None
        self._contrast_cache: dict[object, Estimate | None] = {}
        self._competition_cache: dict[object, Competition | None] = {}

    def rates(self, measure: Measure) -> list[float]:
        """Return the rates at which any masking strategy was scored on this measure."""
        configs = self._cells.runs[measure]
        return sorted({rate for strategy, rate in configs if strategy in self.strategies})

    def strategies_at(self, measure: Measure, *rates: float) -> list[str]:
        """Return the masking strategies that were scored on this measure at all these rates."""
        configs = self._cells.runs[measure]
        return [name for name in self.strategies if all((name, rate) in configs for rate in rates)]

    def _projected(self, estimate: Estimate | None) -> Estimate | None:
        seeds = self.projected_seeds
        if not (estimate and seeds and estimate.n > 1):
            return estimate
        se = estimate.se * math.sqrt(estimate.n / seeds) * _POWER_FACTOR
        df = estimate.df * (seeds - 1) / (estimate.n - 1)
        return replace(estimate, se=se, df=df, n=seeds)

    def contrast(self, measure: Measure, weights: Mapping[Config, float]) -> Estimate | None:
        """Return a weighted sum of cells' means, or None if a cell has no run."""
        key = (measure, *weights.items())
        if key not in self._contrast_cache:
            self._contrast_cache[key] = self._cells.contrast(measure, weights)
        return self._projected(self._contrast_cache[key])

    def gain(self, measure: Measure, weights: Mapping[str, float]) -> Estimate | None:
        """Return a weighted sum of strategies' gains from the low rate to the high one."""
        cell_weights = {}
        for strategy, weight in weights.items():
            cell_weights[strategy, self.high] = weight
            cell_weights[strategy, self.low] = -weight
        return self.contrast(measure, cell_weights)

    def _competition(self, measure: Measure, rate: float, focus: str) -> Competition | None:
        return competition_in(self._cells, measure, rate, focus)

    def competition(self, measure: Measure, rate: float, focus: str) -> Competition | None:
        """Return how often `focus` beats the other strategies, or None if runs are missing."""
        key = (measure, rate, focus)
        if key not in self._competition_cache:
            self._competition_cache[key] = self._competition(*key)
        result = self._competition_cache[key]
        if not result or not self.projected_seeds or result.groups[0] == 1:
            return result
        # The projection uses the normal approximation to the Mann-Whitney statistic.
        n_focus = self.projected_seeds
        n_others = n_focus * result.groups[1] / result.groups[0]
        se = math.sqrt((n_focus + n_others + 1) / (12 * n_focus * n_others))
        z = (result.share - 0.5) / se / _POWER_FACTOR
        return replace(result, p_above=special.ndtr(-z), p_below=special.ndtr(z))

    def narrowing(self, measure: Measure) -> tuple[float, float, float] | None:
        """Return the strategies' spread at the low rate, their spread at the high rate, and a p.

        A spread is the standard deviation of the strategies' means. Each rate's centred means lie
        in Scheffé's confidence ball, which bounds their true spread. The p-value is twice the
        level at which the two bounds meet, so it is two-sided and conservative.
        """
        count = len(self.strategies)
        spreads = []
        errors = []
        df = math.inf
        for rate in (self.low, self.high):
            estimates = [self.contrast(measure, {(name, rate): 1}) for name in self.strategies]
            means = [estimate for estimate in estimates if estimate]
            if len(means) < max(2, count):
                return None
            spreads.append(float(np.std([mean.value for mean in means], ddof=1)))
            errors.append(math.sqrt(np.mean([mean.se**2 for mean in means])))
            df = min(df, sum(mean.df for mean in means))
        at_low, at_high = spreads
        f_ratio = ((at_low - at_high) / sum(errors)) ** 2 if sum(errors) > 0 else math.nan
        p = float(np.minimum(1, 2 * special.fdtrc(count - 1, df, f_ratio)))
        return at_low, at_high, p


class PublishedEvidence(Evidence):
    """The paper's own tables, which give gains and competitiveness but no absolute score."""

    published = True

    def __init__(self, plus_minus: str = "se") -> None:
        columns = ["task", "split", "metric", "strategy", "rate", "pretrain_seed", "finetune_seed"]
        no_runs = SeedScores(pd.DataFrame(columns=[*columns, "value"]))
        super().__init__(no_runs, paper.LOW, paper.HIGH)
        self._gains: dict[tuple[Measure, str], Estimate] = {}
        for row in paper.published_gains(plus_minus).to_dict("records"):
            measure = (row["task"], row["split"], row["metric"])
            gain = Estimate(row["gain"], row["se"], df=paper.SEEDS - 1, n=paper.SEEDS)
            self._gains[measure, row["strategy"]] = gain
        self._shares: dict[tuple[Measure, float], float] = {}
        for row in paper.published_competitiveness().to_dict("records"):
            measure = (row["task"], row["split"], row["metric"])
            self._shares[measure, row["rate"]] = row["competitiveness"]
        self.measures = list(dict.fromkeys(measure for measure, _ in self._gains))
        self.strategies = list(paper.STRATEGIES)

    def rates(self, measure: Measure) -> list[float]:
        return []

    def strategies_at(self, measure: Measure, *rates: float) -> list[str]:
        return self.strategies

    def gain(self, measure: Measure, weights: Mapping[str, float]) -> Estimate | None:
        terms = [(weight, self._gains[measure, strategy]) for strategy, weight in weights.items()]
        return self._projected(combine(terms))

    def _competition(self, measure: Measure, rate: float, focus: str) -> Competition | None:
        share = self._shares[measure, rate]
        runs = (paper.SEEDS, paper.RIVAL_RUNS)
        p_above, p_below = chance_tails(*runs, share)
        return Competition(share, math.prod(runs), p_above, p_below, runs)
