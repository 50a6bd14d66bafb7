import subprocess
import sys

PROGRAM = """
import sys
from maskmill.training.quick_import import import_lightning
import_lightning()
print(sorted({"pytorch_lightning", "torchvision", "transformers", "scipy"} & set(sys.modules)))
import torchmetrics
print(torchmetrics.MeanMetric()(3.0).item())
"""


def test_lightning_loads_without_torchmetrics_which_a_user_can_still_import():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert printed.splitlines() == ["['pytorch_lightning']", "3.0"]
