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
    """In a logger's arguments, {run} stands for the run's name and {folder} for its folder."""
    loggers: list[Logger] = []
    if importlib.util.find_spec("tensorboard"):  # A bare GPU image may lack it.
        options: dict[str, Any] = {"default_hp_metric": False, "purge_step": start}
        loggers.append(TensorBoardLogger(folder, "tensorboard", "", **options))
    for logger in named:
        module, _, name = logger.path.rpartition(".")
        arguments = {
            key: value.replace("{run}", folder.name).replace("{folder}", str(folder))
            if isinstance(value, str)
            else value
            for key, value in logger.arguments.items()
        }
        try:
            loggers.append(getattr(importlib.import_module(module), name)(**arguments))
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"compute.loggers: cannot make {logger.path} ({error}). "
                "Check its path and arguments, and that its package is installed."
            ) from None
    return loggers


class CurveFile:
    """Lightning's CSVLogger starts a new file when a run resumes. This one goes on."""

    def __init__(self, path: Path, start: int) -> None:
        # The steps before the checkpoint are kept. The later ones are taken again.
        text = path.read_text(errors="replace") if start and path.exists() else ""
        lines = text.split("\n")[:-1][: start + 1]  # A crash may have left half a line.
        write_text(path, "".join(line + "\n" for line in lines))
        self._path, self._columns = path, next(csv.reader(lines), [])

    def add(self, row: dict[str, float]) -> None:
        if list(row) != self._columns:
            self._set_columns(list(dict.fromkeys([*row, *self._columns])))
        with self._path.open("a", newline="") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)

    def _set_columns(self, columns: list[str]) -> None:
        """A run that an earlier release began may lack a column. Its earlier rows get blanks."""
        if columns != self._columns:
            writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(csv.DictReader(self._path.read_text().splitlines()))
            write_text(self._path, text.getvalue())
            self._columns = columns
