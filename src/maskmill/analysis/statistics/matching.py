"""Choosing the runs on the two sides of a contrast, and the cells in which they are compared."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.arms import is_vilem, variant_of
from maskmill.analysis.measures import is_rank, main_metrics, main_tasks
from maskmill.analysis.statistics.pooling import CELL, NO_NUMBER, by_run
from maskmill.errors import InputError, suggest

Choice = Mapping[str, object]  # a column, and a value or a list of them
_NUMBERS = ("rate", "pretrain_seed", "finetune_seed")
_FAMILIES = pd.Index(["vilt", "vilem"])


def with_all_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Check a user's table of scores or outcomes, and give it the columns that it leaves out."""
    if not isinstance(table, pd.DataFrame):
        raise InputError("Give a DataFrame, from analysis.load_scores or analysis.load_outcomes.")
    if lacking := [name for name in ("strategy", "value") if name not in table]:
        raise InputError(f"The table has no column {lacking[0]!r}. Add or rename it.")
    if table.empty:
        raise InputError("The table has no rows. For runs without outcomes, compare their scores.")
    added: dict[str, Any] = {name: "unstated" for name in CELL[2:] if name not in table}
    for name in ("value", *_NUMBERS):
        given = table.get(name, pd.Series(NO_NUMBER, table.index))
        numbers = pd.to_numeric(given, errors="coerce").astype(float)
        wrong = ~np.isfinite(numbers) & (given.notna() | (name == "value"))
        if wrong.any():
            raise InputError(
                f"The table's {name} is {given[wrong].iloc[0]!r} in row {given[wrong].index[0]}. "
                "Write a number, or remove the row."
            )
        added[name] = numbers.fillna(NO_NUMBER)
    for name in (n for n in ("strategy", *CELL[2:], "image") if n in table):
        if (empty := table[name].isna()).any():
            raise InputError(f"The table has no {name} in row {empty.idxmax()}. Fill it in.")
    if "image" in table:
        added["image"] = table["image"].astype("category")
    if "family" not in table or table["family"].isna().any() or (table["family"] == "").any():
        added["family"] = pd.Categorical.from_codes(is_vilem(table).astype(int), _FAMILIES)
    return table.assign(**added)


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _as_number(value: object) -> float:
    text = str(value).strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return np.nan


def _levels(table: pd.DataFrame, column: str, given: object) -> list:
    """Return the table's own values for those that the user gave."""
    if column not in table:
        hint = suggest(column, [name for name in table.columns if name != "deviation"])
        raise InputError(f"The table has no column {column!r}. {hint}")
    is_list = isinstance(given, Collection) and not isinstance(given, str)
    present, found = table[column].dropna().unique().tolist(), []
    is_numeric = pd.api.types.is_numeric_dtype(table[column])
    for value in given if is_list else [given]:  # type: ignore[attr-defined]
        if is_numeric and not isinstance(value, bool):
            same = [each for each in present if abs(each - _as_number(value)) < 1e-6]
        else:
            same = [each for each in present if str(each) == str(value)]
        if not same:
            hint = suggest(value, map(_shown, sorted(present)[:50]))
            raise InputError(f"No run has the {column} {value}. {hint}")
        found += same
    if not found:
        raise InputError(f"The list for {column} is empty. Name a value.")
    return list(dict.fromkeys(found))


@dataclass
class _Side:
    name: str
    named: dict[str, list]
    rows: pd.DataFrame

    def levels(self, axis: str) -> list:
        return self.rows[axis].unique().tolist()

    def keys(self, axes: list[str]) -> list[tuple]:
        """Return each row's values on these axes."""
        columns = [self.rows[axis].tolist() for axis in axes]
        return list(zip(*columns, strict=True)) if axes else [()] * len(self.rows)

    def keep(self, axis: str, levels: Collection) -> None:
        if not set(self.levels(axis)) <= set(levels):
            self.rows = self.rows[self.rows[axis].isin(levels)]


def _side(table: pd.DataFrame, name: str, choice: Choice) -> _Side:
    side = _Side(name, {key: _levels(table, key, given) for key, given in choice.items()}, table)
    for column, levels in side.named.items():
        side.keep(column, levels)
    for column, levels in side.named.items():
        for absent in (level for level in levels if level not in side.levels(column)):
            if side.rows.empty or column in CELL:
                others = {key: each for key, each in side.named.items() if key != column}
                raise InputError(
                    f"{name}: no run has {_described({column: [absent]} | others)}. Name others."
                )
    return side


def _described(named: Mapping[str, list]) -> str:
    return " and ".join(f"{key} {' or '.join(map(_shown, each))}" for key, each in named.items())


@dataclass
class Matched:
    """The runs of a contrast, as `pool` takes them."""

    runs: pd.DataFrame
    notes: list[str] = field(default_factory=list)


def _narrow(a: _Side, b: _Side, axis: str) -> bool:
    """Return whether the sides are compared level by level on this axis, or else differ on it."""
    if axis in a.named and axis in b.named:
        return set(a.named[axis]) == set(b.named[axis])
    for given, left_open in ((a, b), (b, a)):
        only, *more = left_open.levels(axis)
        if not more and only not in given.named.get(axis, [only]):
            return False  # Such as no_mlm, which has only the rate 0.
    if not (shared := set(a.levels(axis)) & set(b.levels(axis))):
        has = [f"{s.name} has {', '.join(map(_shown, s.levels(axis)))}" for s in (a, b)]
        raise InputError(f"a and b share no {axis}: {'; '.join(has)}. Name it on both sides.")
    for given, left_open in ((a, b), (b, a)):
        if axis in given.named:
            left_open.keep(axis, shared)
    return True


