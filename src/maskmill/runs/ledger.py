"""A study's ledger: every run that it has had, with the device-seconds of each attempt.

It lies outside the runs' folders, so an edit, `redo` or `clean` gives no hours back.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.files import read_json, write_json
from maskmill.runs.meter import seconds_by_attempt
from maskmill.study.recipes.paths import Paths

Ledger = dict[str, dict[str, float]]  # by run, and then by attempt
_FOLDER = ".spent"
# Under this name, as if it were a run, is what each Slurm job took beyond its runs' own counts: to
# start, to wait and to end, or all of a job that died early or trained nothing.
_UNMETERED = "slurm"


def ledger_file(paths: Paths, study: str) -> Path:
    return paths.results / _FOLDER / f"{study}.ledger"


def read_ledger(paths: Paths, study: str, runs: Iterable[str] = ()) -> Ledger:
    """Return the study's ledger with `runs` added, brought up to date from the runs' folders."""
    path = ledger_file(paths, study)
    fix = "restore it, or delete it to count only the hours of today's runs"
    saved = read_json(path, "budget", fix)["runs"] if path.exists() else {}
    return {
        name: saved.get(name, {}) | seconds_by_attempt(paths.runs / name)
        for name in (*saved, *runs)
    }


def hours_in(ledger: Ledger) -> float:
    return sum(sum(attempts.values()) for attempts in ledger.values()) / 3600


def save_ledger(
    paths: Paths, study: str, runs: Iterable[str], charged: Mapping[str, float] | None = None
) -> None:
    """Save the ledger of a study that now has `runs`. Earlier runs that never began are dropped.

    charged: by job, the GPU-seconds that Slurm has counted so far.
    """
    names = dict.fromkeys(runs)
    kept = {
        name: attempts
        for name, attempts in read_ledger(paths, study, names).items()
        if name in names or attempts or paths.has_begun(paths.runs / name)
    }
    metered: dict[str, float] = defaultdict(float)
    for name in kept.keys() - {_UNMETERED}:
        for attempt, seconds in kept[name].items():
            metered[attempt.partition(".")[0]] += seconds
    for job, seconds in (charged or {}).items():
        kept.setdefault(_UNMETERED, {})[job] = round(max(0, seconds - metered[job]), 1)
    write_json(ledger_file(paths, study), "budget", {"runs": kept})


def save_all_ledgers(paths: Paths) -> None:
    """Bring every study's ledger up to date. Call this before a run's folder is taken away."""
    for path in (paths.results / _FOLDER).glob("*.ledger"):
        write_json(path, "budget", {"runs": read_ledger(paths, path.stem)})


# A job adds up the spending of all the study's runs at least this often.
_CHECK_SECONDS = 60


def used_up_message(hours: float, cap: float) -> str | None:
    if hours < cap:
        return None
    return (
        f"The study has spent {hours:,.6g} GPU-hours, and its budget.gpu_hours is {cap:,g}. Raise "
        "that, and the same command goes on from what was saved."
    )


def stop_notice_path(budget_file: Path) -> Path:
    return budget_file.with_name("budget-used-up.txt")


class Watch:
    """Tells a running job when the study's budget is used up.

    Rank 0 (the `leader`) adds up the spending, and writes a notice that every rank reads.
    """

    def __init__(self, budget_file: Path | None, paths: Paths, devices: int, leader: bool) -> None:
        self._budget_file = budget_file
        self._paths = paths
        self._devices = devices
        self._is_leader = leader
        self._next_check = 0.0

    def used_up(self) -> str | None:
        """Return a message for the user if the job must stop, and otherwise None."""
        if not self._budget_file:
            return None
        # A missing budget file means that there is no cap. A missing notice means "go on".
        with suppress(OSError, InputError):
            if self._is_leader and time.monotonic() >= self._next_check:
                self._check_spending(self._budget_file)
            return stop_notice_path(self._budget_file).read_text() or None
        return None

    def _check_spending(self, budget_file: Path) -> None:
        budget = read_json(budget_file, "budget")
        hours = hours_in(read_ledger(self._paths, budget_file.parent.name, budget["runs"]))
        cap = budget["gpu_hours"]
        seconds_left = 3600 * (cap - hours) / self._devices
        self._next_check = time.monotonic() + min(_CHECK_SECONDS, seconds_left)
        if message := used_up_message(hours, cap):
            stop_notice_path(budget_file).write_text(message)
