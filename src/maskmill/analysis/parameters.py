"""Read what people type in a notebook's parameters cell: studies, names and rates.

A wrong value raises an InputError of one line, which lists the right values.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from maskmill.analysis import paper
from maskmill.analysis.measures import headline
from maskmill.analysis.plots.style import use_labels, use_style
from maskmill.analysis.scores import caveats, describe, load_scores, study_of
from maskmill.errors import InputError, suggest

SCORES_FILE = "scores.csv"
DATA_FILE = "data.json"
# Each of these files stands for the study in whose folder it lies.
_STUDY_FILES = (
    SCORES_FILE,
    DATA_FILE,
    "study.json",
    "facts.json",
    "outcomes.parquet",
    "report.html",
)
# A notebook's default may name this study before anyone has run it.
_DEMO = "demo"
# What a notebook is given unless someone chooses. A study need not have these values.
_DEFAULTS = {"focus": "uniform", "low": paper.LOW, "high": paper.HIGH}


def parse_names(value: object) -> list[str]:
    """Return a list of names, given None, one name, "a, b" or a list."""
    if value is None:
        return []
    if isinstance(value, str):
        items: Iterable[object] = value.split(",")
    elif isinstance(value, Iterable):
        items = value
    else:
        items = [value]
    names = (str(item).strip() for item in items)
    return list(dict.fromkeys(name for name in names if name))


def _spelling(name: str) -> str:
    """Return one spelling for "Whole Word" and "whole-word", or for "Image R@1" and "image_r1"."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold()).replace("@", "")


def _match(typed: str, valid: list[str], parameter: str, labels: Mapping[str, str]) -> str | None:
    """Return the valid name that `typed` spells, or else the one whose label it spells."""
    if typed in valid:
        return typed
    spelling = _spelling(typed)
    matches = [name for name in valid if _spelling(name) == spelling]
    if not matches:
        matches = [name for name in valid if _spelling(labels.get(name, name)) == spelling]
    if len(matches) > 1:
        raise InputError(f"{parameter}: {typed!r} could be {' or '.join(matches)}. Write one.")
    return matches[0] if matches else None


def _typed_names(value: object, valid: list[str]) -> list[str]:
    """Split `value` into names, unless it is one valid name that has a comma in it."""
    return [value] if isinstance(value, str) and value in valid else parse_names(value)


def _one_name(value: object, valid: list[str], parameter: str) -> str:
    typed = _typed_names(value, valid)
    if len(typed) != 1:
        raise InputError(f"{parameter} takes one name, not {value!r}. Valid: {', '.join(valid)}.")
    return typed[0]


def _unknown(typed: str, valid: list[str], parameter: str) -> InputError:
    return InputError(f"{parameter}: there is no {typed!r}. {suggest(typed, valid)}")


def parse_choice(value: object, valid: Iterable[str], parameter: str) -> str:
    """Return the one of the `valid` names that `value` spells, in any letter case."""
    names = list(valid)
    typed = _one_name(value, names, parameter)
    name = _match(typed, names, parameter, {})
    if name is None:
        raise _unknown(typed, names, parameter)
    return name


def parse_rate(value: object, parameter: str = "rate") -> float:
    """Return a rate from 0 to 1, given 60, "60%", "0.6" or 0.6.

    A bare number up to 1 is a share, so 1 means 100%. From 2 to 100 it is a percentage.
    """
    text = str(value).strip()
    has_percent_sign = text.endswith("%")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise InputError(f'{parameter}: {value!r} is not a rate. Write one as 0.6, 60 or "60%".')
    if has_percent_sign and 0 < number < 1:
        raise InputError(
            f"{parameter}: {value!r} is ambiguous. Write {number:g} for {100 * number:g}%, or "
            f"{number / 100:g} for {number:g}%."
        )
    if not has_percent_sign and 1 < number < 2:
        raise InputError(
            f'{parameter}: {value!r} is ambiguous. Write "{number:g}%" for that percentage, or a '
            "share from 0 to 1."
        )
    if has_percent_sign or number > 1:
        return round(number / 100, 12)
    return number


def _workspace() -> Path:
    """Return the folder that holds results/, as seen from where a notebook may run.

    That is the workspace itself, its notebooks/, or results/STUDY/notebooks.
    """
    for folder in (Path(), Path(".."), Path("../../..")):
        if (folder / "results").is_dir():
            return folder
    return Path()