def _never_pooled(a: _Side, b: _Side, notes: list[str]) -> None:
    """Leave out, or refuse, what the user has not asked to have pooled."""

    def is_open(axis: str) -> bool:
        return axis not in a.named and axis not in b.named

    def shared(axis: str) -> list:
        return [level for level in a.levels(axis) if level in b.levels(axis)]

    def either(axis: str) -> list:
        return list(dict.fromkeys([*a.levels(axis), *b.levels(axis)]))

    def keep(axis: str, levels: list, why: str = "") -> None:
        left_out = [level for level in shared(axis) if level not in levels]
        if left_out and why:
            notes.append(f"Not pooled, as {why}: {', '.join(left_out)}.")
        a.keep(axis, levels)
        b.keep(axis, levels)

    def refuse_several(axis: str, levels: list, what: str) -> None:
        if len(levels) > 1:
            raise InputError(
                f"These runs have several {what}: {', '.join(levels)}. Name the {axis} to "
                "compare, or list those to pool."
            )

    if is_open("strategy"):
        variants = sorted({variant_of(name) for name in shared("strategy")})
        if "" not in variants:
            refuse_several("strategy", variants, "variants")
        alike = [name for name in either("strategy") if variant_of(name) == variants[0]]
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
        main = [name for _, rows in tasks.groupby("task") for name in main_metrics(rows["metric"])]
        keep("metric", main)
    if len({is_rank(metric) for side in (a, b) for metric in side.levels("metric")}) > 1:
        raise InputError("A median rank cannot be pooled with scores in percent. Name one kind.")


def _seed_counts(side: _Side, matched: list[str]) -> dict[tuple, int]:
    """By matched cell that the side has whole: the fewest pretraining seeds of any of its parts."""
    differing = [axis for axis in CELL if axis not in matched]
    # Each task has metrics and splits of its own, so only strategies and rates must be crossed.
    crossed = [axis for axis in differing if axis in ("strategy", "rate", "task")]
    wanted = set(itertools.product(*map(side.levels, crossed)))
    parts: dict[tuple, dict[tuple, set[float]]] = {}
    seeds = side.rows["pretrain_seed"].tolist()
    for cell, part, seed in zip(side.keys(matched), side.keys(crossed), seeds, strict=True):
        parts.setdefault(cell, {}).setdefault(part, set()).add(seed)
    return {key: min(map(len, cell.values())) for key, cell in parts.items() if wanted == set(cell)}


def _cell_names(keys: Collection[tuple], matched: list[str], sides: tuple[_Side, _Side]) -> str:
    """Name cells by the axes on which they vary, and by their metric only if nothing else does."""
    varying = [n for n in matched if len({x for side in sides for x in side.levels(n)}) > 1]
    shown = [axis for axis in varying if axis != "metric"] or varying or matched
    names = (
        " ".join(f"{axis} {_shown(key[matched.index(axis)])}" for axis in shown) for key in keys
    )
    return "; ".join(dict.fromkeys(names))


def _in_shared_cells(a: _Side, b: _Side, matched: list[str], notes: list[str]) -> None:
    keys = [side.keys(matched) for side in (a, b)]
    every = list(dict.fromkeys(keys[0] + keys[1]))
    counts = [_seed_counts(side, matched) for side in (a, b)]
    whole = [key for key in every if all(key in each for each in counts)]
    if not whole:
        raise InputError(
            "There is no cell that both sides have whole, so any difference would mix in another. "
            "Name fewer strategies or rates, or train the missing runs."
        )
    if missing := [key for key in every if key not in whole]:
        notes.append(f"Left out, as a side lacks runs: {_cell_names(missing, matched, (a, b))}.")
    kept = [key for key in whole if min(each[key] for each in counts) > 1] or whole
    if thin := [key for key in whole if key not in kept]:
        names = _cell_names(thin, matched, (a, b))
        notes.append(f"Left out, as a side has one pretraining seed: {names}.")
    for side, own in zip((a, b), keys, strict=True):
        side.rows = side.rows[[key in kept for key in own]]


def weighted(runs: pd.DataFrame, weight: float, term: str) -> pd.DataFrame:
    """Share `weight` equally among the tasks, and within each among its cells."""
    cells = set(zip(*(runs[axis].tolist() for axis in CELL), strict=True))
    sizes = Counter(cell[CELL.index("task")] for cell in cells)
    weights = [weight / (len(sizes) * sizes[task]) for task in runs["task"].tolist()]
    return runs.assign(weight=weights, term=term)


def match(table: pd.DataFrame, a: Choice, b: Choice) -> Matched:
    """`table` is from `with_all_columns`, and may have been through `by_run`."""
    if not isinstance(a, Mapping) or not isinstance(b, Mapping):
        raise InputError('Give each side as a dict of columns and values, such as {"rate": 0.6}.')
    table, notes = table.reset_index(drop=True), list[str]()
    first, second = _side(table, "a", a), _side(table, "b", b)
    matched = [axis for axis in CELL if _narrow(first, second, axis)]
    _never_pooled(first, second, notes)
    if not first.rows.index.intersection(second.rows.index).empty:
        raise InputError("a and b have runs in common. Name on both sides what differs.")
    for side in (first, second):
        if side.rows.empty:
            raise InputError(f"{side.name} has no run in a cell that the other side has too.")
        side.rows = by_run(side.rows)
    _in_shared_cells(first, second, matched, notes)
    runs = pd.concat([weighted(first.rows, 1, "a"), weighted(second.rows, -1, "b")])
    return Matched(runs, notes)
