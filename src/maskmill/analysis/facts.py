"""What a study recorded besides its scores: its settings, and how its runs went."""

from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.parameters.paths import find_scores
from maskmill.analysis.scores import facts_of, listed_runs, study_of
from maskmill.runs.facts import mean_curves

_CONFIG = ["strategy", "rate", "pretrain_seed", "run"]
_NOT_RUN = "not in this study"


def _curves_so_far(folder: Path, runs: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(run["pretrain_run"] for run in runs if run["rate"] is not None)
    return {"pretraining": {name: {"curves": mean_curves(folder / name)} for name in names}}


class RunFacts:
    """What a study's runs recorded, given the study's name, its folder or its scores.csv.

    A study that is unfinished has only its curves so far. Scores from other code have nothing.
    """

    def __init__(self, scores_path: str | Path) -> None:
        path = find_scores(scores_path, missing_ok=True)
        runs = listed_runs(study_of(path))
        self._facts = facts_of(path) or _curves_so_far(path.parent / ".." / "runs", runs)
        self._entries = [entry for entry in runs if not entry["control"]]
        # A variant may share the plain arm's pretraining run. The plain arm is listed first.
        self._entry_of_pretraining: dict[str, Any] = {}
        for entry in self._entries:
            self._entry_of_pretraining.setdefault(entry["pretrain_run"], entry)
        facts_by_run = self._facts.get("dual", {}) | self._facts.get("pretraining", {})
        self._pretraining = [
            (entry | {"run": run}, facts_by_run[run])
            for run, entry in self._entry_of_pretraining.items()
            if run in facts_by_run
        ]

    def word_classes(self) -> pd.DataFrame:
        """Count the `tokens` of each word class that each run saw, and those it `selected`."""
        rows = [
            config | {"word_class": name, "tokens": counts["all"], "selected": counts["selected"]}
            for config, facts in self._pretraining
            for name, counts in facts.get("word_classes", {}).items()
        ]
        return pd.DataFrame(rows, columns=[*_CONFIG, "word_class", "tokens", "selected"])

    def image_use(self) -> pd.DataFrame:
        """Return MLM accuracy with the true image and another, by run and kind of `masks`."""
        keys = ["masks", "split", "tokens", "true_image", "other_image"]
        probes = ((config, facts.get("image_use", ())) for config, facts in self._pretraining)
        rows = [config | probe for config, of_run in probes for probe in of_run]
        return pd.DataFrame(rows, columns=[*_CONFIG, *keys])

    def curves(self) -> pd.DataFrame:
        """Return each pretraining run's curves, with a column for each logged quantity.

        Each value is the mean over a window of steps that ends at `step`.
        """
        logged = (key for _, facts in self._pretraining for key in facts["curves"])
        keys = list(dict.fromkeys(["step", *logged]))
        rows = [
            config | dict(zip(facts["curves"], point, strict=True))
            for config, facts in self._pretraining
            for point in zip(*facts["curves"].values(), strict=True)
        ]
        return pd.DataFrame(rows, columns=[*_CONFIG, *keys])

    def costs(self) -> pd.DataFrame:
        """Return each run's `stage`, its `device_hours` over all attempts, and last `device`."""
        stages = {run: (entry, "pretraining") for run, entry in self._entry_of_pretraining.items()}
        stages |= {entry["run"]: (entry, entry["task"]) for entry in self._entries}
        costs = self._facts.get("costs", {})
        rows = [
            (
                entry["strategy"],
                entry["rate"],
                entry["pretrain_seed"],
                run,
                stage,
                *costs[run].values(),
            )
            for run, (entry, stage) in stages.items()
            if run in costs
        ]
        columns = [*_CONFIG, "stage", "device_hours", "devices", "device"]
        return pd.DataFrame(rows, columns=columns).astype({"rate": float})


def _format_setting(value: Any) -> str:
    if value is None:
        return _NOT_RUN
    return f"{value:g}" if isinstance(value, float) else str(value)


def batch_sizes(study: dict[str, Any]) -> pd.DataFrame:
    """Return the paper's Table 1 beside a study's finetuning settings."""
    published = paper.published_settings(1).set_index("task")
    ours = study.get("settings", {}).get("tasks", {})
    rows = []
    for task in dict.fromkeys([*published.index, *ours]):
        row = {"task": task}
        for label, key in (
            ("per GPU", "per_gpu_batch_size"),
            ("effective", "effective_batch_size"),
        ):
            row[f"{label} (published)"] = published[key].get(task, "not published")
            row[f"{label} (ours)"] = _format_setting(ours.get(task, {}).get(key))
        rows.append(row)
    return pd.DataFrame(rows)


def pretraining_settings(study: dict[str, Any]) -> pd.DataFrame:
    """Return the paper's Table 3 beside a study's pretraining settings."""
    table = paper.published_settings(3).rename(columns={"value": "published"})
    ours = study.get("settings", {}).get("pretraining", {})
    return table.assign(ours=[_format_setting(ours.get(name)) for name in table["parameter"]])
