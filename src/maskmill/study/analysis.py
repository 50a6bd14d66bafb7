"""The keys of a study that ask its questions, and that choose its notebooks."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue

from maskmill.study.keys import ONE_OR_MORE, Name, Rate, Section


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


class Claim(Contrast):
    text: str = Field(min_length=1)
    """The claim in words, as the report shows it."""
    expect: Literal["higher", "lower", "no_worse", "equivalent"] = "higher"
    """How a should compare with b. `no_worse` and `equivalent` allow a difference of `margin`."""
    margin: float | None = Field(default=None, strict=True, gt=0, lt=100)
    """The difference in points that counts as no difference. Null means `analysis.margin`."""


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
    """Differences that the report estimates, each under a name of your choice. See
    docs/statistics.md#asking-your-own-questions."""
    claims: dict[Name, Claim | None] = Field(default_factory=dict)
    """Contrasts with an expected result, on which the report gives a verdict."""
    headline: tuple[str, ...] = ()
    """The findings, contrasts and claims on the report's first screen and in its main figure. If
    empty, those are your own questions, or else the findings."""
    exploratory: tuple[str, ...] = ()
    """The findings, contrasts and claims that you chose after seeing the scores. The report marks
    them."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The parameters that every notebook is offered."""
        return self.model_dump(include={"focus", "low", "high", "margin"})


class NotebookSection(Section):
    path: str | None = None
    """The file of a notebook of your own. Null means the shipped notebook of this name."""
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """Values for the notebook's parameters. See docs/analysis.md#setting-parameters."""
