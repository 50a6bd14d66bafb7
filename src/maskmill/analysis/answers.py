"""The answers that a study's runs give: to the user's own questions, and then to the paper's."""

from dataclasses import replace
from html import escape
from pathlib import Path

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.breakdown import breakdown, describe_breakdown
from maskmill.analysis.claims.findings import paper_findings
from maskmill.analysis.claims.looks import stored_answer
from maskmill.analysis.claims.own import arm_contrasts, arm_question, own_questions
from maskmill.analysis.claims.verdicts import CONTRADICTED, NOT_TESTABLE, SUPPORTED, Row, judge
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.plots.style import strategy_label, task_label
from maskmill.analysis.scores import settings_of
from maskmill.planning.hindsight import was_seen
from maskmill.study.arm_kinds import masking_strategies

_MAX_BREAKDOWNS = 3  # No more arms fit on the report's first screen.
_NUMBERS = ("estimate", "low", "high")
_ARM_VERDICTS = {SUPPORTED: "better", CONTRADICTED: "worse"}


class Answers:
    """The verdicts on all of a study's questions. A setting of None is the study's own.

    Each list has one dict per question, with the keys `id`, `family`, `verdict`, `estimate`,
    `low`, `high`, `p` (corrected within the family), `exploratory`, `sentence`, `confounds` and
    `notes`. In a study with looks, a claim's answer is that of its newest look.

    claims, contrasts: those in the study's `analysis`. A contrast is an estimate with no verdict.
    arms: each of the user's arms against its reference, on each task. A study with claims of its
        own has planned its tests, so these are then estimates too.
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
        analysis = measured.study.get("analysis", {})
        rounds = measured.study.get("rounds", {})
        claims = own_questions(measured, "claims", settings["margin"])
        has_plan = not all(claim.details["optional"] for claim in claims)
        contrasts = list(arm_contrasts(measured, settings["focus"]))
        findings = paper_findings(measured, **settings)
        self._has_looks = bool(analysis.get("looks"))
        if self._has_looks:  # The scores have chosen the seeds, which only the looks allow for.
            findings = [replace(each, family="", holds=each.details["title"]) for each in findings]
        kinds = [
            [] if self._has_looks else claims,
            own_questions(measured, "contrasts", settings["margin"]),
            [arm_question(measured, contrast, not has_plan) for contrast in contrasts],
            findings,
        ]
        asked = [question for kind in kinds for question in kind]
        exploratory = list(analysis.get("exploratory", ()))
        seen = measured.study.get("scored_before", {})
        for claim in claims:
            if claim.result and was_seen(claim.result.compared, seen.get(claim.id, ())):
                exploratory.append(claim.id)
        if rounds.get("looked"):  # The study had looks, and has dropped them.
            exploratory += [question.id for question in asked if question.family]
        answers = iter(judge(asked, exploratory))
        self.claims, self.contrasts, self.arms, self.findings = (
            [next(answers) for _ in kind] for kind in kinds
        )
        for name in (claim.id for claim in claims if self._has_looks):
            self.claims.append(stored_answer(measured, name, name in exploratory))
        self._headline = analysis.get("headline", [])
        strategies = masking_strategies([*measured.runs["strategy"], *measured.diverged])
        rates = set(measured.runs["rate"][measured.runs["strategy"].isin(strategies)])
        # A finding that cannot be tested is reported only if the study seems to be after it.
        self._expected = {"F1"} if len(rates) > 1 else set()
        if set(paper.STRATEGIES) <= set(strategies):
            self._expected = {"F1", "F2", "F3"}
        self.breakdowns: dict[str, pd.DataFrame] = {}
        for row, contrast in zip(self.arms, contrasts, strict=True):
            if _is_tested(row) and len(self.breakdowns) < _MAX_BREAKDOWNS:
                self.breakdowns[contrast.id] = breakdown(measured, contrast)
                row["where"] = describe_breakdown(self.breakdowns[contrast.id])

    def __repr__(self) -> str:
        return "\n".join(self.sentences(self.leading))

    @property
    def rows(self) -> list[Row]:
        """All the answers. A finding of the paper is left out if the study is not about it."""
        expected = {*self._expected, *self._headline}
        findings = [row for row in self.findings if _is_tested(row) or row["id"] in expected]
        return [*self.claims, *self.contrasts, *self.arms, *findings]

    @property
    def leading(self) -> list[Row]:
        """The answers on the report's first screen: the user's own, or else the paper's.

        A study's `analysis.headline` overrides that choice.
        """
        by_id = {row["id"]: row for row in self.rows}
        if chosen := [by_id[name] for name in self._headline if name in by_id]:
            return chosen
        arms = [row for row in self.arms if row["id"] in self.breakdowns and not self._has_looks]
        own = [*(row for row in self.claims if not row["optional"]), *self.contrasts, *arms]
        findings = list(filter(_is_tested, self.findings))
        return own or findings or list(filter(_is_tested, self.rows))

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

    @staticmethod
    def _stated(row: Row) -> tuple[str, str]:
        """Return an answer's heading, such as "F1, supported.", and the sentences that follow."""
        verdict = _shown_verdict(row)
        head = verdict.capitalize() if "arm" in row else f"{row['id']}, {verdict}"
        if row["exploratory"] and verdict == SUPPORTED:
            head += " after the fact"
        return f"{head}.", " ".join(filter(None, (row["sentence"], row.get("where"))))

    def sentences(self, rows: list[Row]) -> list[str]:
        """Return one plain text for each row."""
        return [" ".join(self._stated(row)) for row in rows]

    def html(self, rows: list[Row]) -> str:
        """Return an HTML list with one item for each row."""
        stated = map(self._stated, rows)
        items = [f"<li><b>{escape(head)}</b> {escape(text)}</li>" for head, text in stated]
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
                points += groups.assign(series=series, main=False, arm=row["arm"]).to_dict(
                    "records"
                )  # type: ignore[arg-type]
                continue
            name = ": ".join(filter(None, (row["id"], row.get("title"))))
            points.append(row | {"name": name, "series": "", "main": True})
            for name, of_task in _task_estimates(row):
                points.append(of_task | {"name": name, "series": "", "main": False})
        table = pd.DataFrame(points, columns=["name", "series", "main", "arm", *_NUMBERS])
        return table.astype(dict.fromkeys(_NUMBERS, float))

    def looks(self) -> pd.DataFrame:
        """Return a row for each claim and each look that it has had. `level` is its interval's."""
        looks = [
            look | {"claim": row["id"]} for row in self.claims for look in row.get("looks", ())
        ]
        table = pd.DataFrame(looks, columns=["claim", "seeds", *_NUMBERS, "level", "p", "verdict"])
        return table.astype(dict.fromkeys(_NUMBERS, float))

    def table(self) -> pd.DataFrame:
        """Return a row for each question, and beneath a finding one for each of its tasks."""
        lines = []
        for row in self.rows:
            limits = [row["scope"], *row["confounds"], "chosen after the fact" * row["exploratory"]]
            if row.get("looks"):
                limits.append(
                    f"{100 * row['level']:.3g}% interval at {row['looks'][-1]['seeds']} seeds"
                )
            line = {"question": self.name(row), "verdict": _shown_verdict(row), "p": row["p"]}
            line |= {"family": row["family"], "limits": "; ".join(filter(None, limits))}
            lines.append(line | {key: row[key] for key in _NUMBERS})
            for name, of_task in _task_estimates(row):
                lines.append({"question": name} | {key: of_task[key] for key in _NUMBERS})
        columns = ["question", *_NUMBERS, "p", "verdict", "family", "limits"]
        table = pd.DataFrame(lines, columns=columns)
        return table.astype(dict.fromkeys([*_NUMBERS, "p"], float))


def _task_estimates(row: Row) -> list[tuple[str, Row]]:
    """Return a finding's estimate on each task, with its name. One task alone gives none."""
    if len(row["tasks"]) < 2:
        return []
    return [
        (f"{row['id']} on {task_label(of_task['task'])} ({of_task['split']})", of_task)
        for of_task in row["tasks"]
    ]


def _shown_verdict(row: Row) -> str:
    """Return the verdict as it is shown. An arm claims nothing that could be refuted."""
    verdict: str = row["verdict"]
    return _ARM_VERDICTS.get(verdict, verdict) if "arm" in row else verdict


def _is_tested(row: Row) -> bool:
    return row["verdict"] != NOT_TESTABLE
