"""Rerun, check and extend studies of text corruption in vision-language pretraining."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from maskmill.inference import Predictor

__all__ = ["load"]


def load(run: str | Path, device: str = "cpu", trust_code: bool = False) -> "Predictor":
    """Open the model in a run folder, or one of its snapshots, to use it on your own data.

    A model of your own family needs its code. `trust_code` allows the copy in the run folder.
    """
    # Imported here so that `import maskmill.analysis` loads no torch.
    from maskmill.inference import Predictor

    return Predictor(Path(run), device, trust_code)
