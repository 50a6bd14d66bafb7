"""A Lightning logger that slows a run while a file exists, so that a test can act on it mid-run."""

import os
import time
from contextlib import suppress
from pathlib import Path

from pytorch_lightning.loggers.logger import DummyLogger


class Brake(DummyLogger):
    """While `path` exists, sleeps at each logged step and writes "PID STEP" to PATH.at.

    While the file says "hold", the run stands still, however long the test takes.
    """

    def __init__(self, path):
        super().__init__()
        self._path = Path(path)

    def log_metrics(self, metrics, step):
        if self._path.exists():
            # Renaming keeps a test from reading a half-written file.
            temporary = self._path.with_suffix(".new")
            temporary.write_text(f"{os.getpid()} {step}")
            temporary.replace(self._path.with_suffix(".at"))
            time.sleep(0.5)
            with suppress(FileNotFoundError):
                while self._path.read_text() == "hold":
                    time.sleep(0.1)
