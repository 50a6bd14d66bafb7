"""What a claim can ask of a study's runs, or of the published tables."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from maskmill.analysis import paper
from maskmill.analysis.arms import contenders
from maskmill.analysis.statistics.competition import Competition, chance_tails, competition_in
from maskmill.analysis.statistics.estimates import Estimate, combine
from maskmill.analysis.statistics.replicates import Config, Measure, SeedScores

# A test whose statistic must be this much larger to pass is passed about 80% of the time.
_FOR_POWER = (1.96 + 0.84) / 1.96


class Evidence:
    """`seeds`, if set, makes every answer what that many replicates would probably give, were the
    observed means and spreads the true ones."""

    published = False

    def __init__(self, cells: SeedScores, low: float, high: float, focus: str = "") -> None:
        self._cells, self.low, self.high = cells, low, high
        self.measures: list[Measure] = list(cells.runs)
        self.arms, self.strategies = cells.strategies, contenders(cells.strategies, focus)
        self.seeds: int | None = None
        self._known: dict[object, Estimate | None] = {}
        self._contests: dict[object, Competition | None] = {}

    def rates(self, measure: Measure) -> list[float]:
        return sorted({rate for s, rate in self._cells.runs[measure] if s in self.strategies})

    def strategies_at(self, measure: Measure, *rates: float) -> list[str]:
        configs = self._cells.runs[measure]
        return [s for s in self.strategies if all((s, rate) in configs for rate in rates)]

    def _projected(self, estimate: Estimate | None) -> Estimate | None:
        if not (estimate and self.seeds and estimate.n > 1):
            return estimate
        se = estimate.se * math.sqrt(estimate.n / self.seeds) * _FOR_POWER
        df = estimate.df * (self.seeds - 1) / (estimate.n - 1)
        return replace(estimate, se=se, df=df, n=self.seeds)

    def contrast(self, measure: Measure, weights: Mapping[Config, float]) -> Estimate | None:
        if (key := (measure, *weights.items())) not in self._known:
            self._known[key] = self._cells.contrast(measure, weights)
        return self._projected(self._known[key])

    def gain(self, measure: Measure, weights: Mapping[str, float]) -> Estimate | None:
        """A weighted sum of strategies' gains from the low rate to the high one."""
        signs = ((self.high, 1), (self.low, -1))
        return self.contrast(measure, {(s, r): w * k for s, w in weights.items() for r, k in signs})

    def _competition(self, measure: Measure, rate: float, focus: str) -> Competition | None:
        return competition_in(self._cells, measure, rate, focus)

    def competition(self, measure: Measure, rate: float, focus: str) -> Competition | None:
        if (key := (measure, rate, focus)) not in self._contests:
            self._contests[key] = self._competition(*key)
        if not (found := self._contests[key]) or not self.seeds or found.units[0] == 1:
            return found
        # By the normal approximation to the Mann-Whitney statistic.
        ours, theirs = self.seeds, self.seeds * found.units[1] / found.units[0]
        z = (found.share - 0.5) / math.sqrt((ours + theirs + 1) / (12 * ours * theirs)) / _FOR_POWER
        return replace(found, p_above=special.ndtr(-z), p_below=special.ndtr(z))

    def narrowing(self, measure: Measure) -> tuple[float, float, float] | None:
        """The standard deviation of the strategies' means at the low rate and at the high one, and
        a two-sided p for their difference.

        Each rate's centred means lie in Scheffé's confidence ball, which bounds their true spread.
        The p is the level at which the two bounds meet, doubled. It is conservative.
        """
        spreads, errors, df, count = [], [], math.inf, len(self.strategies)
        for rate in (self.low, self.high):
            means = [e for s in self.strategies if (e := self.contrast(measure, {(s, rate): 1}))]
            if len(means) < max(2, count):
                return None
            spreads.append(float(np.std([mean.value for mean in means], ddof=1)))
            errors.append(math.sqrt(np.mean([mean.se**2 for mean in means])))
            df = min(df, sum(mean.df for mean in means))
        ratio = ((spreads[0] - spreads[1]) / sum(errors)) ** 2 if sum(errors) > 0 else math.nan
        return spreads[0], spreads[1], float(np.minimum(1, 2 * special.fdtrc(count - 1, df, ratio)))


class Published(Evidence):
    """The paper prints gains and competitiveness, and no absolute score."""

    published = True

    def __init__(self, plus_minus: str = "se") -> None:
        columns = ["task", "split", "metric", "strategy", "rate", "pretrain_seed", "finetune_seed"]
        super().__init__(
            SeedScores(pd.DataFrame(columns=[*columns, "value"])), paper.LOW, paper.HIGH
        )
        self._gains = {
            ((row["task"], row["split"], row["metric"]), row["strategy"]): Estimate(
                row["gain"], row["se"], paper.SEEDS - 1, paper.SEEDS
            )
            for row in paper.published_gains(plus_minus).to_dict("records")
        }
        self._shares = {
            ((row["task"], row["split"], row["metric"]), row["rate"]): row["competitiveness"]
            for row in paper.published_competitiveness().to_dict("records")
        }
        self.measures = list(dict.fromkeys(measure for measure, _ in self._gains))
        self.strategies = list(paper.STRATEGIES)

    def rates(self, measure: Measure) -> list[float]:
        return []

    def strategies_at(self, measure: Measure, *rates: float) -> list[str]:
        return self.strategies

    def gain(self, measure: Measure, weights: Mapping[str, float]) -> Estimate | None:
        return self._projected(combine([(w, self._gains[measure, s]) for s, w in weights.items()]))

    def _competition(self, measure: Measure, rate: float, focus: str) -> Competition | None:
        share, units = self._shares[measure, rate], (paper.SEEDS, paper.RIVAL_RUNS)
        return Competition(share, math.prod(units), *chance_tails(*units, share), units)
