"""How many seeds it takes to show an effect of a given size."""

import math
from dataclasses import dataclass

from scipy import special

from maskmill.analysis.statistics.comparison import Comparison
from maskmill.analysis.statistics.estimates import BOTH_NOISES
from maskmill.analysis.statistics.pooling import joint_df
from maskmill.errors import InputError

_MOST_SEEDS = 10_000
_MANY_IMAGES = 1000


@dataclass(frozen=True)
class SeedsNeeded:
    """`seeds` is the number of pretraining seeds for each cell, or None if no number is enough.

    `smallest_effect` is what any number of seeds could show on this test set, in points.
    """

    effect: float
    power: float
    seeds: int | None
    test_set_is_the_limit: bool
    smallest_effect: float
    remark: str = ""

    def __str__(self) -> str:
        aim = f"an effect of {self.effect:.2f} points with a chance of {self.power:.0%}"
        if self.seeds:
            return f"It takes {self.seeds} pretraining seeds to show {aim}. {self.remark}".strip()
        if not self.test_set_is_the_limit:
            return f"It takes over {_MOST_SEEDS:,} pretraining seeds to show {aim}."
        return (
            f"The test set is the limit: no number of seeds shows {aim}. On these images the "
            f"smallest such effect is {self.smallest_effect:.2f} points, so score more images."
        )

    __repr__ = __str__


def _noise_of(pilot: Comparison) -> tuple[float, float, float, str]:
    """Return the standard deviation over seeds, the degrees of freedom that a seed adds, the
    standard error over images, and what the pilot cannot say."""
    found = pilot.estimate
    if found.noise != BOTH_NOISES:
        raise InputError(
            "The pilot has one pretraining seed, so the noise of pretraining is unknown. Train "
            "three seeds of both sides, or give a guess as seed_sd."
        )
    remark = f"The noise is measured on {found.n} seeds, so this is a rough guide."
    if not found.images:
        remark += " It leaves out the test images, as the pilot has no outcomes."
    seed_sd = math.sqrt(found.seed_variance * found.n)
    return seed_sd, found.seed_df / (found.n - 1), math.sqrt(found.image_variance), remark


def seeds_needed(
    effect: float,
    pilot: Comparison | None = None,
    *,
    seed_sd: float | None = None,
    image_se: float = 0.0,
    power: float = 0.8,
    alpha: float = 0.05,
) -> SeedsNeeded:
    """Say how many pretraining seeds `compare` needs to show a true `effect`, in points.

    pilot: the same contrast on the runs so far, best on a dev split. Without one, give `seed_sd`,
        the standard deviation of one seed's difference, and `image_se`, the standard error that
        the choice of test images gives the difference.
    """
    if not 0 < abs(effect) < math.inf:
        raise InputError(f"effect is {effect}. Give the difference to show, in points, such as 1.")
    if not 0 < alpha < power < 1:
        raise InputError("Give 0 < alpha < power < 1, such as alpha=0.05 and power=0.8.")
    if (pilot is None) == (seed_sd is None) or not isinstance(pilot, Comparison | None):
        raise InputError("Give either a pilot, which is a result of `compare`, or seed_sd.")
    df_per_seed, remark, images = 1.0, "", _MANY_IMAGES
    if pilot:
        seed_sd, df_per_seed, image_se, remark = _noise_of(pilot)
        images = pilot.estimate.images
    if seed_sd is None or not (0 <= seed_sd < math.inf and 0 <= image_se < math.inf):
        raise InputError("seed_sd and image_se are in points, and cannot be negative.")
    smallest = float(special.ndtri(1 - alpha / 2) + special.ndtri(power)) * image_se

    def chance(seeds: int) -> float:
        seed_variance = seed_sd**2 / seeds
        se = math.sqrt(seed_variance + image_se**2)
        if abs(effect) > 1000 * se:
            return 1.0
        df = joint_df(seed_variance, df_per_seed * (seeds - 1), image_se**2, images)
        return 1 - special.nctdtr(df, abs(effect) / se, special.stdtrit(df, 1 - alpha / 2))

    counts = range(2, _MOST_SEEDS + 1) if abs(effect) > smallest else ()
    seeds = next((count for count in counts if chance(count) >= power), None)
    if seeds and image_se**2 > seed_sd**2 / seeds:
        remark += " Most of the noise is then from the test images, so more images would help more."
    is_limit = seeds is None and image_se**2 > seed_sd**2 / _MOST_SEEDS
    return SeedsNeeded(abs(effect), power, seeds, is_limit, smallest, remark.strip())
