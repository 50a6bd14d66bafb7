"""How many seeds it takes to show an effect of a given size."""

import math
from dataclasses import dataclass, replace

from scipy import special

from maskmill.analysis.statistics.comparison import Comparison
from maskmill.analysis.statistics.estimates import BOTH_NOISES, ENOUGH_SEEDS, Estimate
from maskmill.core.errors import InputError

_MAX_SEEDS = 10_000
_DEFAULT_IMAGES = 1000  # sets the degrees of freedom of `image_se` when there is no pilot


@dataclass(frozen=True)
class SeedsNeeded:
    """The answer of `seeds_needed`.

    seeds: the pretraining seeds for each cell, at least 3, or None if no number is enough.
    smallest_effect: the smallest effect that unlimited seeds could show on this test set (points).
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
            return f"It takes over {_MAX_SEEDS:,} pretraining seeds to show {aim}."
        return (
            f"The test set is the limit: no number of seeds shows {aim}. On these images the "
            f"smallest such effect is {self.smallest_effect:.2f} points, so score more images."
        )

    __repr__ = __str__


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
    if pilot:
        noise = pilot.estimate
        if noise.models < ENOUGH_SEEDS:
            raise InputError(
                "The pilot has under three pretraining seeds, so the noise of pretraining is "
                "unknown. Train three seeds of both sides, or give a guess as seed_sd."
            )
        remark = f"The noise is measured on {noise.n} seeds, so this is a rough guide."
        if not noise.images:
            remark += " It leaves out the test images, as the pilot has no outcomes."
    elif seed_sd is not None and 0 <= seed_sd < math.inf and 0 <= image_se < math.inf:
        parts = {"seed_variance": seed_sd**2, "image_variance": image_se**2}
        noise = Estimate(0, BOTH_NOISES, images=_DEFAULT_IMAGES, **parts)  # type: ignore[arg-type]
        remark = ""
    else:
        raise InputError("seed_sd and image_se are in points, and cannot be negative.")
    true = replace(noise, value=abs(effect))
    smallest = float(special.ndtri(1 - alpha / 2) + special.ndtri(power)) * true.image_variance**0.5
    counts = range(ENOUGH_SEEDS, _MAX_SEEDS + 1) if true.value > smallest else ()
    trials = map(true.with_seeds, counts)
    enough = next((t for t in trials if not t.se or t.chance_above(0, alpha / 2) >= power), None)
    if enough and true.image_variance > enough.seed_part:
        remark += " Most of the noise is then from the test images, so more images would help more."
    is_limit = not enough and true.image_variance > true.with_seeds(_MAX_SEEDS).seed_part
    seeds = enough.n if enough else None
    return SeedsNeeded(true.value, power, seeds, is_limit, smallest, remark.strip())
