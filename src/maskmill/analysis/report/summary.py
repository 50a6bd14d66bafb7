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


def _arms(scores: pd.DataFrame) -> str:
    arms = [strategy_label(arm) for arm in scores["strategy"].unique()]
    return _listed(arms) if len(arms) <= _MAX_NAMED_ARMS else _count(len(arms), "arm")


def _describe_pretraining(scores: pd.DataFrame, corpora: list[str]) -> str:
    runs = len(scores.drop_duplicates(["strategy", "rate", "pretrain_seed"]))
    sentence = _count(runs, "pretraining run")
    if families := [name for name in dict.fromkeys(scores.get("family", ())) if name]:
        sentence += f" of {_listed([_FAMILIES.get(name, name) for name in families])}"
    if corpora:
        sentence += f" on {_listed(corpora)}"
    sentence += f": {_arms(scores)}"
    rates = [f"{100 * rate:g}%" for rate in sorted(set(scores["rate"])) if rate]
    if len(rates) > 2:
        sentence += f", masking {rates[0]} to {rates[-1]}"
    elif rates:
        sentence += f", masking {_listed(rates)}"
    return f"{sentence}, {_count(scores['pretrain_seed'].nunique(), 'seed')}."


def what_was_run(scores: pd.DataFrame, study: dict[str, Any]) -> str:
    """Return the report's opening sentences: what was pretrained, and what it was scored on."""
    data = study.get("data", {})
    tasks = []
    for task in main_tasks(scores["task"]):
        dataset = data.get("tasks", {}).get(task)
        splits = scores["split"][scores["task"] == task].unique()
        details = [dataset, *(split for split in splits if split != "unstated")]
        detail = " ".join(name for name in details if name and name != task)
        tasks.append(f"{task_label(task)} ({detail})" if detail else task_label(task))
    ours, others = scores[scores["rate"].notna()], scores[scores["rate"].isna()]
    sentences = [_describe_pretraining(ours, data.get("pretraining", []))] if len(ours) else []
    sentences += [f"Pretrained elsewhere: {_arms(others)}."] if len(others) else []
    return " ".join([*sentences, f"Scored on {_listed(tasks)}."])
