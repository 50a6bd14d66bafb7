"""The report's opening sentences, on what was run."""

from typing import Any

import pandas as pd

from maskmill.analysis.measures import main_tasks
from maskmill.analysis.plots.style import strategy_label, task_label

_FAMILIES = {"vilt": "ViLT", "vilem": "ViLEM"}
_MAX_NAMED_ARMS = 3


def _listed(names: list[str]) -> str:
    """Join names as "a, b and c"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def _describe_pretraining(scores: pd.DataFrame, corpora: list[str]) -> str:
    pretrained = scores.dropna(subset="rate")
    runs = len(pretrained.drop_duplicates(["strategy", "rate", "pretrain_seed"]))
    sentence = _count(runs, "pretraining run") if runs else "Imported models"
    if families := [name for name in dict.fromkeys(scores.get("family", ())) if name]:
        sentence += f" of {_listed([_FAMILIES.get(name, name) for name in families])}"
    if corpora:
        sentence += f" on {_listed(corpora)}"

    arms = [strategy_label(arm) for arm in scores["strategy"].unique()]
    if len(arms) <= _MAX_NAMED_ARMS:
        sentence += f": {_listed(arms)}"
    else:
        sentence += f": {_count(len(arms), 'arm')}"

    rates = [f"{100 * rate:g}%" for rate in sorted(set(pretrained["rate"])) if rate]
    if len(rates) > 2:
        sentence += f", masking {rates[0]} to {rates[-1]}"
    elif rates:
        sentence += f", masking {_listed(rates)}"
    if runs:
        sentence += f", {_count(pretrained['pretrain_seed'].nunique(), 'seed')}"
    return f"{sentence}."


def what_was_run(scores: pd.DataFrame, study: dict[str, Any]) -> str:
    """Return the report's two opening sentences: what was pretrained, and what it was scored on."""
    data = study.get("data", {})
    tasks = []
    for task in main_tasks(scores["task"]):
        dataset = data.get("tasks", {}).get(task)
        splits = scores["split"][scores["task"] == task].unique()
        details = [dataset, *(split for split in splits if split != "unstated")]
        detail = " ".join(name for name in details if name and name != task)
        tasks.append(f"{task_label(task)} ({detail})" if detail else task_label(task))
    pretraining = _describe_pretraining(scores, data.get("pretraining", []))
    return f"{pretraining} Scored on {_listed(tasks)}."
