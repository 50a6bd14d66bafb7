"""Running one notebook with papermill."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import nbformat
import papermill
from traitlets.config import Config

from maskmill.core.errors import InputError, MaskmillError, suggest
from maskmill.core.files import read_text, write_text
from maskmill.core.parsing import parse_json
from maskmill.runs.seals import notebook_inputs, write_seal
from maskmill.study.notebooks import Notebook

# These are relative to the study's folder `notebooks`, in which the kernel runs.
_PATH_PARAMETERS = {"scores_path": "../scores.csv", "data_path": "../data.json", "out_dir": ".."}


def _prepare_copy(notebook: Notebook, copy: Path) -> dict[str, object]:
    """Write the notebook to `copy` with our kernel in place of its own. Return its parameters.

    A notebook with a cell tagged `parameters` gets only those that the cell declares.
    """
    source = notebook.source
    content = parse_json(read_text(source), str(source))
    if not isinstance(content, dict) or "cells" not in content:
        raise InputError(f"{source}: not a notebook. Name an .ipynb file.")
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    document = nbformat.reads(read_text(source), 4)
    document.metadata["kernelspec"] = kernel
    nbformat.write(document, copy)

    declared = papermill.inspect_notebook(copy)
    has_parameters_cell = any(
        "parameters" in cell.get("metadata", {}).get("tags", ()) for cell in content["cells"]
    )
    shared = _PATH_PARAMETERS | notebook.shared
    if has_parameters_cell:
        for name in notebook.own:
            if name not in declared:
                raise InputError(
                    f"{source}: its parameters cell has no {name}. {suggest(name, declared)}"
                )
        shared = {name: value for name, value in shared.items() if name in declared}
    return shared | notebook.own


def _products(study_dir: Path) -> dict[Path, int]:
    """Return the study's figures and tables, with the time at which each was last written."""
    found = {}
    for path in (*study_dir.glob("figures/**/[!.]*"), *study_dir.glob("tables/**/[!.]*")):
        with suppress(FileNotFoundError):  # Another notebook is replacing it.
            if path.is_file():
                found[path] = path.stat().st_mtime_ns
    return found


def run_notebook(notebook: Notebook, study_dir: Path) -> None:
    """Run a notebook, and save the executed copy in the study's folder `notebooks`.

    It runs in that folder with relative paths, so the copy can be rerun after the study is moved.
    """
    study_dir = study_dir.absolute()
    executed = study_dir / "notebooks" / f"{notebook.name}.ipynb"
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # The kernel is reached over a Unix socket, because with TCP two kernels that start together
    # sometimes pick the same port. A socket's path must be short, so it is in /tmp, not $TMPDIR.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        source = Path(scratch, "source.ipynb")
        written = Path(scratch, executed.name)
        inputs = notebook_inputs(notebook, study_dir)
        before = _products(study_dir)
        parameters = _prepare_copy(notebook, source)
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
        document = nbformat.read(written, 4)
        for key in ("input_path", "output_path"):  # They were temporary files.
            document.metadata.get("papermill", {}).pop(key, None)
        write_text(executed, nbformat.writes(document) + "\n")
    changed = {path for path, time in _products(study_dir).items() if before.get(path) != time}
    write_seal(executed, inputs, {executed, *changed})
