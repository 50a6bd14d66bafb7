"""The masking paper's three findings, each as one estimate over a study's tasks."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.arms import masking_strategies
from maskmill.analysis.claims.statements import Result, Statement, judge_statements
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
    """The two steps of each finding.

    A `match_` method chooses the runs of one task, and raises an InputError if it lacks them.
    `gain`, `lead` and `narrowing` estimate F1, F2 and F3 from the matched runs of several tasks.
    """

    strategies: list[str]
    low: float
    high: float
    focus: str
    margin: float
    paired: bool

    def match_rates(self, rows: pd.DataFrame) -> Matched:
        return match(rows, {"rate": self.high}, {"rate": self.low})

    def match_focus_and_rivals(self, rows: pd.DataFrame) -> Matched:
        rows = rows[rows["rate"] == self.high]
        seeds = rows.groupby("strategy")["pretrain_seed"].nunique()
        rivals = [name for name in self.strategies if name in seeds and name != self.focus]
        if seeds.get(self.focus, 0) > 1:
            rivals = [name for name in rivals if seeds[name] > 1] or rivals
        matched = match(rows, {"strategy": self.focus}, {"strategy": rivals})
        if absent := [name for name in self.strategies if name not in (self.focus, *rivals)]:
            matched.notes.append(f"Left out, as they lack runs or seeds: {', '.join(absent)}.")
        return matched

    def match_several_strategies(self, rows: pd.DataFrame) -> Matched:
        matched = self.match_rates(rows)
        if matched.runs["strategy"].nunique() < 2:
            raise InputError("One strategy has no spread.")
        return matched

    def _mean_above(self, tasks: Sequence[Matched], bound: float) -> Result:
        """Estimate the mean difference over the tasks, and test that it is above `bound`."""
        runs = pd.concat([task.runs for task in tasks])
        notes = [note for task in tasks for note in task.notes]
        mean = Matched(runs.assign(weight=runs["weight"] / len(tasks)), notes)
        comparison = comparison_of(mean, self.paired)
        above_bound = replace(comparison.estimate, value=comparison.difference - bound)
        return Result.of(comparison, positive("", above_bound))

    def gain(self, tasks: Sequence[Matched]) -> Result:
        return self._mean_above(tasks, 0.0)

    def lead(self, tasks: Sequence[Matched]) -> Result:
        return self._mean_above(tasks, -self.margin)

    def narrowing(self, tasks: Sequence[Matched]) -> Result:
        """Estimate how much the strategies' spread falls from the low rate to the high one."""
        falls = []
        draws = []
        for task in tasks:
            at_low = spread_of(task.runs[task.runs["rate"] == self.low], self.paired, seed=0)
            at_high = spread_of(task.runs[task.runs["rate"] == self.high], self.paired, seed=1)
            falls.append(at_low.value - at_high.value)
            # Tasks share their pretraining runs. Sorting makes their errors perfectly correlated.
            draws.append(np.sort(at_low.draws - at_high.draws))
        fall = float(np.mean(falls))
        mean_draws = np.mean(draws, axis=0)
        low = high = p_true = p_false = math.nan
        if np.isfinite(mean_draws).all():
            low, high = np.quantile(mean_draws, [0.025, 0.975]).tolist()
            low = min(low, fall)
            high = max(high, fall)
            p_true = 2 * (1 + (mean_draws <= 0).sum()) / len(mean_draws)
            p_false = 2 * (1 + (mean_draws >= 0).sum()) / len(mean_draws)
        test = Test("", fall, fall > 0, p_true, p_false)
        gain = self.gain(tasks)  # It uses the same runs, so it says which noise is covered.
        return Result(fall, low, high, test, gain.sample, gain.notes)


