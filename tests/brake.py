"""A Lightning logger that slows a run while a file exists, so that a test can act on it mid-run."""

import os
import time
from pathlib import Path

from pytorch_lightning.loggers.logger import DummyLogger


class Brake(DummyLogger):
    def __init__(self, path):
        super().__init__()
        self._path = Path(path)

    def log_metrics(self, metrics, step):
        if self._path.exists():
            self._path.with_suffix(".new").write_text(f"{os.getpid()} {step}")
            self._path.with_suffix(".new").replace(self._path.with_suffix(".at"))
            time.sleep(0.5)
