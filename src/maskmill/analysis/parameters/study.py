"""Open the study that a notebook shows, and check the other parameters against its runs."""

import math
from pathlib import Path
from typing import Any

from maskmill.analysis.outcomes import StudyOutcomes
from maskmill.analysis.parameters.paths import find_scores
from maskmill.analysis.parameters.selection import Selection, choose
from maskmill.analysis.parameters.values import (
    match_name,
    parse_rate,
    single_name,
    unknown_name_error,
)
from maskmill.analysis.plots.style import strategy_label, use_labels, use_style
from maskmill.analysis.scores import (
    DEFAULT_SETTINGS,
    caveats,
    describe,
    pressing,
    settings_of,
    study_of,
)
from maskmill.core.errors import InputError


class NotebookStudy:
    """The study that a notebook shows. Its methods check the notebook's other parameters.

    `scores` is its scores.csv, with two columns from which errors get the noise of the images.

    A strategy or rate that no run has is an error, with three exceptions: a notebook's default,
    the study's own setting, and any value in a report's notebook, because the report must build
    even when runs are missing. In those cases `why_empty` names the value.
    """

    def __init__(self, scores_path: Path) -> None:
        self.scores_path = scores_path
        self.scores = StudyOutcomes(scores_path).scores_with_images()
        self.manifest: dict[str, Any] = study_of(scores_path)  # its study.json, or empty
        self.caveats: list[str] = self.manifest.get("caveats", [])  # for a table's caption
        self.warnings = pressing(self.caveats)  # those that a figure must carry too
        shown = {name: strategy_label(name) for name in self.scores["strategy"].unique()}
        self._labels = shown | self.manifest.get("labels", {})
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
        typed = single_name(value, valid, parameter)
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
        study_rates = sorted(self.scores["rate"].dropna().unique().tolist())
        for study_rate in study_rates:
            if math.isclose(study_rate, rate, abs_tol=1e-9):
                return study_rate
        typed = f"{100 * rate:g}%"
        valid = [f"{100 * study_rate:g}%" for study_rate in study_rates]
        if not self._may_be_missing(rate, "low", "high"):
            listed = ", ".join(valid) or "none"
            raise InputError(f"{parameter}: no run has the rate {typed}. Valid: {listed}.")
        self._note_missing("rate", typed, valid)
        return rate

    def rates(self, low: object, high: object) -> tuple[float, float]:
        """Return the rates that the parameters `low` and `high` name."""
        low_rate = self.rate(low, "low")
        high_rate = self.rate(high, "high")
        if low_rate == high_rate and not self._is_in_report:
            raise InputError(f"low and high are both {100 * low_rate:g}%. Give two rates.")
        return low_rate, high_rate

    def margin(self, value: object) -> float:
        """Return `value`, or for None the study's own margin, which is 0.5 by default."""
        try:
            return float(str(settings_of(self.manifest, margin=value)["margin"]))
        except ValueError:
            raise InputError(f"margin: {value!r} is not a number. Give points, as 0.5.") from None

    def choose(
        self,
        strategies: object = None,
        tasks: object = None,
        splits: object = None,
        metrics: object = None,
    ) -> Selection:
        """Check names against the scores. None chooses all of a kind."""
        given = (strategies, tasks, splits, metrics)
        on_unknown = self._note_missing if self._is_in_report else None
        return choose(self.scores, *given, labels=self._labels, on_unknown=on_unknown)

    def why_empty(self, reason: str) -> str:
        """Return `reason`, followed by a sentence for each parameter value that no run has."""
        return " ".join([reason, *self._missing_notes])


def open_study(study: object, parameter: str = "scores_path") -> NotebookStudy:
    """Find and load a study, use its labels and colours in all figures, and print its summary."""
    path = find_scores(study, parameter)
    use_labels(path)
    opened = NotebookStudy(path)
    use_style(opened.scores["strategy"])
    title = opened.manifest.get("title", path.name)
    print(title, describe(opened.scores, opened.manifest), *caveats(path), sep="\n")
    return opened
