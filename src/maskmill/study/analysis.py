"""The keys of a study that ask its questions, and that choose its notebooks."""

import itertools
from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from maskmill.study.keys import ONE_OR_MORE, Name, Rate, Section

Config = tuple[str, float | None, str]  # strategy, rate, task


class Side(Section):
    """The runs on one side of a contrast. Each key takes one value or a list."""

    strategy: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One arm, or a list to pool."""
    rate: Annotated[tuple[Rate, ...] | None, ONE_OR_MORE] = None
    """One masking rate, or a list to pool."""
    family: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One model family, or a list to pool."""
    task: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One task, or a list to pool, for this side only."""


class Contrast(Section):
    """A comparison of two groups of runs: the scores of `a` minus those of `b`."""

    a: Side
    """The runs whose score comes first in the difference, a minus b."""
    b: Side
    """The runs whose score is subtracted."""
    minus: Side | None = None
    """Subtract the same difference, taken with these choices on both sides. See
    docs/statistics.md#does-a-gain-depend-on-something-else."""
    task: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One task, or a list to pool, for both sides."""
    split: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One split, or a list to pool, for both sides."""
    metric: Annotated[tuple[str, ...] | None, ONE_OR_MORE] = None
    """One metric, or a list to pool. Null means the task's main metrics."""

    @field_validator("metric")
    @classmethod
    def _todays_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        """Read a stored study's `image_r1_fair` as `image_r1`, which now means the same."""
        return names and tuple(
            name if ":" in name else name.removesuffix("_fair") for name in names
        )

    def has_runs(self, configs: Collection[Config]) -> bool:
        """Return whether a study with these configs has each one that the contrast names."""
        sides = [side.model_dump(exclude_none=True) for side in (self.a, self.b)]
        if self.minus:
            sides += [side | self.minus.model_dump(exclude_none=True) for side in sides]
        for side in sides:
            named = [side.get("strategy"), side.get("rate"), side.get("task", self.task)]
            axes = [axis for axis, levels in enumerate(named) if levels]
            present = {tuple(config[axis] for axis in axes) for config in configs}
            if not present.issuperset(itertools.product(*filter(None, named))):
                return False
        return True


class Claim(Contrast):
    text: str = Field(min_length=1)
    """The claim in words, as the report shows it."""
    expect: Literal["higher", "lower", "no_worse", "equivalent"] = "higher"
    """How a should compare with b. `no_worse` and `equivalent` allow a difference of `margin`."""
    margin: float | None = Field(default=None, strict=True, gt=0, lt=100)
    """The difference in points that counts as no difference. Null means `analysis.margin`."""
    by: float = Field(default=0, strict=True, allow_inf_nan=False)
    """The value in points that a minus b is compared with. With `equivalent`, the claim is that
    the difference is about this large."""
    family: Name = "claims"
    """The claims whose p-values are corrected together, under a name of your choice. F1 to F3 are
    the family `findings`. See docs/statistics.md#families-of-claims."""
    optional: bool = False
    """Ask it only in a study that has every run that it names, and not on the report's first
    screen. This is for a paper's claims, in a file that other studies extend."""


class Analysis(Section):
    focus: str = "uniform"
    """The strategy that is compared with all the others."""
    low: Rate = 0.15
    """The lower of the two masking rates that are compared."""
    high: Rate = 0.6
    """The higher of the two masking rates that are compared."""
    margin: float = Field(default=0.5, strict=True, gt=0, lt=100)
    """The difference in points within which two scores or gains count as equivalent."""
    contrasts: dict[Name, Contrast | None] = Field(default_factory=dict)
    """Differences that the report estimates with no verdict, each under a name of your choice. See
    docs/statistics.md#asking-your-own-questions."""
    claims: dict[Name, Claim | None] = Field(default_factory=dict)
    """Contrasts with an expected result, on which the report gives a verdict."""
    looks: tuple[Annotated[int, Field(strict=True, ge=3, le=1000)], ...] = ()
    """The numbers of pretraining seeds at which the claims are judged, such as [3, 5, 8]. Further
    seeds are trained only for open claims. See docs/rounds.md#adding-seeds-until-it-is-settled."""
    variance: Literal["own", "moderated"] = "own"
    """With `moderated`, a contrast also learns about the seeds' noise from the study's other arms.
    See docs/statistics.md#borrowing-noise-from-other-arms."""
    headline: tuple[str, ...] = ()
    """The findings, contrasts and claims on the report's first screen and in its main figure. If
    empty, those are your own questions, or else the findings."""
    exploratory: tuple[str, ...] = ()
    """The findings, contrasts and claims that you chose after seeing the scores. The report marks
    them."""

    def asked_of(self, configs: Collection[Config]) -> "Analysis":
        """Return this section without the optional claims that a study of `configs` cannot test.

        A study with looks asks none of them, since it trains further seeds for each of its claims.
        """
        claims = {
            name: claim
            for name, claim in self.claims.items()
            if claim and (not claim.optional or (claim.has_runs(configs) and not self.looks))
        }
        return self.model_copy(update={"claims": claims})

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters that every notebook is offered."""
        return self.model_dump(include={"focus", "low", "high", "margin"})


class NotebookSection(Section):
    path: str | None = None
    """The file of a notebook of your own. Null means the shipped notebook of this name."""
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """Values for the notebook's parameters. See docs/analysis.md#setting-parameters."""
