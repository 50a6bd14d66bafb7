"""Rerun, check and extend studies of text corruption in vision-language pretraining."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskmill.inference import DualPredictor, Predictor

__all__ = ["load"]


def load(run: str | Path, device: str = "cpu") -> "Predictor | DualPredictor":
    """Open the model in a run folder, to use it on your own images and text."""
    # Imported here so that `import maskmill.analysis` loads no torch.
    from maskmill.inference import open_run

    return open_run(Path(run), device)
