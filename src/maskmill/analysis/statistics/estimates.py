"""An estimate with its error, t-tests on it, and Holm's correction."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

ALPHA = 0.05
# With fewer pretraining seeds, a result holds only for the models that were trained.
ENOUGH_SEEDS = 3
ONLY_THESE_MODELS = "for these pretrained models only"

# The values of `Estimate.noise`, which says what the replicates are.
BOTH_NOISES = "pretraining seeds"  # pretraining and finetuning noise
FINETUNING_NOISE = "finetuning noise only"
IMAGE_NOISE = "test images only"
ONE_RUN = "one run"

# A smaller standard error comes from rounding alone, and is taken as 0.
_SMALLEST_SE = 1e-10


@dataclass(frozen=True)
class Estimate:
    """A value in points, whose variance has a part from seeds and a part from the images scored.

    With one run and no outcomes, `se` is NaN. Intervals and p-values need it to be positive.
    """

    value: float
    noise: str = ONE_RUN
    n: int = 1  # replicates
    models: int = 1  # the fewest pretraining seeds of any cell
    paired: bool = False
    seed_variance: float = 0.0  # as the replicates measure it
    seed_df: float = 0.0
    interaction: float = 0.0  # of seeds and images; the true seed variance includes it
    image_variance: float = 0.0  # without the interaction
    images: int = 0  # in the smallest set; 0 if the error leaves out the choice of images
    image_sets: str = ""  # such as "100 and 300 dev images"
    by_seed: dict[int, float] = field(default_factory=dict)  # empty unless all runs are paired

    @property
    def seed_part(self) -> float:
        """The seeds' part of the variance, which is never taken to be under the interaction.

        A few seeds often agree by chance, whereas hundreds of images measure the interaction well.
        Without this floor, three seeds give p < 0.005 three times too often.
        """
        return max(self.seed_variance, self.interaction)

    @property
    def se(self) -> float:
        if self.noise == ONE_RUN:
            return math.nan
        se = math.sqrt(self.seed_part + self.image_variance)
        return se if se > _SMALLEST_SE else 0.0

    @property
    def df(self) -> float:
        return joint_df(self.seed_part, self.seed_df, self.image_variance, self.images)

    def p_above(self, bound: float = 0.0) -> float:
        """Return a one-sided p-value, which is small if the true value is above `bound`."""
        return special.stdtr(self.df, (bound - self.value) / self.se) if self.se > 0 else math.nan

    def p_below(self, bound: float = 0.0) -> float:
        """Return a one-sided p-value, which is small if the true value is below `bound`."""
        return replace(self, value=-self.value).p_above(-bound)

    @property
    def p(self) -> float:
        """The two-sided p-value against 0."""
        return 2 * min(self.p_above(), self.p_below())

    def interval(self, level: float = 1 - ALPHA) -> tuple[float, float]:
        """Return the ends of the confidence interval, by Student's t."""
        half_width = math.nan
        if self.se > 0:
            half_width = special.stdtrit(self.df, (1 + level) / 2) * self.se
        return self.value - half_width, self.value + half_width

    def with_seeds(self, seeds: int) -> "Estimate":
        """Return the same value with the error that another number of replicates would give it."""
        df = max(self.seed_df + seeds - self.n, seeds - 1)
        variance = self.seed_part * self.n / seeds
        return replace(self, n=seeds, seed_variance=variance, seed_df=df, interaction=0)

    def chance_above(self, bound: float, alpha: float) -> float:
        """Return the chance that `p_above` is under `alpha`, if this value and error are true."""
        critical = special.stdtrit(self.df, 1 - alpha)
        distance = (self.value - bound) / self.se
        # Far out in its tails, the noncentral t is not computed.
        return float(
            np.nan_to_num(1 - special.nctdtr(self.df, distance, critical), nan=distance > critical)
        )

    def chance_below(self, bound: float, alpha: float) -> float:
        return replace(self, value=-self.value).chance_above(-bound, alpha)

    def smallest_effect(self, alpha: float, power: float) -> float:
        """Return the true value that a two-sided test at `alpha` shows with the chance `power`."""
        critical = special.stdtrit(self.df, 1 - alpha / 2)
        return float(special.nctdtrinc(self.df, 1 - power, critical)) * self.se

    @property
    def scope(self) -> str:
        """ONLY_THESE_MODELS if the estimate says nothing of other pretraining seeds, or else ""."""
        return ONLY_THESE_MODELS if self.models < ENOUGH_SEEDS and self.noise != ONE_RUN else ""

    @property
    def coverage(self) -> str:
        """A sentence or two on which kinds of noise the interval covers."""
        images = f"the choice of {self.image_sets}"
        if self.noise == ONE_RUN:
            return "There is no interval, as a cell has one run and no outcomes."
        if self.noise == IMAGE_NOISE:
            sentence = f"The interval covers only {images}, and no noise from training."
        else:
            stage = "pretraining" if self.noise == BOTH_NOISES else "finetuning"
            seeds = f"{self.n} {stage} seeds" + (", paired," if self.paired else ",")
            rest = f"and {images}" if self.images else f"and leaves out {images}"
            sentence = f"The interval covers {seeds} {rest}."
        if not self.scope:
            return sentence
        seeds = "one pretraining seed" if self.models == 1 else "two pretraining seeds"
        return f"With {seeds}, this holds {self.scope}. {sentence}"


def joint_df(seed_variance: float, seed_df: float, image_variance: float, images: int) -> float:
    """Return the harmonic mean of the two parts' degrees of freedom, weighted by their variances.

    Satterthwaite's formula gives too narrow an interval when three seeds happen to agree.
    """
    parts = [(seed_variance, seed_df), (image_variance, images - 1)]
    denominator = sum(variance / df for variance, df in parts if variance > 0)
    if not denominator:
        return max(seed_df, images - 1)
    return (seed_variance + image_variance) / denominator


def holm(p_values: ArrayLike) -> NDArray[np.float64]:
    """Return the p-values after Holm's correction. A NaN stays NaN, and counts as a test."""
    p_values = np.asarray(p_values, float)
    order = np.argsort(p_values)
    steps = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.minimum(1, steps)
    return adjusted
