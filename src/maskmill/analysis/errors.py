"""Where a study's models err: their scores in groups of queries, and the queries that they miss."""

from pathlib import Path

import pandas as pd

from maskmill.analysis.datasets import Sample, StudyData
from maskmill.analysis.groups import query_groups
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.statistics.matching import weighted, with_all_columns
from maskmill.analysis.statistics.pooling import by_run, pool

_COLUMNS = ["task", "split", "strategy", "rate", "by", "group", "detail", "queries"]
_COLUMNS += ["score", "low", "high", "noise"]


class Errors:
    """Of each arm at `rate`, or else at its nearest one, on the queries that are texts."""

    def __init__(self, scores_path: str | Path, rate: float = 0.6) -> None:
        measured = Measurements.read(scores_path)
        self._outcomes = StudyOutcomes(scores_path)
        self._has_record = measured.study.get("has_record", False)
        self.lacking = self._outcomes.lacking  # the runs that have no outcomes
        self._by_task: dict[str, pd.DataFrame] = {}
        for task, split in measured.tasks(set(measured.runs["strategy"])).items():
            metrics = {n for n in measured.of_task(task, split)["metric"] if "text_r" not in n}
            if (table := self._outcomes.table([task], metrics)).empty:
                continue
            table = with_all_columns(table[table["split"] == split])
            distance = (table["rate"] - rate).abs() - 1e-9 * table["rate"]
            nearest = distance.groupby(table["strategy"], observed=True).transform("min")
            self._by_task[task] = table[distance == nearest]

    def scores(self) -> pd.DataFrame:
        """Return a row for each task, arm and group, with the `score` and its 95% interval."""
        rows = []
        for task, table in self._by_task.items():
            for group in query_groups(table):
                inside = table[group.has(table)]
                queries = inside["query"].nunique()
                for config, runs in by_run(inside).groupby(
                    ["split", "strategy", "rate"], sort=False
                ):
                    found = pool(weighted(runs, 1, "arm"), paired=True)
                    described = (group.by, group.name, group.detail, queries)
                    rows.append(
                        (task, *config, *described, found.value, *found.interval(), found.noise)
                    )
        return pd.DataFrame(rows, columns=_COLUMNS)

    def examples(
        self, data_path: str | Path, strategy: str, count: int = 4
    ) -> dict[str, list[Sample]]:
        """Return by task the texts on which `strategy` does worst over its runs, with their images.

        There are none without the data, and none for a study with a record, which is committed.
        """
        data, found = StudyData(data_path), {}
        for task, table in () if self._has_record else self._by_task.items():
            if (own := table[table["strategy"] == strategy]).empty:
                continue
            badness = own["rank"] if "rank" in own else -own["value"]
            worst = badness.groupby(own["row"]).mean().nlargest(count).index
            facts = self._outcomes.parts[own["run"].iloc[0], task, own["split"].iloc[0]].facts
            origin = str(facts["store"]), str(facts["fingerprint"])
            if samples := data.examples(*origin, [int(row) for row in worst]):
                found[task] = samples
        return found
