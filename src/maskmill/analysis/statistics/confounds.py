"""What else differs between the sides of a contrast, and may explain its result."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from maskmill.runs.scores import FROM_RANKS, STOPPED, STRICT, UNFINISHED

_RATE_TOLERANCE = 0.015  # Chance, and captions' lengths, move a real rate by less.
_COMPUTE_TOLERANCE = 1.05  # as a ratio
LEFT_OPEN = "one of its runs was stopped, which leaves it open"
_SCORERS = {"joint": "the matching head", "dual": "embeddings"}


def _sets(sides: list[pd.DataFrame], column: str) -> list[list[str]]:
    """Return each side's values in a column. A run that does not state one adds none."""
    values = [sorted(set(side[column].dropna()) - {""}) if column in side else [] for side in sides]
    return values if all(values) and any(each != values[0] for each in values) else []


def _means(sides: list[pd.DataFrame], column: str) -> list[float]:
    """Return each side's mean of a column, or nothing if any run lacks it."""
    if not all(column in side and side[column].notna().all() for side in sides):
        return []
    return [float(side.groupby(["strategy", "rate"])[column].mean().mean()) for side in sides]


def _against(values: list, show: Callable[..., str]) -> str:
    """Show two sides' values in their order, or else the distinct ones from the lowest."""
    if len(values) == 2:
        return " against ".join(map(show, values))
    return " / ".join(dict.fromkeys(map(show, sorted(values))))


def _differences(sides: list[pd.DataFrame]) -> Iterator[str]:
    if scorers := _sets(sides, "scorer"):
        named = [[_SCORERS.get(name, name) for name in side] for side in scorers]
        yield f"scorer ({_against(named, ' and '.join)})"
    if splits := _sets(sides, "split"):
        yield f"split ({_against(splits, ' and '.join)})"
    real = _means(sides, "realised_rate")
    # A difference is the question, and no confound, if the nominal rates already state it, or if
    # a side masks nothing.
    gaps = [mean - rate for mean, rate in zip(real, _means(sides, "rate"), strict=False) if mean]
    if gaps and np.ptp(gaps) > _RATE_TOLERANCE:
        yield f"real masking rate ({_against(real, '{:.1%}'.format)})"
    hidden = _means(sides, "realised_image_rate")
    if hidden and np.ptp(hidden) > _RATE_TOLERANCE:
        yield f"real image masking rate ({_against(hidden, '{:.1%}'.format)})"
    flops = _means(sides, "flops")
    examples = _means(sides, "examples")
    if flops and max(flops) > _COMPUTE_TOLERANCE * min(flops):
        yield f"training FLOPs ({_against(flops, '{:.3g}'.format)})"
    elif not flops and examples and max(examples) > _COMPUTE_TOLERANCE * min(examples):
        yield f"training FLOPs ({_against(examples, '{:,.0f}'.format)} examples)"
    if _sets(sides, "code"):
        yield "the code or libraries used"


def confounds(runs: pd.DataFrame, by: str = "term", subject: str = "the sides") -> list[str]:
    """Return clauses that belong in the sentence on these runs. The column `by` gives the sides."""
    sides = [side for _, side in runs.groupby(by, sort=False)]
    clauses = []
    if differences := list(_differences(sides)):
        clauses.append(f"{subject} differ in {' and in '.join(differences)}")
    if "recall" in runs:
        is_strict = runs["recall"][runs["metric"].str.fullmatch(FROM_RANKS)] == STRICT
        if is_strict.any() and not is_strict.all():
            clauses.append("it pools older runs' strict recalls, in which a tie is a miss")
    if UNFINISHED in list(runs.get("status", ())):
        clauses.append("some of its seeds are unfinished")
    if STOPPED in list(runs.get("status", ())):
        clauses.append(LEFT_OPEN)
    return clauses
