"""The difference between two sets of runs."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from maskmill.analysis.measures import MEASURE
from maskmill.analysis.statistics.confounds import confounds
from maskmill.analysis.statistics.estimates import Estimate
from maskmill.analysis.statistics.matching import Choice, Matched, match_contrast, with_all_columns
from maskmill.analysis.statistics.moderation import moderated
from maskmill.analysis.statistics.pooling import CELL, NO_NUMBER, RUN, pool
from maskmill.core.errors import InputError
from maskmill.runs.scores import STRICT

Names = str | Collection[str] | None
_MODERATED = (
    "The seeds' variance is moderated by that of the other arms. If these arms are much noisier "
    "than the others, the interval is too narrow."
)
_NOT_MODERATED = "The variance is not moderated, which takes paired seeds and a third like config."


@dataclass(frozen=True)
class Comparison:
    """The `difference` a minus b in points, with its 95% interval and its two-sided `p`.

    The interval is from `low` to `high`. It and `p` are NaN if the noise cannot be measured.
    """

    estimate: Estimate
    pooled: dict[str, list]  # the strategies, rates, tasks, splits and metrics that went in
    weights: tuple[tuple[tuple, float], ...]  # each run, in sorted order, and its cell's weight
    notes: tuple[str, ...] = ()
    confounds: tuple[str, ...] = ()  # what else differs between the sides, as clauses
    formula: str = "a - b"

    @property
    def difference(self) -> float:
        return self.estimate.value

    @property
    def low(self) -> float:
        return float(self.estimate.interval()[0])

    @property
    def high(self) -> float:
        return float(self.estimate.interval()[1])

    @property
    def p(self) -> float:
        return float(self.estimate.p)

    def as_dict(self) -> dict[str, object]:
        """Return the comparison as JSON values, with None in place of NaN."""
        estimate = self.estimate
        numbers = {name: getattr(self, name) for name in ("difference", "low", "high", "p")}
        numbers |= {"se": estimate.se, "df": estimate.df}
        numbers = {name: None if math.isnan(value) else value for name, value in numbers.items()}
        return {
            **numbers,
            "seeds": estimate.n,
            "noise": estimate.noise,
            "paired": estimate.paired,
            "images": estimate.images,
            "by_seed": estimate.by_seed,
            "pooled": self.pooled,
            "scope": estimate.scope,
            "confounds": list(self.confounds),
            "notes": [estimate.coverage, *self.notes],
        }

    def __str__(self) -> str:
        lines = [f"{self.formula} = {self.difference:+.2f}"]
        if not math.isnan(self.p):
            lines[0] += f", 95% interval {self.low:+.2f} to {self.high:+.2f}, p = {self.p:.2g}"
        if self.confounds:
            lines[0] += f", but {', and '.join(self.confounds)}"
        if by_seed := self.estimate.by_seed:
            lines.append("By seed: " + ", ".join(f"{value:+.2f}" for value in by_seed.values()))
        used = (f"{axis} {', '.join(map(str, of))}" for axis, of in self.pooled.items() if of)
        return "\n".join([*lines, f"Runs: {'; '.join(used)}.", self.estimate.coverage, *self.notes])

    __repr__ = __str__


def _remarks(runs: pd.DataFrame, estimate: Estimate, paired: bool) -> list[str]:
    """Return a sentence for each irregularity of the runs that affects the interval."""
    remarks = []
    if paired and not estimate.paired and estimate.n > 1 and runs["pretrain_seed"].min() >= 0:
        remarks.append("The cells' seeds differ. All runs are used, and equal seeds are paired.")
    if estimate.se == 0:
        remarks.append("The difference never varies, so it has no interval. Check the runs.")
    if STRICT in list(runs.get("recall", ())):
        remarks.append("Runs without outcomes keep their strict recalls, in which a tie is a miss.")
    if "deviation" in runs and runs["deviation"].isna().any():
        some = "These scores have" if runs["deviation"].isna().all() else "Some of the scores have"
        remarks.append(f"{some} no outcomes by image. `maskmill rescore` adds those of older runs.")
    elif estimate.images and (runs.groupby(MEASURE)["images"].nunique() > 1).any():
        remarks.append("The runs were scored on different images, which adds to the interval.")
    return remarks


def comparison_of(matched: Matched, paired: bool, like: pd.DataFrame | None = None) -> Comparison:
    """Pool the matched runs into their difference. `like` has runs that moderate its variance."""
    runs = matched.runs
    estimate = pool(runs, paired)
    pooled = {
        axis: [each for each in runs[axis].unique().tolist() if each != NO_NUMBER] for axis in CELL
    }
    notes = (*matched.notes, *_remarks(runs, estimate, paired))
    if like is not None:
        own, estimate = estimate, moderated(estimate, runs, like) if paired else estimate
        notes += (_NOT_MODERATED if estimate is own else _MODERATED,)
    names = runs[RUN].itertuples(index=False, name=None)
    weights = tuple(sorted(zip(names, runs["weight"].round(9), strict=True)))
    has_minus = runs["term"].str.startswith("minus").any()
    formula = "(a - b) - (a - b with `minus`)" if has_minus else "a - b"
    return Comparison(estimate, pooled, weights, notes, tuple(confounds(runs)), formula)


def on_both_sides(a: Choice, b: Choice, shared: Choice) -> tuple[Choice, Choice]:
    """Add the `shared` choices to both sides. A side's own choice takes precedence."""
    given = {column: names for column, names in shared.items() if names is not None}
    return ({**given, **a}, {**given, **b}) if given else (a, b)


def compare(
    table: pd.DataFrame,
    a: Choice,
    b: Choice,
    metric: Names = None,
    task: Names = None,
    split: Names = None,
    paired: bool | None = None,
    minus: Choice | None = None,
) -> Comparison:
    """Return a minus b, from a table of scores or of outcomes.

    a, b: each maps columns to a value or a list, as {"rate": 0.6}.
    metric, task, split: apply to both sides. The values in a list are pooled.
    paired: whether runs with equal seeds share their initial weights and data order. By default
        this is assumed if the table has the column `pretrain_run`, as maskmill's own tables do.
    minus: subtract the same difference, taken with these choices on both sides. With the sides
        of a gain and {"strategy": "span"}, the result is how far that gain exceeds span's.

    Strategies, rates and main metrics that are not named are pooled, in the cells that both sides
    have. With outcomes the interval covers seeds and test images, and with scores only seeds.
    """
    checked = with_all_columns(table)
    if outdated := table.attrs.get("outdated"):
        raise InputError(outdated)
    sides = on_both_sides(a, b, {"metric": metric, "task": task, "split": split})
    is_paired = "pretrain_run" in table if paired is None else paired
    return comparison_of(match_contrast(checked, *sides, minus), is_paired)
