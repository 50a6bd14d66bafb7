"""rounds.json: the claims, winners and looks of a study. What it holds is never decided again.

Each decision names the runs that it rests on. It stays in the file after an edit of the study, and
holds again if the edit is undone.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, JsonValue, ValidationError

from maskmill.core.errors import InputError
from maskmill.core.files import read_json, write_json
from maskmill.study.analysis import Config

ROUNDS_FILE = "rounds.json"  # in a study's results
Settings = dict[str, JsonValue]  # by dotted key
Scored = tuple[str, float | None, str, str]  # strategy, rate, task, split
_FIX = "restore it. Without it the claims are judged again, and marked as exploratory"


class Trial(BaseModel):
    """One combination of a search, for one arm and rate."""

    settings: Settings  # only the keys that have an effect on this arm
    runs: list[str]
    value: float | None = None  # the mean dev score; None if a run diverged
    chosen: bool = False


class Search(BaseModel):
    strategy: str
    rate: float | None
    trials: list[Trial]

    @property
    def winner(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.chosen), None)


class Look(BaseModel):
    """What one claim's first `seeds` pretraining seeds showed."""

    seeds: int
    verdict: Literal["supported", "contradicted", "negligible", "inconclusive", "not testable"]
    p: float = 1  # corrected for the looks and for the family
    # The next three are not corrected. They test that the claim is true, that it is false, and that
    # the difference is within the margin.
    p_true: float = 1
    p_false: float = 1
    p_small: float = 1
    estimate: float | None = None
    level: float = 0.95  # of the interval from `low` to `high`
    low: float | None = None
    high: float | None = None
    scope: str = ""
    noise: str = ""
    confounds: list[str] = []
    notes: list[str] = []


class PlannedClaim(BaseModel):
    name: str
    asked: dict[str, JsonValue]  # all that decides its test
    configs: list[Config]  # those that it compares
    splits: list[str]
    runs: list[str]  # for each planned look, a digest of the names of its runs
    exploratory: str = ""  # the reason, if it was not planned before its scores could be seen
    looks: list[Look] = []

    @property
    def is_settled(self) -> bool:
        return bool(self.looks) and self.looks[-1].verdict != "inconclusive"


class Family(BaseModel):
    """Claims that were planned together, and whose p-values are corrected together."""

    name: str
    stored: str  # the date and time
    looks: list[int]
    configs: list[Config]  # all that the study then had
    claims: list[PlannedClaim]


class Asked(BaseModel):
    """A claim of a study without looks."""

    test: dict[str, JsonValue]  # all that decides it
    seen: list[Scored]  # what had scores when it was first asked


class Decisions(BaseModel):
    searches: list[Search] = []
    families: list[Family] = []
    asked: list[Asked] = []
    stopped_at: float | None = None  # the budget.gpu_hours that did not reach the next look

    @classmethod
    def read(cls, *paths: Path | None) -> "Decisions":
        """Read the first of these files that exists. Without one, nothing is decided."""
        path = next((path for path in paths if path and path.exists()), None)
        try:
            return cls.model_validate(read_json(path, "rounds", _FIX) if path else {})
        except ValidationError:
            raise InputError(f"{path}: it has been edited or damaged, so {_FIX}.") from None

    def write(self, path: Path) -> None:
        if self.searches or self.families or self.asked:
            write_json(path, "rounds", self.model_dump(mode="json"))
