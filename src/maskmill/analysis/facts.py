"""What a study recorded besides its scores: its settings, and how its runs went."""

from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.scores import facts_of, study_of

_CONFIG = ["strategy", "rate", "pretrain_seed", "run"]
_NOT_RUN = "not in this study"


class RunFacts:
    """From the facts.json beside a scores.csv. Without one, every table is empty."""

    def __init__(self, scores_path: str | Path) -> None:
        self._facts = facts_of(scores_path)
        self._entries = [r for r in study_of(scores_path).get("runs", ()) if not r["control"]]
        known = self._facts.get("pretraining", {})
        self._parents: dict[str, Any] = {}
        for entry in self._entries:  # A variant may share the plain arm's, which comes first.
            self._parents.setdefault(entry["pretrain_run"], entry)
        self._pretraining = [
            ((e["strategy"], e["rate"], e["pretrain_seed"], name), known[name])
            for name, e in self._parents.items()
            if name in known
        ]

    def word_classes(self) -> pd.DataFrame:
        """Per pretraining run and word class, the `tokens` that it saw and those `selected`."""
        rows = [
            (*config, name, counts["all"], counts["selected"])
            for config, facts in self._pretraining
            for name, counts in facts.get("word_classes", {}).items()
        ]
        return pd.DataFrame(rows, columns=[*_CONFIG, "word_class", "tokens", "selected"])

    def image_use(self) -> pd.DataFrame:
        """Per pretraining run and kind of `masks`: MLM accuracy with the true and another image."""
        keys = ["masks", "split", "tokens", "true_image", "other_image"]
        rows = [
            (*config, *(probe[key] for key in keys))
            for config, facts in self._pretraining
            for probe in facts["image_use"]
        ]
        return pd.DataFrame(rows, columns=[*_CONFIG, *keys])

    def curves(self) -> pd.DataFrame:
        """Per pretraining run: a column for all that its objectives logged. Each value is a mean
        over a stretch of steps that ends at `step`."""
        logged = (key for _, facts in self._pretraining for key in facts["curves"])
        keys = list(dict.fromkeys(["step", "mlm", "itm", "itm_accuracy", *logged]))
        rows = [
            dict(zip([*_CONFIG, *facts["curves"]], (*config, *point), strict=True))
            for config, facts in self._pretraining
            for point in zip(*facts["curves"].values(), strict=True)
        ]
        return pd.DataFrame(rows, columns=[*_CONFIG, *keys])

    def costs(self) -> pd.DataFrame:
        """Per run: its `stage`, its `device_hours` over all attempts, and its last `device`."""
        stages = {name: (e, "pretraining") for name, e in self._parents.items()}
        stages |= {e["run"]: (e, e["task"]) for e in self._entries}
        known = self._facts.get("costs", {})
        rows = [
            (e["strategy"], e["rate"], e["pretrain_seed"], name, stage, *known[name].values())
            for name, (e, stage) in stages.items()
            if name in known
        ]
        return pd.DataFrame(rows, columns=[*_CONFIG, "stage", "device_hours", "devices", "device"])


def _shown(value: Any) -> str:
    return _NOT_RUN if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def batch_sizes(study: dict[str, Any]) -> pd.DataFrame:
    """The paper's Table 1 beside a study's finetuning settings."""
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
            row[f"{label} (ours)"] = _shown(ours.get(task, {}).get(key))
        rows.append(row)
    return pd.DataFrame(rows)


def pretraining_settings(study: dict[str, Any]) -> pd.DataFrame:
    """The paper's Table 3 beside a study's."""
    table = paper.published_settings(3).rename(columns={"value": "published"})
    ours = study.get("settings", {}).get("pretraining", {})
    return table.assign(ours=[_shown(ours.get(name)) for name in table["parameter"]])
