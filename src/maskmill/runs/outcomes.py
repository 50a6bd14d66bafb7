"""outcomes.parquet: the outcomes of all of a study's runs, beside its scores.csv."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from maskmill.plugins import Plugin
from maskmill.runs.own_metrics import own_values
from maskmill.runs.result import Score
from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import (
    Outcomes,
    outcome_files,
    read_outcomes,
    read_table,
    write_table,
)

OUTCOMES_FILE = "outcomes.parquet"
Key = tuple[str, str, str]  # run, task, split


class Gatherer:
    """Reads runs' outcomes, and adds a column for each of the user's metrics.

    The manifest's paths start in `folder`.
    """

    def __init__(self, manifest: dict[str, Any], folder: Path) -> None:
        self._stores = folder / manifest.get("stores", "")
        self._metrics = {
            name: Plugin(name, own["code"], str((folder / own["file"]).resolve()), own["helpers"])
            for name, own in manifest.get("metrics", {}).items()
        }
        self.gathered: dict[Key, Outcomes] = {}

    def scores(self, entry: dict[str, Any], run: Path) -> list[Score]:
        """Return all that can be derived from this run's outcomes."""
        found: list[Score] = []
        for split, path in outcome_files(run).items():
            outcomes = read_outcomes(path)
            derived, table = scores_of(outcomes), outcomes.table
            for name in entry.get("metrics", ()):
                values = own_values(self._metrics[name], outcomes, self._stores)
                table = table.append_column(name, pa.array(values, from_pandas=True))
                if counted := int(np.isfinite(values).sum()):
                    mean = float(np.nanmean(values))
                    derived.append({"metric": name, "value": mean, "queries": counted})
            self.gathered[entry["run"], entry["task"], split] = Outcomes(table, outcomes.facts)
            found += [{"split": split, **score} for score in derived]
        return found


def write_study_outcomes(path: Path, gathered: dict[Key, Outcomes]) -> None:
    """The runs' tables lie end to end, and `parts` says whose each stretch of rows is."""
    parts = [
        {"key": key, "rows": len(each.table), "facts": each.facts} for key, each in gathered.items()
    ]
    tables = [each.table for each in gathered.values()] or [pa.table({})]
    write_table(path, pa.concat_tables(tables, promote_options="default"), {"parts": parts})


def read_study_outcomes(path: Path) -> dict[Key, Outcomes]:
    if not path.exists():
        return {}
    table, facts = read_table(path, "Remove it, and the workflow gathers it again.")
    found, start = {}, 0
    for part in facts["parts"]:
        rows = table.slice(start, part["rows"])
        used = [name for name in rows.column_names if rows[name].null_count < len(rows)]
        found[tuple(part["key"])] = Outcomes(rows.select(used), part["facts"])
        start += part["rows"]
    return found