def _study_folders() -> dict[str, list[Path]]:
    """Map each study's name to its folders, with the user's own results before the reference.

    A study goes by the name of its folder, and by the name in its study.json.
    """
    results = _workspace() / "results"
    folders = [
        folder
        for folder in (*sorted(results.glob("*")), *sorted(results.glob("reference/*")))
        if (folder / SCORES_FILE).is_file() or (folder / DATA_FILE).is_file()
    ]
    by_name: dict[str, list[Path]] = {}
    for folder in folders:
        by_name.setdefault(folder.name, []).append(folder)
    for folder in folders:
        name = study_of(folder / SCORES_FILE).get("name", folder.name)
        if name != folder.name:
            by_name.setdefault(name, []).append(folder)
    return by_name


def _file_at(path: Path, filename: str) -> Path:
    """Return the study's `filename`, given the study's folder or one of its files."""
    if path.name in _STUDY_FILES:
        return path.with_name(filename)
    if path.is_file() or (path.suffix == Path(filename).suffix and not path.is_dir()):
        return path
    return path / filename


def _find_file(study: object, filename: str, parameter: str, missing_ok: bool) -> Path:
    if isinstance(study, list | tuple) and len(study) == 1:
        study = study[0]
    folders: dict[str, list[Path]] = {}
    if isinstance(study, str | Path) and str(study).strip():
        path = Path(str(study).strip()).expanduser()
        paths = [path] if ".." in path.parts else [path, _workspace() / path]
        candidates = [_file_at(each, filename) for each in paths]
        for candidate in candidates:
            if candidate.is_file():
                return candidate
        folders = _study_folders()
        is_name = len(path.parts) == 1
        name = _match(candidates[0].parent.name, list(folders), parameter, {})
        if is_name and name:
            candidates = [folder / filename for folder in folders[name]]
            for candidate in candidates:
                if candidate.is_file():
                    return candidate
        if missing_ok:
            folder = candidates[0].parent
            is_demo = _spelling(folder.name) == _DEMO
            if name or is_demo or (path.name != str(path) and folder.is_dir()):
                return candidates[0]
    folders = folders or _study_folders()
    valid = [
        name
        for name, places in folders.items()
        if missing_ok or any((folder / filename).is_file() for folder in places)
    ]
    raise InputError(
        f"{parameter}: no {filename} was found for {str(study)!r}. Give the name, folder or file "
        f"of a study that has been run. {suggest(study, sorted(valid))}"
    )


def find_scores(study: object, parameter: str = "scores_path", missing_ok: bool = False) -> Path:
    """Return the path of a study's scores, given its name, its folder or one of its files.

    A name is looked up in results/ and then in results/reference/. With `missing_ok`, a known
    study that has no scores yet gives a path that does not exist.
    """
    return _find_file(study, SCORES_FILE, parameter, missing_ok)


def find_data(study: object, parameter: str = "data_path") -> Path:
    """Return the path of a study's data.json, given what `find_scores` takes.

    For a known study whose data is not prepared, the path does not exist.
    """
    path = _find_file(study, DATA_FILE, parameter, missing_ok=True)
    if not path.is_file():
        # A copy of the results, such as the reference, uses the data of the study that made it.
        name = study_of(path).get("name")
        if name and (_workspace() / "results" / name / DATA_FILE).is_file():
            return _workspace() / "results" / name / DATA_FILE
    return path


