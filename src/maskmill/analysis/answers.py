"""All that a study's runs answer: the user's own questions first, and then the paper's."""

from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.arms import masking_strategies
from maskmill.analysis.breakdown import breakdown, where
from maskmill.analysis.claims.findings import paper_findings
from maskmill.analysis.claims.own import arm_contrasts, judge_arms, judge_own
from maskmill.analysis.claims.verdicts import CONTRADICTED, NOT_TESTABLE, SUPPORTED
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import strategy_label, task_label

_BROKEN_DOWN = 3  # Only so many arms fit on the first screen.
Row = dict[str, Any]


class Answers:
    """Each list has a dict for each question, with its `id`, `verdict`, `estimate`, `low`, `high`,
    corrected `p`, `sentence` and `notes`.

    claims, contrasts: those in the study's `analysis`.
    arms: each of the user's arms against its reference, on each task.
    findings: the masking paper's F1 to F3, with each task's own figure under `tasks`.
    breakdowns: by the id of the first few `arms`, the same difference in groups of queries.
    """

    def __init__(
        self,
        scores_path: str | Path,
        low: float = paper.LOW,
        high: float = paper.HIGH,
        focus: str = "uniform",
        margin: float = 0.5,
        paired: bool | None = None,
    ) -> None:
        measured = Measurements.read(scores_path, paired)
        contrasts = list(arm_contrasts(measured, focus))
        self.claims = judge_own(measured, "claims", margin)
        self.contrasts = judge_own(measured, "contrasts", margin)
        self.arms = judge_arms(measured, contrasts)
        self.findings = paper_findings(measured, low, high, focus, margin)
        self._has_masking = bool(masking_strategies(measured.runs["strategy"]))
        tested = [(row, c) for row, c in zip(self.arms, contrasts, strict=True) if _is_tested(row)]
        self.breakdowns = {c.id: breakdown(measured, c) for _, c in tested[:_BROKEN_DOWN]}
        for row, _ in tested[:_BROKEN_DOWN]:
            row["where"] = where(self.breakdowns[row["id"]])

    @property
    def rows(self) -> list[Row]:
        return [*self.claims, *self.contrasts, *self.arms, *self.findings * self._has_masking]

    @property
    def leading(self) -> list[Row]:
        """What the first screen has: the user's own questions, or else the paper's findings."""
        own = [*self.claims, *self.contrasts, *(r for r in self.arms if r["id"] in self.breakdowns)]
        return own or [row for row in self.rows if _is_tested(row)]

    @property
    def others(self) -> list[Row]:
        return [row for row in self.rows if row not in self.leading]

    def notes(self, rows: list[Row] | None = None) -> list[str]:
        """Return what the intervals cover and leave out. A note of only some rows names them."""
        tested = [row for row in (self.rows if rows is None else rows) if _is_tested(row)]
        owners: dict[str, list[str]] = {}
        for row in tested:
            for note in row["notes"]:
                owners.setdefault(note, []).append(self.name(row))
        return [
            note if len(names) == len(tested) else f"{', '.join(names)}: {note}"
            for note, names in owners.items()
        ]

    @staticmethod
    def name(row: Row) -> str:
        if "arm" not in row:
            return row["id"]
        return f"{strategy_label(row['arm'])} on {task_label(row['task'])}"

    def html(self, rows: list[Row]) -> str:
        """Return a list with one sentence for each row."""
        items = []
        for row in rows:
            verdict = row["verdict"]
            if "arm" in row or row in self.contrasts:  # Nothing was claimed, so nothing is refuted.
                signs = ("better", "worse") if "arm" in row else ("higher", "lower")
                verdict = {SUPPORTED: signs[0], CONTRADICTED: signs[1]}.get(verdict, verdict)
            head = verdict.capitalize() if "arm" in row else f"{row['id']}, {verdict}"
            head += " after the fact" if row["exploratory"] and verdict == SUPPORTED else ""
            said = " ".join(filter(None, (row["sentence"], row.get("where"))))
            items.append(f"<li><b>{escape(head)}.</b> {escape(said)}</li>")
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
            for each in row["tasks"] if len(row["tasks"]) > 1 else ():
                name = f"{row['id']} on {task_label(each['task'])} ({each['split']})"
                points.append(each | {"name": name, "series": "", "main": False})
        table = pd.DataFrame(points, columns=["name", "series", "main", "estimate", "low", "high"])
        return table.astype(dict.fromkeys(("estimate", "low", "high"), float))

    def table(self) -> pd.DataFrame:
        """Return a row for each question, and beneath a finding one for each of its tasks."""
        lines, figures = [], ("estimate", "low", "high")
        for row in self.rows:
            limits = [row["scope"], "chosen after the fact" if row["exploratory"] else ""]
            own = {"question": self.name(row), "verdict": row["verdict"], "p": row["p"]}
            own["limits"] = "; ".join(filter(None, limits))
            lines.append(own | {key: row[key] for key in figures})
            for each in row["tasks"] if len(row["tasks"]) > 1 else ():
                name = f"{row['id']} on {task_label(each['task'])} ({each['split']})"
                lines.append({"question": name} | {key: each[key] for key in figures})
        table = pd.DataFrame(lines, columns=["question", *figures, "p", "verdict", "limits"])
        return table.astype(dict.fromkeys([*figures, "p"], float))


def _is_tested(row: Row) -> bool:
    return row["verdict"] != NOT_TESTABLE
