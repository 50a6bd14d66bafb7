"""The masking paper's three findings, each as one estimate over a study's tasks."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.claims.verdicts import Question, Result
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import label_in_sentence, task_label
from maskmill.analysis.statistics.comparison import comparison_of
from maskmill.analysis.statistics.confounds import LEFT_OPEN, confounds
from maskmill.analysis.statistics.estimates import ENOUGH_SEEDS
from maskmill.analysis.statistics.matching import Matched, match, refuse_diverged
from maskmill.analysis.statistics.spread import spread_of
from maskmill.core.errors import InputError
from maskmill.study.arm_kinds import masking_strategies


@dataclass(frozen=True)
class _Findings:
    """The two steps of each finding.

    A `match_` method chooses the runs of one task, and raises an InputError if it lacks them.
    `gain` estimates F1 and F2 from the matched runs of several tasks, and `narrowing` F3.
    """

    strategies: list[str]
    low: float
    high: float
    focus: str
    paired: bool

    def match_rates(self, rows: pd.DataFrame) -> Matched:
        return match(rows, {"rate": self.high}, {"rate": self.low})

    def match_focus_and_rivals(self, rows: pd.DataFrame) -> Matched:
        rows = rows[rows["rate"] == self.high]
        seeds = rows.groupby("strategy")["pretrain_seed"].nunique()
        rivals = [name for name in self.strategies if name in seeds and name != self.focus]
        if seeds.get(self.focus, 0) >= ENOUGH_SEEDS:
            rivals = [name for name in rivals if seeds[name] >= ENOUGH_SEEDS] or rivals
        matched = match(rows, {"strategy": self.focus}, {"strategy": rivals})
        if absent := [name for name in self.strategies if name not in (self.focus, *rivals)]:
            matched.notes.append(f"Left out, as they lack runs or seeds: {', '.join(absent)}.")
        return matched

    def match_several(self, rows: pd.DataFrame) -> Matched:
        matched = self.match_rates(rows)
        if matched.runs["strategy"].nunique() < 2:
            raise InputError("One strategy has no spread.")
        return matched

    def gain(self, tasks: Sequence[Matched], bound: float = 0.0) -> Result:
        """Estimate the mean difference over the tasks, and test that it is above `bound`."""
        runs = pd.concat([task.runs for task in tasks])
        notes = [note for task in tasks for note in task.notes]
        mean = Matched(runs.assign(weight=runs["weight"] / len(tasks)), notes)
        return Result.of(comparison_of(mean, self.paired), by=bound)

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
        runs = pd.concat([task.runs for task in tasks])
        limits = []
        for rate in (self.low, self.high):
            subject = f"at {100 * rate:g}% the strategies"
            limits += confounds(runs[runs["rate"] == rate], "strategy", subject)
        gain = self.gain(tasks)  # It uses the same runs, so it says which noise is covered.
        remarks = (gain.notes, list(dict.fromkeys(limits)))
        return Result(fall, low, high, p_true, p_false, gain.sample, *remarks)


def _over_tasks(
    measured: Measurements,
    strategies: list[str],
    choose: Callable[[pd.DataFrame], Matched],
    estimate: Callable[[Sequence[Matched]], Result],
    needs: str,
) -> dict[str, Any]:
    """Return a `Question`'s mean `result` and its `tasks`, or else `why_not`, from `needs`."""
    try:
        refuse_diverged(name for name in strategies if name in measured.diverged)
    except InputError as error:
        return {"result": None, "why_not": str(error)}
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
    # The mean takes each task's main split, and prefers tasks with enough pretraining seeds.
    used = [key for key in main_splits.items() if key in by_task]
    used = [key for key in used if by_task[key].sample.models >= ENOUGH_SEEDS] or used
    if not used:
        return {"result": None, "why_not": f"It needs {needs}."}
    result = by_task[used[0]] if len(used) == 1 else estimate([matched[key] for key in used])
    if len(main_splits) > 1:
        names = ", ".join(task_label(task) for task, _ in used)
        note = f"It is the mean over {names}." if len(used) > 1 else f"It is of {names} alone."
        result = replace(result, notes=[*result.notes, note])
    if set(strategies) & set(measured.stopped):
        result = replace(result, confounds=list(dict.fromkeys([*result.confounds, LEFT_OPEN])))
    return {"result": result, "tasks": by_task}


def paper_findings(
    measured: Measurements, low: float, high: float, focus: str, margin: float
) -> list[Question]:
    """Return F1 to F3, which are one family.

    They are about the paper's five strategies. If the study lacks one, they are about its own.
    """
    if not 0 < margin < math.inf:
        raise InputError(f"margin is {margin}. Give a positive number of points, such as 0.5.")
    runs = measured.runs[measured.runs["rate"] >= 0]
    strategies = masking_strategies([*runs["strategy"], *measured.diverged, *measured.stopped])
    has_all_five = set(paper.STRATEGIES) <= set(strategies)
    if has_all_five:
        strategies = list(paper.STRATEGIES)
    with_focus = list(strategies)
    if focus not in strategies and focus in {*runs["strategy"], *measured.diverged}:
        with_focus.append(focus)
    steps = _Findings(with_focus, low, high, focus, measured.paired)
    at_low = f"{100 * low:g}%"
    at_high = f"{100 * high:g}%"
    points = f"{margin:g} points"
    name = label_in_sentence(focus)
    comparable = measured.study.get("comparable", paper.TASKS)
    is_paper_setting = (
        has_all_five
        and set(measured.tasks(strategies)) == set(comparable) == set(paper.TASKS)
        and (low, high, focus) == (paper.LOW, paper.HIGH, "uniform")
    )
    shared = {"analogue": not is_paper_setting, "strategies": strategies}
    both_rates = f"at {at_low} and at {at_high}, which are `analysis.low` and `analysis.high`"
    rival = f"{name} and another strategy at {at_high}"
    finding = partial(Question, family="findings", is_planned=measured.is_unfinished)
    lead = partial(steps.gain, bound=-margin)
    over = partial(_over_tasks, measured)
    return [
        finding(
            "F1",
            holds=f"masking {at_high} beats masking {at_low}",
            fails=f"masking {at_high} is worse than masking {at_low}",
            details=shared | {"title": f"{at_high} minus {at_low}"},
            **over(strategies, steps.match_rates, steps.gain, f"a masking strategy {both_rates}"),
        ),
        finding(
            "F2",
            holds=f"{name} is no worse than the other strategies at {at_high}, within {points}",
            fails=f"{name} is over {points} worse than the other strategies at {at_high}",
            what="its lead",
            details=shared | {"title": f"lead of {name}"},
            **over(with_focus, steps.match_focus_and_rivals, lead, rival),
        ),
        finding(
            "F3",
            holds=f"the strategy matters less at {at_high} than at {at_low}",
            fails=f"the strategy matters more at {at_high} than at {at_low}",
            what="the fall in their spread",
            details=shared | {"title": "fall in the spread"},
            **over(
                strategies, steps.match_several, steps.narrowing, f"two strategies {both_rates}"
            ),
        ),
    ]
