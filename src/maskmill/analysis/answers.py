"""The answers that a study's runs give: to the user's own questions, and then to the paper's."""

from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis.arms import masking_strategies
from maskmill.analysis.breakdown import breakdown, describe_breakdown
from maskmill.analysis.claims.findings import paper_findings
from maskmill.analysis.claims.own import arm_contrasts, judge_arms, judge_own
from maskmill.analysis.claims.verdicts import CONTRADICTED, NOT_TESTABLE, SUPPORTED
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import strategy_label, task_label
from maskmill.analysis.scores import settings_of

_MAX_BREAKDOWNS = 3  # No more arms fit on the report's first screen.
_NUMBERS = ("estimate", "low", "high")
Row = dict[str, Any]


class Answers:
    """The verdicts on all of a study's questions. A setting of None is the study's own.

    Each list has one dict per question, with the keys `id`, `verdict`, `estimate`, `low`, `high`,
    `p` (corrected), `sentence` and `notes`.

    claims, contrasts: those in the study's `analysis`.
    arms: each of the user's arms against its reference, on each task.
    findings: the masking paper's F1 to F3, with each task's own estimate under `tasks`.
    breakdowns: by the id of the first few `arms`, the same difference in groups of queries.
    """

    def __init__(
        self,
        scores_path: str | Path,
        low: float | None = None,
        high: float | None = None,
        focus: str | None = None,
        margin: float | None = None,
        paired: bool | None = None,
    ) -> None:
        measured = Measurements.read(scores_path, paired)
        settings = settings_of(measured.study, low=low, high=high, focus=focus, margin=margin)
        contrasts = list(arm_contrasts(measured, settings["focus"]))
        self.claims = judge_own(measured, "claims", settings["margin"])
        self.contrasts = judge_own(measured, "contrasts", settings["margin"])
        self.arms = judge_arms(measured, contrasts)
        self.findings = paper_findings(measured, **settings)
        self._headline = measured.study.get("analysis", {}).get("headline", [])
        self._has_masking = bool(masking_strategies(measured.runs["strategy"]))
        self.breakdowns: dict[str, pd.DataFrame] = {}
        for row, contrast in zip(self.arms, contrasts, strict=True):
            if _is_tested(row) and len(self.breakdowns) < _MAX_BREAKDOWNS:
                self.breakdowns[contrast.id] = breakdown(measured, contrast)
                row["where"] = describe_breakdown(self.breakdowns[contrast.id])

    @property
    def rows(self) -> list[Row]:
        """All the answers. The paper's findings are left out if there is no masking strategy."""
        findings = self.findings if self._has_masking else []
        return [*self.claims, *self.contrasts, *self.arms, *findings]

    @property
    def leading(self) -> list[Row]:
        """The answers on the report's first screen: the user's own, or else the paper's.

        A study's `analysis.headline` overrides that choice.
        """
        by_id = {row["id"]: row for row in self.rows}
        if chosen := [by_id[name] for name in self._headline if name in by_id]:
            return chosen
        arms = [row for row in self.arms if row["id"] in self.breakdowns]
        own = [*self.claims, *self.contrasts, *arms]
        return own or [row for row in self.rows if _is_tested(row)]

    @property
    def others(self) -> list[Row]:
        """The answers that are not `leading`."""
        return [row for row in self.rows if row not in self.leading]

    def notes(self, rows: list[Row] | None = None) -> list[str]:
        """Return notes on what the intervals cover and leave out.

        A note that applies to only some of the rows starts with their names.
        """
        tested = [row for row in (self.rows if rows is None else rows) if _is_tested(row)]
        names_by_note: dict[str, list[str]] = {}
        for row in tested:
            for note in row["notes"]:
                names_by_note.setdefault(note, []).append(self.name(row))
        return [
            note if len(names) == len(tested) else f"{', '.join(names)}: {note}"
            for note, names in names_by_note.items()
        ]

    @staticmethod
    def name(row: Row) -> str:
        """Return the name under which a question is shown."""
        if "arm" not in row:
            return row["id"]
        return f"{strategy_label(row['arm'])} on {task_label(row['task'])}"

    def _shown_verdict(self, row: Row) -> str:
        """Return the verdict as it is shown. An arm or a contrast claims nothing to be refuted."""
        words = {}
        if "arm" in row:
            words = {SUPPORTED: "better", CONTRADICTED: "worse"}
        elif row in self.contrasts:
            words = {SUPPORTED: "higher", CONTRADICTED: "lower"}
        verdict: str = row["verdict"]
        return words.get(verdict, verdict)

    def html(self, rows: list[Row]) -> str:
        """Return an HTML list with one item for each row."""
        items = []
        for row in rows:
            verdict = self._shown_verdict(row)
            head = verdict.capitalize() if "arm" in row else f"{row['id']}, {verdict}"
            if row["exploratory"] and verdict == SUPPORTED:
                head += " after the fact"
            text = " ".join(filter(None, (row["sentence"], row.get("where"))))
            items.append(f"<li><b>{escape(head)}.</b> {escape(text)}</li>")
        return f'<ul class="answers">{"".join(items)}</ul>'

    def points(self) -> pd.DataFrame:
        """Return the main figure's estimates, each with its row's `name` and its `series`.

        The `main` ones answer the `leading` questions. Beneath them are their groups or tasks.
        """
        points = []
        for row in filter(_is_tested, self.leading):
            if "arm" in row:
                series = f"{self.name(row)}, minus {strategy_label(row['reference'])}"
                points.append(row | {"name": "all queries", "series": series, "main": True})
                groups = self.breakdowns[row["id"]].rename(columns={"group": "name"})
                points += groups.assign(series=series, main=False).to_dict("records")  # type: ignore[arg-type]
                continue
            name = ": ".join(filter(None, (row["id"], row.get("title"))))
            points.append(row | {"name": name, "series": "", "main": True})
            for name, of_task in _task_estimates(row):
                points.append(of_task | {"name": name, "series": "", "main": False})
        table = pd.DataFrame(points, columns=["name", "series", "main", "estimate", "low", "high"])
        return table.astype(dict.fromkeys(_NUMBERS, float))

    def table(self) -> pd.DataFrame:
        """Return a row for each question, and beneath a finding one for each of its tasks."""
        lines = []
        for row in self.rows:
            limits = [row["scope"], "chosen after the fact" if row["exploratory"] else ""]
            line = {"question": self.name(row), "verdict": self._shown_verdict(row), "p": row["p"]}
            line["limits"] = "; ".join(filter(None, limits))
            lines.append(line | {key: row[key] for key in _NUMBERS})
            for name, of_task in _task_estimates(row):
                lines.append({"question": name} | {key: of_task[key] for key in _NUMBERS})
        table = pd.DataFrame(lines, columns=["question", *_NUMBERS, "p", "verdict", "limits"])
        return table.astype(dict.fromkeys([*_NUMBERS, "p"], float))


def _task_estimates(row: Row) -> list[tuple[str, Row]]:
    """Return a finding's estimate on each task, with its name. One task alone gives none."""
    if len(row["tasks"]) < 2:
        return []
    return [
        (f"{row['id']} on {task_label(of_task['task'])} ({of_task['split']})", of_task)
        for of_task in row["tasks"]
    ]


def _is_tested(row: Row) -> bool:
    return row["verdict"] != NOT_TESTABLE
