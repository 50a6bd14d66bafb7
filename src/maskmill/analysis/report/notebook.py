"""Running one notebook with papermill."""

import os
import tempfile
from pathlib import Path

import nbformat
import papermill
from traitlets.config import Config

from maskmill.errors import InputError, MaskmillError, suggest
from maskmill.files import parse_json, read_text, write_text
from maskmill.study.notebooks import Notebook

_PLACES = {"scores_path": "../scores.csv", "data_path": "../data.json", "out_dir": ".."}


def _copy(notebook: Notebook, copy: Path) -> dict[str, object]:
    """Write it with our kernel, whichever it names. Return the parameters that it gets."""
    source = notebook.source
    content = parse_json(read_text(source), str(source))
    if not isinstance(content, dict) or "cells" not in content:
        raise InputError(f"{source}: not a notebook. Name an .ipynb file.")
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    read = nbformat.reads(read_text(source), 4)
    read.metadata["kernelspec"] = kernel
    nbformat.write(read, copy)
    declared = papermill.inspect_notebook(copy)
    tagged = any("parameters" in c.get("metadata", {}).get("tags", ()) for c in content["cells"])
    for name in (name for name in notebook.own if tagged and name not in declared):
        raise InputError(f"{source}: its parameters cell has no {name}. {suggest(name, declared)}")
    given = {k: v for k, v in (_PLACES | notebook.shared).items() if k in declared or not tagged}
    return given | notebook.own


def run_notebook(notebook: Notebook, study_dir: Path) -> None:
    """The executed copy runs in its own folder, on relative paths, so it reruns anywhere."""
    executed = study_dir.absolute() / "notebooks" / f"{notebook.name}.ipynb"
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # Over TCP, kernels that start at the same moment sometimes pick the same port. A socket's
    # path must be short, so it goes in /tmp and not in $TMPDIR.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        source, written = Path(scratch, "source.ipynb"), Path(scratch, executed.name)
        parameters = _copy(notebook, source)
        executed.parent.mkdir(parents=True, exist_ok=True)
        try:
            papermill.execute_notebook(
                source,
                written,
                parameters=parameters,
                kernel_name="python3",
                language="python",
                cwd=executed.parent,
                progress_bar=False,
                # Jupyter interrupts a kernel to end it, which a busy one would log as an error.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
                config=Config({"KernelManager": {"transport": "ipc", "ip": f"{scratch}/kernel"}}),
            )
        except papermill.PapermillExecutionError as error:
            raise MaskmillError(
                f"{notebook.source}, cell {error.cell_index}: {error.ename}: {error.evalue}\n"
                f"The cell:\n{error.source}"
            ) from None
        write_text(executed, read_text(written))
