"""Deciding whether a job that ended without success is submitted again.

Snakemake's own `retries` is a fixed count, which a 58-hour run under a 4-hour limit would use up.
Here only attempts without progress count. The count is kept in a file, because a run can outlast
many of the driver jobs that run Snakemake (see `driver.py`).
"""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from maskmill.core import slurm
from maskmill.core.files import is_invalid_json, read_json, write_json

# This variable is set for a Snakemake that took over from an earlier driver. It continues that
# driver's counts, whereas a command that the user typed starts them again from zero.
SUCCESSOR_VARIABLE = "MASKMILL_SUCCESSOR"
_INFRASTRUCTURE_FAILURES_PER_ATTEMPT = 10


@dataclass
class Attempts:
    """One job's count of consecutive attempts without progress. The field names are stored.

    mark: the job's `progress_mark` when its last attempt ended, or before its first one.
    fruitless: the count. A pre-emption or a node failure adds only a fraction of an attempt.
    suspects: the nodes that those attempts ran on.
    job: the id of the Slurm job whose outcome has not been counted yet.
    """

    mark: Any
    fruitless: float = 0.0
    suspects: list[str] = field(default_factory=list)
    job: str | None = None

    def count_failure(self, mark: Any, state: str, allowed: int) -> bool:
        """Count an attempt that ended in the Slurm `state`, and return whether to retry the job.

        mark: the job's progress now. If it has changed, the count starts again from zero.
        allowed: the number of attempts without progress after which the job is given up.
        """
        if mark != self.mark:
            self.fruitless = 0
            self.suspects = []
        elif state in slurm.INFRASTRUCTURE_FAILURES:
            self.fruitless += 1 / _INFRASTRUCTURE_FAILURES_PER_ATTEMPT
        else:
            self.fruitless += 1
        self.mark = mark
        self.job = None
        return not self.are_used_up(allowed)

    def are_used_up(self, allowed: int) -> bool:
        # Without rounding, ten times 0.1 would add up to just under 1.
        return round(self.fruitless, 6) >= allowed


class AttemptFiles:
    """The files that hold each job's `Attempts`. A job is identified by the path of its output."""

    def __init__(self, results: Path) -> None:
        self._folder = results / "logs" / "attempts"

    def _path(self, output: str) -> Path:
        digest = hashlib.sha256(str(Path(output).resolve()).encode()).hexdigest()
        return self._folder / f"{digest[:16]}.json"

    def read(self, output: str) -> Attempts | None:
        """Return the job's stored count, or None if its file is missing or damaged."""
        path = self._path(output)
        if not path.exists() or is_invalid_json(path):
            return None
        return Attempts(**read_json(path, "attempts")["attempts"])

    def write(self, output: str, attempts: Attempts) -> None:
        content = {"for": output, "attempts": asdict(attempts)}
        with suppress(OSError):  # A full disk must not end the Snakemake that keeps the count.
            write_json(self._path(output), "attempts", content)

    def remove(self, output: str) -> None:
        self._path(output).unlink(missing_ok=True)
