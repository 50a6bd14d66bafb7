"""Training curves: a CSV row per step, TensorBoard, and the study's own Lightning loggers."""

import csv
import importlib.util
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
        # The header, and the steps before the checkpoint: the later ones are taken again.
        kept = path.read_text().splitlines()[: start + 1] if start and path.exists() else []
        write_text(path, "".join(line + "\n" for line in kept))
        self._path, self._has_header = path, bool(kept)

    def add(self, row: dict[str, float]) -> None:
        with self._path.open("a", newline="") as file:
            writer = csv.DictWriter(file, list(row), lineterminator="\n")
            if not self._has_header:
                writer.writeheader()
                self._has_header = True
            writer.writerow(row)