def _over_tasks(
    measured: Measurements,
    strategies: list[str],
    choose: Callable[[pd.DataFrame], Matched],
    estimate: Callable[[Sequence[Matched]], Result],
) -> dict[str, Any]:
    """Return two fields of a `Statement`: the mean `result`, and the results by task (`tasks`)."""
    main_splits = measured.tasks(strategies)
    matched: dict[tuple[str, str], Matched] = {}
    by_task: dict[tuple[str, str], Result] = {}
    for task, split in measured.runs[["task", "split"]].drop_duplicates().itertuples(index=False):
        rows = measured.of_task(task, split)
        rows = rows[rows["strategy"].isin(strategies)]
        # A task that only one strategy was given is a side study.
        if task in main_splits and rows["strategy"].nunique() >= min(2, len(strategies)):
            with suppress(InputError):  # This task lacks the runs.
                matched[task, split] = choose(rows)
                by_task[task, split] = estimate([matched[task, split]])
    # The mean takes each task's main split, and prefers tasks with several pretraining seeds.
    used = [key for key in main_splits.items() if key in by_task]
    used = [key for key in used if by_task[key].sample.noise == BOTH_NOISES] or used
    if not used:
        return {"result": None}
    result = by_task[used[0]] if len(used) == 1 else estimate([matched[key] for key in used])
    if len(main_splits) > 1:
        names = ", ".join(task_label(task) for task, _ in used)
        note = f"It is the mean over {names}." if len(used) > 1 else f"It is of {names} alone."
        result = replace(result, notes=[*result.notes, note])
    return {"result": result, "tasks": by_task}


def paper_findings(
    measured: Measurements,
    low: float = paper.LOW,
    high: float = paper.HIGH,
    focus: str = "uniform",
    margin: float = 0.5,
) -> list[dict[str, Any]]:
    """Return F1 to F3, tested as one family.

    They are about the paper's five strategies. If the study lacks one, they are about its own.
    """
    if not 0 < margin < math.inf:
        raise InputError(f"margin is {margin}. Give a positive number of points, such as 0.5.")
    runs = measured.runs[measured.runs["rate"] >= 0]
    strategies = masking_strategies(runs["strategy"])
    has_all_five = set(paper.STRATEGIES) <= set(strategies)
    if has_all_five:
        strategies = list(paper.STRATEGIES)
    low, high = compared_rates(runs[runs["strategy"].isin(strategies)], low, high)
    with_focus = list(strategies)
    if focus not in strategies and focus in set(runs["strategy"]):
        with_focus.append(focus)
    steps = _Findings(with_focus, low, high, focus, margin, measured.paired)
    at_low = f"{100 * low:g}%"
    at_high = f"{100 * high:g}%"
    name = strategy_label(focus)
    if name == "Uniform":
        name = "uniform"
    statements = [
        Statement(
            "F1",
            f"masking {at_high} beats masking {at_low}",
            f"masking {at_high} is worse than masking {at_low}",
            why_not="It needs a masking strategy at two rates.",
            **_over_tasks(measured, strategies, steps.match_rates, steps.gain),
        ),
        Statement(
            "F2",
            f"{name} is no worse than the other strategies at {at_high}, within {margin:g} points",
            f"{name} is over {margin:g} points worse than the other strategies at {at_high}",
            why_not=f"It needs {name} and another strategy at {at_high}, with as many seeds.",
            what="its lead",
            **_over_tasks(measured, with_focus, steps.match_focus_and_rivals, steps.lead),
        ),
        Statement(
            "F3",
            f"the strategy matters less at {at_high} than at {at_low}",
            f"the strategy matters more at {at_high} than at {at_low}",
            why_not="It needs two strategies, each at two rates.",
            what="the fall in their spread",
            **_over_tasks(measured, strategies, steps.match_several_strategies, steps.narrowing),
        ),
    ]
    comparable = measured.study.get("comparable", paper.TASKS)
    is_paper_setting = (
        has_all_five
        and set(measured.tasks(strategies)) == set(comparable) == set(paper.TASKS)
        and (low, high, focus) == (paper.LOW, paper.HIGH, "uniform")
    )
    rows = judge_statements(statements, measured.study.get("analysis", {}).get("exploratory", ()))
    titles = (f"{at_high} minus {at_low}", f"lead of {name}", "fall in the spread")
    shared = {"analogue": not is_paper_setting, "strategies": strategies}
    return [row | {"title": title} | shared for row, title in zip(rows, titles, strict=True)]
