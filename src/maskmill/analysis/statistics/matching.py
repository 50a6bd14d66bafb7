"""Choose the runs on the two sides of a contrast, and the cells in which they are compared.

An axis is one of the columns that define a cell: strategy, rate, task, split or metric. Its levels
are the values that it takes. An axis is open if the user named no level of it on either side.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.measures import MEASURE, is_rank, is_vilem, main_metrics, main_tasks
from maskmill.analysis.statistics.estimates import ENOUGH_SEEDS
from maskmill.analysis.statistics.pooling import CELL, NO_NUMBER, RUN, by_run
from maskmill.core.errors import InputError, suggest
from maskmill.runs.scores import DIVERGED, STOPPED
from maskmill.study.arm_kinds import variant_of
from maskmill.study.variants import as_text

Choice = Mapping[str, object]  # maps a column to a value, or to a list of values
_NUMBER_COLUMNS = ("value", "rate", "pretrain_seed", "finetune_seed")
_FAMILIES = pd.Index(["vilt", "vilem"])


def _number_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return a column as floats. Only `value` is required: other gaps become NO_NUMBER."""
    given = table.get(name, pd.Series(NO_NUMBER, table.index))
    numbers = pd.to_numeric(given, errors="coerce").astype(float)
    is_wrong = ~np.isfinite(numbers)
    if name != "value":
        is_wrong &= given.notna()
    if is_wrong.any():
        wrong = given[is_wrong]
        raise InputError(
            f"The table's {name} is {wrong.iloc[0]!r} in row {wrong.index[0]}. "
            "Write a number, or remove the row."
        )
    return numbers.fillna(NO_NUMBER)


def with_all_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Check a user's table of scores or outcomes, and add the columns that it leaves out."""
    if not isinstance(table, pd.DataFrame):
        raise InputError("Give a DataFrame, from analysis.load_scores or analysis.load_outcomes.")
    for name in ("strategy", "value"):
        if name not in table:
            raise InputError(f"The table has no column {name!r}. Add or rename it.")
    if table.empty:
        raise InputError("The table has no rows. For runs without outcomes, compare their scores.")
    added: dict[str, Any] = {name: "unstated" for name in MEASURE if name not in table}
    for name in _NUMBER_COLUMNS:
        added[name] = _number_column(table, name)
    for name in ("strategy", *MEASURE, "image"):
        if name in table and table[name].isna().any():
            row = table[name].isna().idxmax()
            raise InputError(f"The table has no {name} in row {row}. Fill it in.")
    if "image" in table:
        added["image"] = table["image"].astype("category")
    if "family" not in table or table["family"].isna().any() or (table["family"] == "").any():
        added["family"] = pd.Categorical.from_codes(is_vilem(table).astype(int), _FAMILIES)
    return table.assign(**added)