@dataclass(frozen=True)
class Selection:
    """The strategies, tasks, splits and metrics that a notebook is to show."""

    names: dict[str, list[str]]  # by column; a column that is left out keeps all its values

    def of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the chosen rows. Published rows have no split of ours, so any split keeps them."""
        for column, names in self.names.items():
            if column in rows:
                kept = [*names, paper.SPLIT] if column == "split" else names
                rows = rows[rows[column].isin(kept)]
        return rows

    def headline(self, rows: pd.DataFrame, main: bool = True) -> pd.DataFrame:
        """Return the chosen rows: of the chosen metrics, or else of those that `headline` keeps."""
        rows = self.of(rows)
        return rows if "metric" in self.names else headline(rows, main)


def _choose(
    rows: pd.DataFrame,
    values: tuple[object, object, object, object],
    labels: Mapping[str, str],
    lacking: list[str] | None,
) -> Selection:
    """Check each parameter against the rows that the parameters before it leave.

    An unknown name is an error, unless `lacking` is a list. Then a sentence is added to that.
    """
    parameters = {"strategy": "strategies", "task": "tasks", "split": "splits", "metric": "metrics"}
    chosen: dict[str, list[str]] = {}
    for (column, parameter), value in zip(parameters.items(), values, strict=True):
        if column not in rows:
            continue
        valid = list(Selection(chosen).of(rows)[column].unique())
        for typed in _typed_names(value, valid):
            name = _match(typed, valid, parameter, labels)
            if name is None:
                if lacking is None:
                    raise _unknown(typed, valid, parameter)
                lacking.append(_lacks(column, typed, valid))
            chosen.setdefault(column, []).append(name or typed)
    return Selection(chosen)


def _lacks(what: str, value: str, valid: list[str]) -> str:
    return f"No run has the {what} {value} (this study has {', '.join(valid) or 'none'})."


def choose(
    rows: pd.DataFrame,
    strategies: object = None,
    tasks: object = None,
    splits: object = None,
    metrics: object = None,
) -> Selection:
    """Check names against any table, such as a published one. None chooses all of a kind."""
    return _choose(rows, (strategies, tasks, splits, metrics), {}, lacking=None)


class NotebookStudy:
    """The study that a notebook shows. Its methods check the notebook's other parameters.

    A strategy or rate that no run has is an error if someone typed it. It is let through if it is
    a default or the study's own setting, and so is any name or rate in a report's notebook: the
    report must build even when runs are missing. `why_empty` then names the value.
    """

    def __init__(self, scores_path: Path) -> None:
        self.scores_path = scores_path
        self.scores = load_scores(scores_path)
        self.manifest: dict[str, Any] = study_of(scores_path)  # its study.json, or empty
        self.caveats = caveats(scores_path)
        self._labels = self.manifest.get("labels", {})
        self._lacking: list[str] = []
        # The workflow and `maskmill analyze` run each notebook in notebooks/ beside the scores.
        self._is_in_report = Path.cwd() == (scores_path.parent / "notebooks").resolve()

    def _may_lack(self, value: object, *settings: str) -> bool:
        own = self.manifest.get("analysis", {})
        return self._is_in_report or any(value in (_DEFAULTS[s], own.get(s)) for s in settings)

    def _note(self, sentence: str) -> None:
        if sentence not in self._lacking:
            self._lacking.append(sentence)
            print(sentence)

    def strategy(self, value: object, parameter: str = "focus") -> str:
        """Return the one strategy that `value` names, as the scores spell it."""
        valid = list(self.scores["strategy"].unique())
        typed = _one_name(value, valid, parameter)
        name = _match(typed, valid, parameter, self._labels)
        if name is not None:
            return name
        if not self._may_lack(typed, "focus"):
            raise _unknown(typed, valid, parameter)
        self._note(_lacks("strategy", typed, valid))
        return typed

    def rate(self, value: object, parameter: str = "rate") -> float:
        """Return the rate that `value` names, from 0 to 1."""
        rate = parse_rate(value, parameter)
        rates = sorted(self.scores["rate"].dropna().unique().tolist())
        for each in rates:
            if math.isclose(each, rate, abs_tol=1e-9):
                return each
        typed = f"{100 * rate:g}%"
        valid = [f"{100 * each:g}%" for each in rates]
        if not self._may_lack(rate, "low", "high"):
            listed = ", ".join(valid) or "none"
            raise InputError(f"{parameter}: no run has the rate {typed}. Valid: {listed}.")
        self._note(_lacks("rate", typed, valid))
        return rate

    def rates(self, low: object, high: object) -> tuple[float, float]:
        """Return the rates that the parameters `low` and `high` name."""
        return self.rate(low, "low"), self.rate(high, "high")

    def choose(
        self,
        strategies: object = None,
        tasks: object = None,
        splits: object = None,
        metrics: object = None,
    ) -> Selection:
        """Check names against the scores. None chooses all of a kind."""
        lacking: list[str] | None = [] if self._is_in_report else None
        values = (strategies, tasks, splits, metrics)
        selection = _choose(self.scores, values, self._labels, lacking)
        for sentence in lacking or ():
            self._note(sentence)
        return selection

    def why_empty(self, reason: str) -> str:
        """Return `reason`, followed by a sentence for each parameter value that no run has."""
        return " ".join([reason, *self._lacking])


def open_study(study: object, parameter: str = "scores_path") -> NotebookStudy:
    """Find and load a study, adopt its labels and colours for all figures, and describe it."""
    opened = NotebookStudy(find_scores(study, parameter))
    use_labels(opened.scores_path)
    use_style(opened.scores["strategy"])
    print(describe(opened.scores_path))
    return opened
