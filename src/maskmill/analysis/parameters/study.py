"""Open the study that a notebook shows, and check the other parameters against its runs."""

import math
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.parameters.paths import find_scores
from maskmill.analysis.parameters.selection import Selection, choose
from maskmill.analysis.parameters.values import (
    match_name,
    parse_names,
    parse_number,
    parse_rate,
    single_name,
    unknown_name_error,
)
from maskmill.analysis.plots.style import (
    metric_label,
    strategy_label,
    task_label,
    use_labels,
    use_style,
)
from maskmill.analysis.scores import (
    DEFAULT_SETTINGS,
    caveats,
    describe,
    listed_runs,
    pressing,
    settings_of,
    study_of,
)
from maskmill.core.errors import InputError


def _percentages(rows: pd.DataFrame) -> list[str]:
    return [f"{100 * rate:g}%" for rate in sorted(rows["rate"].dropna().unique())]


def _rate_among(rows: pd.DataFrame, value: object, parameter: str) -> float:
    """Return the rate of these rows that `value` names."""
    rate = parse_rate(value, parameter)
    for known in rows["rate"].dropna().unique().tolist():
        if math.isclose(known, rate, abs_tol=1e-9):
            return float(known)
    valid = ", ".join(_percentages(rows)) or "none"
    raise InputError(f"{parameter}: no chosen run has the rate {100 * rate:g}%. Valid: {valid}.")


class NotebookStudy:
    """The study that a notebook shows. Its methods check the notebook's other parameters.

    `scores` is its scores.csv, with two columns from which errors get the noise of the images.

    A strategy or rate that no run has is an error, with three exceptions: a notebook's default,
    the study's own setting, and any value in a report's notebook, because the report must build
    even when runs are missing. In those cases `why_empty` names the value.
    """

    def __init__(self, scores_path: Path) -> None:
        self.scores_path = scores_path
        self.manifest: dict[str, Any] = study_of(scores_path)  # its study.json, or empty
        planned = listed_runs(self.manifest)
        if planned and not scores_path.exists():
            self.scores = pd.DataFrame(planned).astype({"rate": float})
        else:
            self.scores = StudyOutcomes(scores_path).scores_with_images()
        self.caveats = caveats(scores_path)  # for a table's caption
        self.warnings = pressing(self.caveats)  # those that a figure must carry too
        label_of = {"strategy": strategy_label, "task": task_label, "metric": metric_label}
        self._labels = {
            name: label(name)
            for column, label in label_of.items()
            for name in set(self.scores.get(column, ()))
        }
        self._missing_notes: list[str] = []
        # The workflow and `maskmill analyze` run each notebook in notebooks/ beside the scores.
        self._is_in_report = Path.cwd() == (scores_path.parent / "notebooks").resolve()

    def _may_be_missing(self, value: object, *settings: str) -> bool:
        """Return whether `value` is allowed even though no run has it."""
        if self._is_in_report:
            return True
        study_settings = self.manifest.get("analysis", {})
        return any(value in (DEFAULT_SETTINGS[key], study_settings.get(key)) for key in settings)

    def _note_missing(self, column: str, value: str, valid: list[str]) -> None:
        note = f"No run has the {column} {value} (this study has {', '.join(valid) or 'none'})."
        if note not in self._missing_notes:
            self._missing_notes.append(note)
            print(note)

    def strategy(self, value: object, parameter: str = "focus") -> str:
        """Return the one strategy that `value` names, as the scores spell it."""
        valid = list(self.scores["strategy"].unique())
        is_label = isinstance(value, str) and match_name(value, valid, parameter, self._labels)
        typed = str(value) if is_label else single_name(value, valid, parameter)
        name = match_name(typed, valid, parameter, self._labels)
        if name is not None:
            return name
        if not self._may_be_missing(typed, "focus"):
            raise unknown_name_error(typed, valid, parameter)
        self._note_missing("strategy", typed, valid)
        return typed

    def rate(self, value: object, parameter: str = "rate") -> float:
        """Return the rate that `value` names, from 0 to 1."""
        rate = parse_rate(value, parameter)
        try:
            return _rate_among(self.scores, rate, parameter)
        except InputError:
            if not self._may_be_missing(rate, "low", "high"):
                raise
        self._note_missing("rate", f"{100 * rate:g}%", _percentages(self.scores))
        return rate

    def rates(self, low: object, high: object) -> tuple[float, float]:
        """Return the rates that the parameters `low` and `high` name."""
        low_rate = self.rate(low, "low")
        high_rate = self.rate(high, "high")
        if low_rate == high_rate and not self._is_in_report:
            raise InputError(f"low and high are both {100 * low_rate:g}%. Give two rates.")
        return low_rate, high_rate

    def at_rates(self, rows: pd.DataFrame, low: object, high: object) -> pd.DataFrame:
        """Return the rows at `low` and `high`, or all if they lack the study's own two rates."""
        typed = {"low": parse_rate(low, "low"), "high": parse_rate(high, "high")}
        asked = [key for key, rate in typed.items() if not self._may_be_missing(rate, key)]
        for key in asked:
            _rate_among(rows, typed[key], key)
        if not asked and not set(typed.values()) <= set(rows["rate"]):
            return rows
        return rows[rows["rate"].isin(typed.values())]

    def margin(self, value: object) -> float:
        """Return `value`, or for None the study's own margin, which is 0.5 by default."""
        return float(parse_number(settings_of(self.manifest, margin=value)["margin"], "margin"))

    def choose(
        self,
        strategies: object = None,
        tasks: object = None,
        splits: object = None,
        metrics: object = None,
        rates: object = None,
    ) -> Selection:
        """Check names and rates against the scores. None chooses all of a kind."""
        given = (strategies, tasks, splits, metrics)
        on_unknown = self._note_missing if self._is_in_report else None
        chosen = choose(self.scores, *given, labels=self._labels, on_unknown=on_unknown)
        rows = chosen.of(self.scores)
        if typed := parse_names(rates):
            chosen.names["rate"] = [_rate_among(rows, rate, "rates") for rate in typed]
        return chosen

    def why_empty(self, reason: str) -> str:
        """Return `reason`, followed by a sentence for each parameter value that no run has."""
        return " ".join([reason, *self._missing_notes])


def open_study(
    study: object, parameter: str = "scores_path", unfinished: bool = False
) -> NotebookStudy:
    """Find and load a study, use its labels and colours in all figures, and print its summary.

    unfinished: open a study that has no scores yet too. Its `scores` then only list its runs.
    """
    path = find_scores(study, parameter, missing_ok=unfinished)
    use_labels(path)
    opened = NotebookStudy(path)
    use_style(opened.scores["strategy"])
    title = opened.manifest.get("title", path.name)
    print(title, describe(opened.scores, opened.manifest), *caveats(path), sep="\n")
    return opened
