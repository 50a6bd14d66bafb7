"""Whether a job that ended without success gets another attempt.

Snakemake's own `retries` is a fixed count, which a 58-hour run under a 4-hour limit would use up.
Here only attempts without progress count. The count is in a file, as a run outlasts many drivers.
"""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from maskmill.cluster import slurm
from maskmill.files import is_cut_json, read_json, write_json

# Set for a Snakemake that no one typed. It leaves a job that an earlier one has given up on.
SUCCESSOR_VARIABLE = "MASKMILL_SUCCESSOR"
_PATIENCE = 10  # so many blameless endings count as one attempt


@dataclass
class Attempts:
    """One job's record of attempts that ended where they began."""

    mark: Any
    fruitless: float = 0.0
    suspects: list[str] = field(default_factory=list)  # the nodes of those attempts
    job: str | None = None  # the Slurm job whose end has not been judged yet

    def go_on(self, mark: Any, state: str, allowed: int) -> bool:
        blame = 1 / _PATIENCE if state in slurm.BLAMELESS else 1
        self.fruitless = 0 if mark != self.mark else self.fruitless + blame
        self.suspects = self.suspects if self.fruitless else []
        self.mark, self.job = mark, None
        return not self.are_used_up(allowed)

    def are_used_up(self, allowed: int) -> bool:
        return round(self.fruitless, 6) >= allowed


class AttemptFiles:
    def __init__(self, results: Path) -> None:
        self._folder = results / "logs" / "attempts"

    def _path(self, output: str) -> Path:
        digest = hashlib.sha256(str(Path(output).resolve()).encode()).hexdigest()
        return self._folder / f"{digest[:16]}.json"

    def read(self, output: str) -> Attempts | None:
        path = self._path(output)
        if not path.exists() or is_cut_json(path):
            return None
        return Attempts(**read_json(path, "attempts")["attempts"])

    def write(self, output: str, attempts: Attempts) -> None:
        with suppress(OSError):  # A full disk must not end the Snakemake that keeps the count.
            write_json(
                self._path(output), "attempts", {"for": output, "attempts": asdict(attempts)}
            )

    def remove(self, output: str) -> None:
        self._path(output).unlink(missing_ok=True)
