"""Training curves: a CSV row per step, TensorBoard, and the study's own Lightning loggers."""

import csv
import importlib.util
import io
import pkgutil
import re
from pathlib import Path
from typing import Any

from maskmill.core.errors import InputError
from maskmill.core.files import CURVES_FILE, write_text
from maskmill.core.settings import LoggerSettings
from maskmill.training.job import Job

_LOGGED_POINTS = 250  # The loggers get about this many steps. curves.csv gets them all.


def _make_logger(logger: LoggerSettings, job: Job) -> Any:
    """Make a Lightning logger, and give it the run's settings."""
    words = {"run": job.folder.name, "folder": job.folder, "name": job.described.get("name")}
    arguments = dict(logger.arguments)
    for key, value in logger.arguments.items():
        if isinstance(value, str):
            arguments[key] = re.sub("{(run|folder|name)}", lambda at: str(words[at[1]]), value)
    try:
        made = pkgutil.resolve_name(logger.path)(**arguments)
        made.log_hyperparams(dict(job.described))
        return made
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"compute.loggers: cannot make {logger.path} ({error}). "
            "Check its path and arguments, and that its package is installed."
        ) from None


class Curves:
    """All the places that a run logs to, from the step `start` on. Leaving it closes them."""

    def __init__(self, job: Job, start: int) -> None:
        self._file = CurveFile(job.folder / CURVES_FILE, start)
        self._every = max(1, job.steps // _LOGGED_POINTS)
        self._loggers = [_make_logger(logger, job) for logger in job.compute.loggers]
        self._board = None
        if importlib.util.find_spec("tensorboard"):  # A bare GPU image may lack it.
            from torch.utils.tensorboard import SummaryWriter, summary

            self._board = SummaryWriter(job.folder / "tensorboard", purge_step=start)
            # `add_hparams` would start a second file, and TensorBoard follows only the newest.
            assert self._board.file_writer
            for part in summary.hparams(job.described, {"loss": 0}):
                self._board.file_writer.add_summary(part)

    def add(self, step: int, row: dict[str, float], seconds: float) -> None:
        """Log one step. `seconds` is the time of all steps so far."""
        self._file.add({"step": step, **row, "seconds": round(seconds, 2)})
        if step % self._every:
            return
        for logger in self._loggers:
            logger.log_metrics(row, step)
        if self._board:
            for name, value in row.items():
                self._board.add_scalar(name, value, step)

    def __enter__(self) -> "Curves":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for logger in self._loggers:
            logger.finalize("failed" if error else "success")
        if self._board:
            self._board.close()


class CurveFile:
    """Writes curves.csv, and continues the same file when a run resumes at step `start`."""

    def __init__(self, path: Path, start: int) -> None:
        # Keep the header and the rows before the checkpoint. The later steps will be repeated.
        text = path.read_text(errors="replace") if start and path.exists() else ""
        lines = text.split("\n")[:-1][: start + 1]  # A crash may have left half a line.
        write_text(path, "".join(line + "\n" for line in lines))
        self._path = path
        self._columns = next(csv.reader(lines), [])

    def add(self, row: dict[str, float]) -> None:
        """Append one step's row, adding any column that the file lacks."""
        if list(row) != self._columns:
            self._set_columns(list(dict.fromkeys([*row, *self._columns])))
        with self._path.open("a", newline="") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def _set_columns(self, columns: list[str]) -> None:
        """Rewrite the file with these columns. Existing rows get blanks in any new column.

        An objective may log a value in only some steps.
        """
        if columns != self._columns:
            text = io.StringIO()
            writer = csv.DictWriter(text, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(csv.DictReader(self._path.read_text().splitlines()))
            write_text(self._path, text.getvalue())
            self._columns = columns
