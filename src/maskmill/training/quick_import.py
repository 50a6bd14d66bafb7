"""Import Lightning without torchmetrics, which halves the start-up time of a training job.

Importing torchmetrics loads SciPy, Matplotlib, torchvision and transformers. Lightning needs only
two of its classes, for the `isinstance` checks of `LightningModule.log`, which maskmill never
calls. A user's own `import torchmetrics` still gives the real package.
"""

import importlib
import importlib.metadata
import sys
import types


def import_lightning() -> None:
    if "torchmetrics" in sys.modules or "pytorch_lightning" in sys.modules:
        return
    placeholder = types.ModuleType("torchmetrics")
    vars(placeholder).update(
        __version__=importlib.metadata.version("torchmetrics"),
        Metric=type("Metric", (), {}),
        MetricCollection=type("MetricCollection", (), {}),
    )
    sys.modules["torchmetrics"] = placeholder
    try:
        importlib.import_module("pytorch_lightning")
    except (ImportError, AttributeError):
        pass  # This Lightning needs more of torchmetrics, so it is imported in the usual way later.
    finally:
        del sys.modules["torchmetrics"]
