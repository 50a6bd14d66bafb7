"""Running one notebook with papermill."""

import os
import tempfile
from pathlib import Path

import papermill
from traitlets.config import Config

from maskmill.errors import MaskmillError
from maskmill.files import atomic

# A notebook is given those that its parameters cell has.
_PLACES = {"scores_path": "../scores.csv", "data_path": "../data.json", "out_dir": ".."}


def run_notebook(source: Path, study_dir: Path) -> None:
    """The executed copy runs in its own folder, on relative paths, so it reruns anywhere."""
    executed = study_dir.absolute() / "notebooks" / source.name
    executed.parent.mkdir(parents=True, exist_ok=True)
    declared = papermill.inspect_notebook(source.absolute())
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # Over TCP, kernels that start at the same moment sometimes pick the same port. A socket's
    # path must be short, so it goes in /tmp and not in $TMPDIR.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets, atomic(executed) as partial:
        try:
            papermill.execute_notebook(
                source.absolute(),
                partial,
                parameters={name: value for name, value in _PLACES.items() if name in declared},
                kernel_name="python3",
                cwd=executed.parent,
                progress_bar=False,
                config=Config({"KernelManager": {"transport": "ipc", "ip": f"{sockets}/kernel"}}),
            )
        except papermill.PapermillExecutionError as error:
            raise MaskmillError(
                f"{source}, cell {error.cell_index}: {error.ename}: {error.evalue}\n"
                f"The cell:\n{error.source}"
            ) from None
