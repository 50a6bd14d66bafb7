"""Error analysis: each arm's scores in groups of queries, and the queries that it gets wrong."""

from pathlib import Path

import pandas as pd

from maskmill.analysis.datasets import Sample, StudyData
from maskmill.analysis.groups import query_groups
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.parameters.paths import find_scores
from maskmill.analysis.statistics.matching import weighted, with_all_columns
from maskmill.analysis.statistics.pooling import NO_NUMBER, by_run, pool

_COLUMNS = ["task", "split", "strategy", "rate", "by", "group", "detail", "queries"]
_COLUMNS += ["score", "low", "high", "noise", "baseline"]


class Errors:
    """The outcomes of each arm on the text queries, at `rate` or at the arm's nearest rate."""

    def __init__(self, scores_path: str | Path, rate: float = 0.6) -> None:
        scores_path = find_scores(scores_path)
        measured = Measurements.read(scores_path)
        self._outcomes = measured.outcomes or StudyOutcomes(scores_path)
        self._has_record = measured.study.get("has_record", False)
        self.lacking = self._outcomes.lacking()  # the runs that have no outcomes
        self._by_task: dict[str, pd.DataFrame] = {}
        for task, split in measured.tasks(set(measured.runs["strategy"])).items():
            # The queries of a text recall are images, which have no words to group by.
            names = measured.of_task(task, split)["metric"]
            table = self._outcomes.table([task], {name for name in names if "text_r" not in name})
            if table.empty:
                continue
            table = with_all_columns(table[table["split"] == split])
            # Of two rates that are equally near, the higher one is taken.
            distance = (table["rate"] - rate).abs() - 1e-9 * table["rate"]
            nearest = distance.groupby(table["strategy"], observed=True).transform("min")
            self._by_task[task] = table[distance == nearest]

    def scores(self) -> pd.DataFrame:
        """Return a row for each task, arm and group, with the `score` and its 95% interval.

        `baseline` is what the group's queries get without the image. Retrieval has none.
        """
        rows = []
        for task, table in self._by_task.items():
            for group in query_groups(table):
                inside = table[group.contains(table)]
                queries = inside["query"].nunique()
                group_values = (group.by, group.name, group.detail, queries)
                baseline = inside["baseline"].mean() if "baseline" in inside else None
                by_config = by_run(inside).groupby(["split", "strategy", "rate"], sort=False)
                for config, runs in by_config:
                    score = pool(weighted(runs, 1, "arm"), paired=True)
                    score_values = (score.value, *score.interval(), score.noise, baseline)
                    rows.append((task, *config, *group_values, *score_values))
        found = pd.DataFrame(rows, columns=_COLUMNS).astype({"baseline": float})
        return found.assign(rate=found["rate"].mask(found["rate"] == NO_NUMBER))

    def examples(
        self, data_path: str | Path, strategy: str, count: int = 4
    ) -> dict[str, list[Sample]]:
        """Return, by task, the texts on which `strategy` does worst, with their images.

        The result is empty without the prepared data. It is also empty for a study with a record,
        whose results are committed and must not include the data set's images.
        """
        if self._has_record:
            return {}
        data = StudyData(data_path)
        examples = {}
        for task, table in self._by_task.items():
            rows = table[table["strategy"] == strategy]
            if rows.empty:
                continue
            error = rows["rank"] if "rank" in rows else -rows["value"]
            worst = [int(row) for row in error.groupby(rows["row"]).mean().nlargest(count).index]
            facts = self._outcomes.parts[rows["run"].iloc[0], task, rows["split"].iloc[0]].facts
            if samples := data.examples(str(facts["store"]), str(facts["fingerprint"]), worst):
                examples[task] = samples
        return examples
