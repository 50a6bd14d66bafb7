"""A study's ledger: every run that it has had, with the device-seconds of each attempt.

It lies outside the runs' folders, so an edit, `redo` or `clean` gives no hours back.
"""

from collections.abc import Iterable
from pathlib import Path

from maskmill.files import read_json, write_json
from maskmill.planning.paths import Paths
from maskmill.planning.progress import seconds_by_attempt

Ledger = dict[str, dict[str, float]]  # by run, and then by attempt
_FOLDER = ".spent"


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


def save_ledger(paths: Paths, study: str, runs: Iterable[str]) -> None:
    """Save the ledger of a study that now has `runs`. Earlier runs that never began are dropped."""
    names = dict.fromkeys(runs)
    kept = {
        name: attempts
        for name, attempts in read_ledger(paths, study, names).items()
        if name in names or attempts or paths.has_begun(paths.runs / name)
    }
    write_json(ledger_file(paths, study), "budget", {"runs": kept})


def save_all_ledgers(paths: Paths) -> None:
    """Bring every study's ledger up to date. Call this before a run's folder is taken away."""
    for path in (paths.results / _FOLDER).glob("*.ledger"):
        write_json(path, "budget", {"runs": read_ledger(paths, path.stem)})
