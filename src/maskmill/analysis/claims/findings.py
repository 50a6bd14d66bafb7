"""The masking paper's three findings, each as one estimate over a study's tasks."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.arms import contenders
from maskmill.analysis.claims.statements import Result, Statement, judged
from maskmill.analysis.claims.verdicts import Test, positive
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import strategy_label, task_label
from maskmill.analysis.statistics.comparison import comparison_of
from maskmill.analysis.statistics.estimates import BOTH_NOISES
from maskmill.analysis.statistics.matching import Matched, match
from maskmill.analysis.statistics.spread import spread_of
from maskmill.analysis.statistics.summaries import compared_rates
from maskmill.errors import InputError


@dataclass(frozen=True)
class _Findings:
    """Each method takes one task's rows, or the runs that were matched in some tasks."""

    strategies: list[str]
    low: float
    high: float
    focus: str
    margin: float
    paired: bool

    def both_rates(self, rows: pd.DataFrame) -> Matched:
        return match(rows, {"rate": self.high}, {"rate": self.low})

    def focus_and_rivals(self, rows: pd.DataFrame) -> Matched:
        rows = rows[rows["rate"] == self.high]
        seeds = rows.groupby("strategy")["pretrain_seed"].nunique()
        rivals = [name for name in self.strategies if name in seeds and name != self.focus]
        if seeds.get(self.focus, 0) > 1:
            rivals = [name for name in rivals if seeds[name] > 1] or rivals
        found = match(rows, {"strategy": self.focus}, {"strategy": rivals})
        if absent := [name for name in self.strategies if name not in (self.focus, *rivals)]:
            found.notes.append(f"Left out, as they lack runs or seeds: {', '.join(absent)}.")
        return found

    def several_at_both_rates(self, rows: pd.DataFrame) -> Matched:
        found = self.both_rates(rows)
        if found.runs["strategy"].nunique() < 2:
            raise InputError("One strategy has no spread.")
        return found

    def _mean(self, tasks: Sequence[Matched], bound: float) -> Result:
        runs = pd.concat([each.runs for each in tasks])
        notes = [note for each in tasks for note in each.notes]
        mean = Matched(runs.assign(weight=runs["weight"] / len(tasks)), notes)
        found = comparison_of(mean, self.paired)
        above_bound = replace(found.estimate, value=found.difference - bound)
        return Result.of(found, positive("", above_bound))

    def gain(self, tasks: Sequence[Matched]) -> Result:
        return self._mean(tasks, 0.0)

    def lead(self, tasks: Sequence[Matched]) -> Result:
        return self._mean(tasks, -self.margin)

    def narrowing(self, tasks: Sequence[Matched]) -> Result:
        """Tasks share their pretraining runs, so their errors are taken to go together wholly."""
        values, draws = [], []
        for each in tasks:
            low, high = (
                spread_of(each.runs[each.runs["rate"] == rate], self.paired, seed)
                for seed, rate in enumerate((self.low, self.high))
            )
            values.append(low.value - high.value)
            draws.append(np.sort(low.draws - high.draws))
        value, mean_draws = float(np.mean(values)), np.mean(draws, axis=0)
        noise = self.gain(tasks)
        ends, p_values = [math.nan] * 2, [math.nan] * 2
        if np.isfinite(mean_draws).all():
            ends = np.quantile(mean_draws, [0.025, 0.975]).tolist()
            ends = [min(ends[0], value), max(ends[1], value)]
            p_values = [
                2 * (1 + (sign * mean_draws <= 0).sum()) / len(mean_draws) for sign in (1, -1)
            ]
        test = Test("", value, value > 0, p_values[0], p_values[1])
        return Result(value, ends[0], ends[1], test, noise.sample, noise.notes)