def _format_level(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _as_number(value: object) -> float:
    """Return 0.6 for 0.6, "0.6" or "60%", and NaN for anything that is not a number."""
    text = str(value).strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return np.nan


def _resolve_levels(table: pd.DataFrame, column: str, given: object) -> list:
    """Return the column's own values for the value, or list of values, that the user gave."""
    if column not in table:
        hint = suggest(column, [name for name in table.columns if name != "deviation"])
        raise InputError(f"The table has no column {column!r}. {hint}")
    values = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    present = table[column].dropna().unique().tolist()
    levels = []
    for value in values:
        matches = [
            level
            for level in present
            if str(level) in (str(value), as_text(value))
            or math.isclose(_as_number(level), _as_number(value), rel_tol=1e-6)
        ]
        if not matches:
            hint = suggest(value, map(_format_level, sorted(present)[:50]))
            raise InputError(f"No run has the {column} {value}. {hint}")
        levels += matches
    if not levels:
        raise InputError(f"The list for {column} is empty. Name a value.")
    return list(dict.fromkeys(levels))


def _with_swept_arms(table: pd.DataFrame, a: Choice, b: Choice) -> tuple[Choice, Choice]:
    """Turn each side's choice of swept settings into the arms that have those values.

    A swept setting is part of an arm's name, as in span+pretrain.lr=0.001. The sides keep the arms
    that are alike in all that neither of them names.
    """
    names = " ".join(map(str, table["strategy"].unique()))
    swept = [key for key in dict.fromkeys(re.findall(r"\+([^+= ]+)=", names)) if key in table]
    named = [key for key in swept if key in a or key in b]
    if not named:
        return a, b
    arms = table[["strategy", *swept]].drop_duplicates().astype({"strategy": str})
    arms["arm"] = arms["strategy"].str.replace(r"\+[^+=]+=.*", "", regex=True)
    sides = []
    for side, other in ((a, b), (b, a)):
        choice = {key: side.get(key, other.get(key)) for key in named}
        if (given := side.get("strategy", other.get("strategy"))) is not None:
            is_whole_name = "=" in str(given)
            choice["strategy" if is_whole_name else "arm"] = given
        sides.append(_select_side(arms, "a" if side is a else "b", choice).rows)
    alike = [key for key in swept if key not in named]
    if "strategy" not in a or "strategy" not in b:
        alike.append("arm")
    pairs = sides[0].merge(sides[1], on=alike) if alike else sides[0].merge(sides[1], "cross")
    if pairs.empty:
        raise InputError(f"No arm of a differs from one of b in {' and '.join(named)} alone.")
    return {**a, "strategy": list(pairs["strategy_x"])}, {
        **b,
        "strategy": list(pairs["strategy_y"]),
    }


@dataclass
class _Side:
    """One side of a contrast. Matching narrows its rows step by step."""

    name: str  # "a" or "b"
    named: dict[str, list]  # the levels that the user named, by column
    rows: pd.DataFrame

    def levels(self, axis: str) -> list:
        return self.rows[axis].unique().tolist()

    def keys(self, axes: list[str]) -> list[tuple]:
        """Return each row's values on these axes."""
        columns = [self.rows[axis].tolist() for axis in axes]
        return list(zip(*columns, strict=True)) if axes else [()] * len(self.rows)

    def keep(self, axis: str, levels: Collection) -> None:
        """Drop the rows with any other level on this axis."""
        if not set(self.levels(axis)) <= set(levels):
            self.rows = self.rows[self.rows[axis].isin(levels)]


def _select_side(table: pd.DataFrame, name: str, choice: Choice) -> _Side:
    named = {column: _resolve_levels(table, column, given) for column, given in choice.items()}
    side = _Side(name, named, table)
    for column, levels in named.items():
        side.keep(column, levels)
    for column, levels in named.items():
        absent = [level for level in levels if level not in side.levels(column)]
        if absent and (side.rows.empty or column in CELL):
            others = {key: values for key, values in named.items() if key != column}
            wanted = _describe_levels({column: absent[:1]} | others)
            raise InputError(f"{name}: no run has {wanted}. Name others.")
    return side


def _describe_levels(named: Mapping[str, list]) -> str:
    """Return a phrase such as "strategy span or pmi and rate 0.6"."""
    phrases = []
    for column, levels in named.items():
        phrases.append(f"{column} {' or '.join(map(_format_level, levels))}")
    return " and ".join(phrases)


@dataclass
class Matched:
    """The runs of a contrast, as `pool` takes them, with notes on the runs that were left out."""

    runs: pd.DataFrame
    notes: list[str] = field(default_factory=list)


def _match_axis(a: _Side, b: _Side, axis: str) -> bool:
    """Return True if the sides are compared level by level on this axis, False if they differ.

    If only one side names levels, the other side is narrowed to those levels.
    """
    if axis in a.named and axis in b.named:
        return set(a.named[axis]) == set(b.named[axis])
    for side, other in ((a, b), (b, a)):
        levels = other.levels(axis)
        if axis in side.named and len(levels) == 1 and levels[0] not in side.named[axis]:
            return False  # For example, no_mlm has only the rate 0.
    if axis == "rate" and (a.levels(axis) == [NO_NUMBER]) != (b.levels(axis) == [NO_NUMBER]):
        return False  # A baseline has no rate, so it faces all of the other side's.
    shared = set(a.levels(axis)) & set(b.levels(axis))
    if not shared:
        of_a = ", ".join(map(_format_level, a.levels(axis)))
        of_b = ", ".join(map(_format_level, b.levels(axis)))
        raise InputError(
            f"a and b share no {axis}: a has {of_a}; b has {of_b}. Name it on both sides."
        )
    for side, other in ((a, b), (b, a)):
        if axis in side.named:
            other.keep(axis, shared)
    return True


def _restrict_open_axes(a: _Side, b: _Side, notes: list[str]) -> None:
    """Leave out, or refuse, the levels that are pooled only if the user lists them."""

    def is_open(axis: str) -> bool:
        return axis not in a.named and axis not in b.named

    def shared(axis: str) -> list:
        return [level for level in a.levels(axis) if level in b.levels(axis)]

    def on_either_side(axis: str) -> list:
        return list(dict.fromkeys([*a.levels(axis), *b.levels(axis)]))

    def keep(axis: str, levels: list, reason: str = "") -> None:
        left_out = [level for level in shared(axis) if level not in levels]
        if left_out and reason:
            notes.append(f"Not pooled, as {reason}: {', '.join(left_out)}.")
        a.keep(axis, levels)
        b.keep(axis, levels)

    def refuse_several(axis: str, levels: list, plural: str) -> None:
        if len(levels) > 1:
            raise InputError(
                f"These runs have several {plural}: {', '.join(levels)}. Name the {axis} to "
                "compare, or list those to pool."
            )

    if is_open("strategy"):
        variants = sorted({variant_of(name) for name in shared("strategy")})
        if "" not in variants:
            refuse_several("strategy", variants, "variants")
        alike = [name for name in on_either_side("strategy") if variant_of(name) == variants[0]]
        keep("strategy", alike, "they are variants")
        if is_open("family"):
            families = a.rows["family"][a.rows["strategy"].isin(shared("strategy"))]
            refuse_several("family", families.unique().tolist(), "families")
    if is_open("task"):
        keep("task", main_tasks(shared("task")), "they are snapshots or zero-shot scores")
        refuse_several("task", shared("task"), "tasks")
    if is_open("split"):
        refuse_several("split", shared("split"), "splits")
    if is_open("metric"):
        tasks = pd.concat([side.rows[["task", "metric"]].drop_duplicates() for side in (a, b)])
        metrics = []
        for _, rows in tasks.groupby("task"):
            metrics += main_metrics(rows["metric"])
        keep("metric", metrics)
    if len({is_rank(metric) for metric in on_either_side("metric")}) > 1:
        raise InputError("A median rank cannot be pooled with scores in percent. Name one kind.")


def _seed_counts(side: _Side, matched_axes: list[str]) -> dict[tuple, int]:
    """Map each matched cell that is complete on this side to its fewest pretraining seeds.

    A matched cell is one combination of levels on the matched axes. It is complete if it has runs
    of every combination of the side's strategies, rates and tasks on the remaining axes.
    """
    # Each task has metrics and splits of its own, so those two axes need not be crossed.
    crossed_axes = [axis for axis in ("strategy", "rate", "task") if axis not in matched_axes]
    required = set(itertools.product(*map(side.levels, crossed_axes)))
    seeds_by_cell: dict[tuple, dict[tuple, set[float]]] = {}
    for cell, combination, seed in zip(
        side.keys(matched_axes), side.keys(crossed_axes), side.rows["pretrain_seed"], strict=True
    ):
        seeds_by_cell.setdefault(cell, {}).setdefault(combination, set()).add(seed)
    counts = {}
    for cell, seeds_by_combination in seeds_by_cell.items():
        if set(seeds_by_combination) == required:
            counts[cell] = min(len(seeds) for seeds in seeds_by_combination.values())
    return counts


def _cell_names(cells: Collection[tuple], matched_axes: list[str], a: _Side, b: _Side) -> str:
    """Name cells by the axes on which they vary, and by their metric only if nothing else does."""
    varying = [axis for axis in matched_axes if len({*a.levels(axis), *b.levels(axis)}) > 1]
    shown = [axis for axis in varying if axis != "metric"] or varying or matched_axes
    names = []
    for cell in cells:
        level_of = dict(zip(matched_axes, cell, strict=True))
        names.append(" ".join(f"{axis} {_format_level(level_of[axis])}" for axis in shown))
    return "; ".join(dict.fromkeys(names))


def _keep_shared_cells(a: _Side, b: _Side, matched_axes: list[str], notes: list[str]) -> None:
    """Keep the cells that are complete on both sides, preferring those with enough seeds."""
    cells = list(dict.fromkeys(a.keys(matched_axes) + b.keys(matched_axes)))
    seeds_a = _seed_counts(a, matched_axes)
    seeds_b = _seed_counts(b, matched_axes)
    complete = [cell for cell in cells if cell in seeds_a and cell in seeds_b]
    if not complete:
        raise InputError(
            "No cell has all its runs on both sides, so the difference would be confounded. "
            "Name fewer strategies or rates, or train the missing runs."
        )
    if incomplete := [cell for cell in cells if cell not in complete]:
        names = _cell_names(incomplete, matched_axes, a, b)
        notes.append(f"Left out, as a side lacks runs: {names}.")
    kept = [cell for cell in complete if min(seeds_a[cell], seeds_b[cell]) >= ENOUGH_SEEDS]
    kept = kept or complete
    if few_seeds := [cell for cell in complete if cell not in kept]:
        names = _cell_names(few_seeds, matched_axes, a, b)
        notes.append(f"Left out, as a side has under three pretraining seeds: {names}.")
    for side in (a, b):
        side.rows = side.rows[[cell in kept for cell in side.keys(matched_axes)]]


def weighted(runs: pd.DataFrame, weight: float, term: str) -> pd.DataFrame:
    """Return `runs` as one `term` of a sum for `pool`.

    `weight` is shared equally among the tasks, and within each task among its cells.
    """
    cells = set(zip(*(runs[axis].tolist() for axis in CELL), strict=True))
    cells_per_task = Counter(cell[CELL.index("task")] for cell in cells)
    task_count = len(cells_per_task)
    weights = [weight / (task_count * cells_per_task[task]) for task in runs["task"].tolist()]
    return runs.assign(weight=weights, term=term)


def refuse_diverged(arms: Iterable[str]) -> None:
    """Raise InputError if there are any such `arms`: the runs that survived are no fair sample."""
    if names := ", ".join(dict.fromkeys(arms)):
        raise InputError(
            f"{names} diverged: a run's loss was not finite, and the other runs alone would "
            "flatter the arm. Lower its learning rate, or take it out of the study."
        )


def match(table: pd.DataFrame, a: Choice, b: Choice) -> Matched:
    """Return the runs of the contrast a minus b, with the weights that `pool` needs.

    `table` comes from `with_all_columns`, and may have been through `by_run`.
    """
    if not isinstance(a, Mapping) or not isinstance(b, Mapping):
        raise InputError('Give each side as a dict of columns and values, such as {"rate": 0.6}.')
    table = table.reset_index(drop=True)
    a, b = _with_swept_arms(table, a, b)
    side_a = _select_side(table, "a", a)
    side_b = _select_side(table, "b", b)
    matched_axes = [axis for axis in CELL if _match_axis(side_a, side_b, axis)]
    notes: list[str] = []
    _restrict_open_axes(side_a, side_b, notes)
    if not side_a.rows.index.intersection(side_b.rows.index).empty:
        raise InputError("a and b have runs in common. Name on both sides what differs.")
    for side in (side_a, side_b):
        if side.rows.empty:
            raise InputError(f"{side.name} has no run in a cell that the other side has too.")
        side.rows = by_run(side.rows)
        if "status" in side.rows:
            refuse_diverged(side.rows["strategy"][side.rows["status"] == DIVERGED])
    # A stopped run may be the very reason why its cell is left out next.
    has_stopped = any(STOPPED in list(side.rows.get("status", ())) for side in (side_a, side_b))
    _keep_shared_cells(side_a, side_b, matched_axes, notes)
    runs = pd.concat([weighted(side_a.rows, 1, "a"), weighted(side_b.rows, -1, "b")])
    return Matched(runs.assign(status=STOPPED) if has_stopped else runs, notes)


def match_contrast(table: pd.DataFrame, a: Choice, b: Choice, minus: Choice | None) -> Matched:
    """Return the runs of a minus b, less the same difference with the choices in `minus`."""
    first = match(table, a, b)
    if minus is None:
        return first
    if not isinstance(minus, Mapping):
        raise InputError('Give `minus` as a dict of columns and values, such as {"rate": 0.6}.')
    try:
        second = match(table, {**a, **minus}, {**b, **minus})
    except InputError as error:
        raise InputError(f"With `minus` applied to both sides: {error}") from None
    if not first.runs[RUN].merge(second.runs[RUN]).empty:
        raise InputError(
            "The two differences have runs in common. Name the same columns in `a` and `b` as in "
            "`minus`, with other values."
        )
    subtracted = second.runs.assign(
        weight=-second.runs["weight"], term="minus " + second.runs["term"]
    )
    notes = [*first.notes, *second.notes]
    return Matched(pd.concat([first.runs, subtracted]), list(dict.fromkeys(notes)))
