"""What the report says in words: what was run, and why two kinds of recall differ."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from maskmill.analysis.measures import main_tasks
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.plots.style import strategy_label, task_label
from maskmill.scoring.metrics import FAIR_SUFFIX

_FAMILIES = {"vilt": "ViLT", "vilem": "ViLEM"}
_NAMED = 3


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1]))) if names else ""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def what_was_run(scores: pd.DataFrame, study: dict[str, Any]) -> str:
    data, arms = study.get("data", {}), list(scores["strategy"].unique())
    pretrained = scores.dropna(subset="rate")
    runs = len(pretrained.drop_duplicates(["strategy", "rate", "pretrain_seed"]))
    told = _count(runs, "pretraining run") if runs else "Imported models"
    families = [
        _FAMILIES.get(name, name) for name in dict.fromkeys(scores.get("family", ())) if name
    ]
    told += f" of {_listed(families)}" if families else ""
    told += f" on {_listed(data['pretraining'])}" if data.get("pretraining") else ""
    named = _listed([strategy_label(arm) for arm in arms])
    told += f": {named if len(arms) <= _NAMED else _count(len(arms), 'arm')}"
    if rates := [f"{100 * rate:g}%" for rate in sorted(set(pretrained["rate"])) if rate]:
        told += f", masking {_listed(rates) if len(rates) <= 2 else f'{rates[0]} to {rates[-1]}'}"
    told += f", {_count(pretrained['pretrain_seed'].nunique(), 'seed')}." if runs else "."
    tasks = []
    for task in main_tasks(scores["task"]):
        splits = scores["split"][scores["task"] == task].unique()
        where = [data.get("tasks", {}).get(task), *(s for s in splits if s != "unstated")]
        shown = " ".join(name for name in where if name and name != task)
        tasks.append(task_label(task) + (f" ({shown})" if shown else ""))
    return f"{told} Scored on {_listed(tasks)}."


def why_recalls_differ(scores: pd.DataFrame, scores_path: Path) -> dict[tuple[str, str], str]:
    """Return a sentence for each task and split on which a fair recall is not the plain one."""
    parts, told = StudyOutcomes(scores_path).parts, {}
    fair = scores[scores["metric"].str.endswith(FAIR_SUFFIX)]
    keys = ["strategy", "rate", "pretrain_seed", "finetune_seed", "task", "split", "metric"]
    both = fair.assign(metric=fair["metric"].str.removesuffix(FAIR_SUFFIX)).merge(scores, on=keys)
    for (task, split), rows in both.groupby(["task", "split"], sort=False):
        outcomes = [each for key, each in parts.items() if key[1:] == (task, split)]
        if (gap := (rows["value_x"] - rows["value_y"]).abs().max()) < 0.005 or not outcomes:
            continue
        shared = np.concatenate([o.column("fair_right") > o.column("right") for o in outcomes])
        tied = np.concatenate([each.column("fair_tied") > 0 for each in outcomes])
        causes = {
            "have a caption that another image has too": shared.mean(),
            "have their right item tied with a wrong one": tied.mean(),
        }
        found = [f"{100 * share:.2g}% of the queries {c}" for c, share in causes.items() if share]
        told[str(task), str(split)] = (
            f"The fair recalls differ from the plain ones by up to {gap:.2f} points, because "
            f"{_listed(found)}. A plain recall counts a tie, or another image's identical caption, "
            "as a miss. A fair one gives a tie its expected credit, and that caption a hit."
        )
    return told