def _over_tasks(
    measured: Measurements,
    strategies: list[str],
    choose: Callable[[pd.DataFrame], Matched],
    estimate: Callable[[Sequence[Matched]], Result],
) -> dict[str, Any]:
    """Return a `Statement`'s `result`, which is the mean over the tasks, and its `tasks`."""
    main_splits, runs = measured.tasks(strategies), measured.runs
    chosen, by_task = dict[tuple[str, str], Matched](), dict[tuple[str, str], Result]()
    for task, split in runs[["task", "split"]].drop_duplicates().itertuples(index=False):
        rows = measured.of_task(task, split)
        rows = rows[rows["strategy"].isin(strategies)]
        # A task that only one strategy was given is a side study.
        if task in main_splits and rows["strategy"].nunique() >= min(2, len(strategies)):
            with suppress(InputError):  # This task lacks the runs.
                chosen[task, split] = choose(rows)
                by_task[task, split] = estimate([chosen[task, split]])
    used = [key for key in main_splits.items() if key in by_task]
    used = [key for key in used if by_task[key].sample.noise == BOTH_NOISES] or used
    if not used:
        return {"result": None}
    result = by_task[used[0]] if len(used) == 1 else estimate([chosen[key] for key in used])
    if len(main_splits) > 1:
        names = ", ".join(task_label(task) for task, _ in used)
        told = f"It is the mean over {names}." if len(used) > 1 else f"It is of {names} alone."
        result = replace(result, notes=[*result.notes, told])
    return {"result": result, "tasks": by_task}


def paper_findings(
    measured: Measurements,
    low: float = paper.LOW,
    high: float = paper.HIGH,
    focus: str = "uniform",
    margin: float = 0.5,
) -> list[dict[str, Any]]:
    """Return F1 to F3, tested as one family.

    They are of the paper's five strategies. A study that lacks one gets them restated over its own.
    """
    if not 0 < margin < math.inf:
        raise InputError(f"margin is {margin}. Give a positive number of points, such as 0.5.")
    runs = measured.runs[measured.runs["rate"] >= 0]
    strategies = contenders(runs["strategy"])
    has_all_five = set(paper.STRATEGIES) <= set(strategies)
    strategies = list(paper.STRATEGIES) if has_all_five else strategies
    low, high = compared_rates(runs[runs["strategy"].isin(strategies)], low, high)
    with_focus = list(dict.fromkeys([*strategies, *{focus} & {*runs["strategy"]}]))
    each = _Findings(with_focus, low, high, focus, margin, measured.paired)
    at_low, at_high, name = f"{100 * low:g}%", f"{100 * high:g}%", strategy_label(focus)
    name = name.lower() if name == "Uniform" else name
    statements = [
        Statement(
            "F1",
            f"masking {at_high} beats masking {at_low}",
            f"masking {at_high} is worse than masking {at_low}",
            why_not="It needs a masking strategy at two rates.",
            **_over_tasks(measured, strategies, each.both_rates, each.gain),
        ),
        Statement(
            "F2",
            f"{name} is no worse than the other strategies at {at_high}, within {margin:g} points",
            f"{name} is over {margin:g} points worse than the other strategies at {at_high}",
            why_not=f"It needs {name} and another strategy at {at_high}, with as many seeds.",
            what="its lead",
            **_over_tasks(measured, with_focus, each.focus_and_rivals, each.lead),
        ),
        Statement(
            "F3",
            f"the strategy matters less at {at_high} than at {at_low}",
            f"the strategy matters more at {at_high} than at {at_low}",
            why_not="It needs two strategies, each at two rates.",
            what="the fall in their spread",
            **_over_tasks(measured, strategies, each.several_at_both_rates, each.narrowing),
        ),
    ]
    comparable = measured.study.get("comparable", paper.TASKS)
    is_the_paper_s = (
        has_all_five
        and set(measured.tasks(strategies)) == set(comparable) == set(paper.TASKS)
        and (low, high, focus) == (paper.LOW, paper.HIGH, "uniform")
    )
    rows = judged(statements, measured.study.get("analysis", {}).get("exploratory", ()))
    titles = (f"{at_high} minus {at_low}", f"lead of {name}", "fall in the spread")
    shared = {"analogue": not is_the_paper_s, "strategies": strategies}
    return [row | {"title": title} | shared for row, title in zip(rows, titles, strict=True)]
