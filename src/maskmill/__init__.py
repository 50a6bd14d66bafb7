"""Rerun, check and extend studies of text corruption in vision-language pretraining."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskmill.core.errors import InputError, MaskmillError

if TYPE_CHECKING:
    from maskmill.api.changes import plugin_name
    from maskmill.api.inference import Predictor
    from maskmill.api.study import Study

__all__ = ["InputError", "MaskmillError", "Study", "load", "plugin_name"]
# These are imported when first used, so that a job which needs neither starts quickly.
_MODULES = {"Study": "maskmill.api.study", "plugin_name": "maskmill.api.changes"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'maskmill' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(run: str | Path, device: str = "cpu", trust_code: bool = False) -> "Predictor":
    """Open the model in a run folder, or one of its snapshots, to use it on your own data.

    A model of your own family needs its code. `trust_code` allows the copy in the run folder.
    """
    # Imported here so that `import maskmill.analysis` loads no torch.
    from maskmill.api.inference import Predictor

    return Predictor(Path(run).expanduser(), device, trust_code)
