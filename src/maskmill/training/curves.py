"""Training curves: a CSV row per step, TensorBoard, and the study's own Lightning loggers."""

import csv
import importlib.util
import io
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, TensorBoardLogger

from maskmill.errors import InputError
from maskmill.files import write_text
from maskmill.settings import LoggerSettings


def make_loggers(folder: Path, named: tuple[LoggerSettings, ...], start: int) -> list[Logger]:
    """Return a TensorBoard logger, if TensorBoard is installed, and the study's `named` loggers.

    `start` is the step that the run resumes from. In a logger's arguments, {run} stands for the
    run's name and {folder} for the run's folder.
    """
    loggers: list[Logger] = []
    if importlib.util.find_spec("tensorboard"):  # A bare GPU image may lack it.
        options: dict[str, Any] = {"default_hp_metric": False, "purge_step": start}
        loggers.append(TensorBoardLogger(folder, "tensorboard", "", **options))
    for logger in named:
        module, _, name = logger.path.rpartition(".")
        arguments = dict(logger.arguments)
        for key, value in logger.arguments.items():
            if isinstance(value, str):
                arguments[key] = value.replace("{run}", folder.name).replace(
                    "{folder}", str(folder)
                )
        try:
            loggers.append(getattr(importlib.import_module(module), name)(**arguments))
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"compute.loggers: cannot make {logger.path} ({error}). "
                "Check its path and arguments, and that its package is installed."
            ) from None
    return loggers


class CurveFile:
    """Writes curves.csv, and continues the same file when a run resumes at step `start`.

    Lightning's CSVLogger would start a new file instead.
    """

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

        A run that an earlier release began may lack a column.
        """
        if columns != self._columns:
            text = io.StringIO()
            writer = csv.DictWriter(text, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(csv.DictReader(self._path.read_text().splitlines()))
            write_text(self._path, text.getvalue())
            self._columns = columns
