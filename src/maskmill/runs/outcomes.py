"""outcomes.parquet: the outcomes of all of a study's runs, beside its scores.csv."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin
from maskmill.core.result import RunResult, Score
from maskmill.runs.own_metrics import own_values
from maskmill.scoring.metrics import FOLD_SUFFIX, scores_of, strict_recalls
from maskmill.scoring.outcomes import (
    Outcomes,
    outcome_files,
    read_outcomes,
    read_table,
    write_table,
)

OUTCOMES_FILE = "outcomes.parquet"
Key = tuple[str, str, str]  # run, task, split

# Another device rounds differently, which can change the outcome of a few queries.
_RESCORED_TOLERANCE = 0.2  # points


def largest_change(result: RunResult, split: str, outcomes: Outcomes) -> float:
    """Return how many points a run's recorded scores on `split` are from those of `outcomes`.

    Raise ValueError, naming the score, if the outcomes cannot be the run's own.
    """
    derived = {score["metric"]: score["value"] for score in scores_of(outcomes)}
    recorded = {score["metric"]: score for score in result["scores"] if score["split"] == split}
    was_rescored = "outcomes" not in result
    if was_rescored or any(name.endswith("_fair") for name in recorded):
        # This run recorded strict recalls. It has today's under other names, or not at all.
        derived |= {f"{name}_fair": value for name, value in derived.items()}
        derived = {name: value for name, value in derived.items() if FOLD_SUFFIX not in name}
        derived |= strict_recalls(outcomes)
    largest = 0.0
    for name, score in recorded.items():
        if name not in derived or "baseline" not in score or "queries" not in score:
            continue  # A median rank and R@S follow from the others.
        change = abs(derived[name] - score["value"])
        allowed = max(_RESCORED_TOLERANCE, 100 / score["queries"]) if was_rescored else 0
        if change > allowed + 1e-6:
            raise ValueError(
                f"{name} on {split} is now {derived[name]:.2f}, and the run recorded "
                f"{score['value']:.2f}"
            )
        largest = max(largest, change)
    return largest


class Gatherer:
    """Reads runs' outcomes into `gathered`, and adds a column for each of the user's metrics.

    The paths in `manifest` are relative to `folder`.
    """

    def __init__(self, manifest: dict[str, Any], folder: Path) -> None:
        self._stores = folder / manifest.get("stores", "")
        self._metrics = {
            name: Plugin(
                name, stored["code"], str((folder / stored["file"]).resolve()), stored["helpers"]
            )
            for name, stored in manifest.get("metrics", {}).items()
        }
        self.gathered: dict[Key, Outcomes] = {}

    def scores(self, entry: dict[str, Any], run: Path, result: RunResult) -> list[Score]:
        """Gather the outcomes in the folder `run`, and return all scores that derive from them.

        `entry` is the run's entry in the manifest.
        """
        scores: list[Score] = []
        for split, path in outcome_files(run).items():
            outcomes = read_outcomes(path)
            try:
                largest_change(result, split, outcomes)
            except ValueError as error:
                raise InputError(
                    f"{path}: these are not this run's outcomes. By them, {error}. Restore the "
                    f"file, or remove it and run `maskmill rescore {run}`."
                ) from None
            derived = scores_of(outcomes)
            table = outcomes.table
            for name in entry.get("metrics", ()):
                values = own_values(self._metrics[name], outcomes, self._stores)
                table = table.append_column(name, pa.array(values, from_pandas=True))
                counted = int(np.isfinite(values).sum())
                if counted:
                    mean = float(np.nanmean(values))
                    derived.append({"metric": name, "value": mean, "queries": counted})
            self.gathered[entry["run"], entry["task"], split] = Outcomes(table, outcomes.facts)
            scores += [{"split": split, **score} for score in derived]
        return scores


def write_study_outcomes(path: Path, gathered: dict[Key, Outcomes]) -> None:
    """Write the runs' tables one after another. `parts` in the metadata says which is which."""
    parts = [
        {"key": key, "rows": len(outcomes.table), "facts": outcomes.facts}
        for key, outcomes in gathered.items()
    ]
    tables = [outcomes.table for outcomes in gathered.values()] or [pa.table({})]
    write_table(path, pa.concat_tables(tables, promote_options="default"), {"parts": parts})


def read_study_outcomes(path: Path) -> dict[Key, Outcomes]:
    """Return the outcomes by (run, task, split), or nothing if the file does not exist."""
    if not path.exists():
        return {}
    table, facts = read_table(path, "Remove it, and the workflow gathers it again.")
    gathered = {}
    start = 0
    for part in facts["parts"]:
        rows = table.slice(start, part["rows"])
        # A column that is all null here belongs to another kind of task.
        used = [name for name in rows.column_names if rows[name].null_count < len(rows)]
        gathered[tuple(part["key"])] = Outcomes(rows.select(used), part["facts"])
        start += part["rows"]
    return gathered
