"""A study's scores, with how far each image moves them. Contrasts are computed from these."""

import copy
from collections.abc import Collection, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis.measures import is_setting, main_metrics, main_split, main_tasks
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.scores import read_measurements, study_of
from maskmill.analysis.statistics.comparison import Comparison, comparison_of, on_both_sides
from maskmill.analysis.statistics.matching import (
    Choice,
    match_contrast,
    refuse_diverged,
    with_all_columns,
)
from maskmill.analysis.statistics.pooling import NO_NUMBER, by_run
from maskmill.core.errors import InputError
from maskmill.planning.plan import Plan
from maskmill.planning.rounds import config_of
from maskmill.runs.scores import DIVERGED, FROM_RANKS, STOPPED
from maskmill.study.arms import split_arm


def scores_file(path: str | Path) -> Path:
    """Return the table that a user means by a study's folder, its outcomes, or a CSV."""
    path = Path(path).expanduser()
    if path.suffix == ".parquet":
        return path.with_name("scores.csv")
    return path / "scores.csv" if path.is_dir() else path


class Measurements:
    """`runs` has a row for each run and metric. `diverged` lists the arms that did.

    stopped: the arms with a run that the user has stopped.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        paired: bool | None = None,
        study: dict[str, Any] | None = None,
        outcomes: StudyOutcomes | None = None,
    ) -> None:
        self.paired = "pretrain_run" in table if paired is None else paired
        self.study = study or {}
        self.outcomes = outcomes
        self.runs = by_run(with_all_columns(table))
        missing = [run for run in self.study.get("missing") or () if not run["control"]]
        self.is_unfinished = bool(missing)
        self.diverged = [run["strategy"] for run in missing if run.get(DIVERGED)]
        self.stopped = [run["strategy"] for run in missing if run.get(STOPPED)]
        if "status" in self.runs:
            self.diverged += self.runs["strategy"][self.runs["status"] == DIVERGED].tolist()
            self.stopped += self.runs["strategy"][self.runs["status"] == STOPPED].tolist()

    @classmethod
    def read(cls, path: str | Path, paired: bool | None = None) -> "Measurements":
        """Read a study's folder, or a CSV of scores or outcomes."""
        path = scores_file(path)
        table = read_measurements(path, keys=("image", "query"))
        if table.empty:
            raise InputError(f"{path}: there is no row under the header. Add the scores.")
        study = study_of(path)
        if not study or "run" not in table or "image" in table:
            return cls(table, paired)
        outcomes = StudyOutcomes(path, table)
        return cls(outcomes.scores_with_images(), paired, study, outcomes)

    @classmethod
    def of_plan(cls, plan: Plan) -> "Measurements":
        """Return blank scores for all that a study may run, to learn what a claim will compare."""
        claims = filter(None, plan.study.analysis.claims.values())
        named = {name for claim in claims for name in claim.metric or ()}
        recalls = {f"{side}_r{k}" for side in ("image", "text") for k in (1, 5, 10)}
        of_retrieval = sorted(recalls | named - {"accuracy"})
        of_others = sorted({"accuracy", *filterfalse(FROM_RANKS.fullmatch, named)})
        blanks = [
            dict(zip(("strategy", "rate", "task"), config_of(cell), strict=True))
            | {"pretrain_seed": getattr(cell.recipe.parent, "seed", None), "split": split}
            | {"finetune_seed": cell.recipe.seed, "family": cell.experiment.family_name}
            | {"metric": metric, "value": 0}
            for cell in plan.rounds.grid.cells
            for split in (() if cell.recipe.shuffled else cell.recipe.settings.splits)
            for metric in (of_retrieval if cell.recipe.kind in ("captions", "clips") else of_others)
        ]
        return cls(pd.DataFrame(blanks), paired=True)

    def compare(
        self, a: Choice, b: Choice, shared: Choice | None = None, minus: Choice | None = None
    ) -> Comparison:
        """Return a minus b, as `compare` does. The choices in `shared` apply to both sides."""
        a, b = on_both_sides(a, b, shared or {})
        for side in (a, b, minus or {}):  # An arm may have diverged before it had any score.
            named = pd.Series(side.get("strategy", []))
            refuse_diverged(named[named.isin(self.diverged)])
        is_moderated = self.study.get("analysis", {}).get("variance") == "moderated"
        matched = match_contrast(self.runs, a, b, minus)
        # An arm whose every run was stopped has no row that could mark a contrast which pools it.
        gone = {split_arm(arm)[0] for arm in set(self.stopped).difference(self.runs["strategy"])}
        arms = [name for side in (a, b, minus or {}) for name in pd.Series(side.get("strategy"))]
        is_swept = any(map(is_setting, (*a, *b)))
        if gone and (not arms or (is_swept and gone.intersection(arms))):
            matched.runs["status"] = STOPPED
        return comparison_of(matched, self.paired, self.runs if is_moderated else None)

    def only(self, seeds: Collection[int], configs: Collection[Sequence]) -> "Measurements":
        """Return the runs of these configs, with these pretraining seeds or with none."""
        wanted = {(arm, NO_NUMBER if rate is None else rate, task) for arm, rate, task in configs}
        runs = self.runs[self.runs["pretrain_seed"].isin([*seeds, NO_NUMBER])]
        part = copy.copy(self)
        part.stopped = []
        runs = runs[runs.set_index(["strategy", "rate", "task"]).index.isin(wanted)]
        part.runs = runs.replace({"status": {STOPPED: ""}})  # A look has every run that it takes.
        return part

    def tasks(self, strategies: Collection[str]) -> dict[str, str]:
        """Return the main tasks on which these strategies were scored, each with its main split."""
        rows = self.runs[self.runs["strategy"].isin(strategies)]
        return {
            task: main_split(rows["split"][rows["task"] == task])
            for task in main_tasks(rows["task"])
        }

    def of_task(self, task: str, split: str) -> pd.DataFrame:
        """Return the rows of a task's main metrics."""
        rows = self.runs[(self.runs["task"] == task) & (self.runs["split"] == split)]
        return rows[rows["metric"].isin(main_metrics(rows["metric"]))]
