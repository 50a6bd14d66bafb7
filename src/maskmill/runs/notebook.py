"""Running one notebook with papermill."""

import importlib.util
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import nbformat
import papermill
from traitlets.config import Config

from maskmill import codebase
from maskmill.errors import InputError, MaskmillError, suggest
from maskmill.files import read_text, write_text
from maskmill.parsing import parse_json
from maskmill.planning.seals import checksums, notebook_inputs, write_seal
from maskmill.study.notebooks import Notebook

# These are relative to the study's folder `notebooks`, in which the kernel runs.
_PATH_PARAMETERS = {"scores_path": "../scores.csv", "data_path": "../data.json", "out_dir": ".."}
# A larger data file is not tracked as an input of a notebook, as hashing it would be slow.
_MAX_TRACKED_BYTES = 64 << 20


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


def _is_user_file(path: Path, source: Path, study_dir: Path) -> bool:
    """Return whether `path` is the user's own, so that a change to it should rerun the notebook.

    That holds for a Python module that is not installed. It also holds for a small file that is
    not hidden and lies under the folder of the notebook `source` or under the workspace.
    """
    excluded = [Path(sys.prefix), Path(sys.base_prefix), codebase.PACKAGE, study_dir]
    excluded += [study_dir.parent / name for name in ("runs", "cache", "logs")]
    if not path.is_file() or any(path.is_relative_to(folder.resolve()) for folder in excluded):
        return False
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    if path.suffix == ".py" and not is_installed:
        return True
    for folder in (source.resolve().parent, Path.cwd()):
        if path.is_relative_to(folder):
            is_hidden = "/." in f"/{path.relative_to(folder)}"
            if not is_hidden:
                return path.stat().st_size <= _MAX_TRACKED_BYTES
    return False


def _opened_files(log: Path) -> tuple[set[Path], set[Path]]:
    """From the log of `maskmill.watching`, return the files only read, and the files written."""
    read: set[Path] = set()
    written: set[Path] = set()
    for line in set(log.read_text().splitlines()):
        name, is_written = json.loads(line)
        if "__pycache__" in name:
            # Python opens only the bytecode of a cached module, so that stands for its source.
            if not is_written and name.endswith(".pyc"):
                with suppress(ValueError):
                    read.add(Path(importlib.util.source_from_cache(name)))
        elif is_written:
            written.add(Path(name))
        else:
            read.add(Path(name))
    return read - written, written


def _seal(notebook: Notebook, executed: Path, inputs: str, log: Path) -> None:
    """Record what the notebook read and wrote, so that the workflow can tell when it is stale."""
    read, written = _opened_files(log)
    study_dir = executed.parent.parent.resolve()
    outputs = [path for path in written if path.is_relative_to(study_dir) and path.is_file()]
    user_files = (path for path in read if _is_user_file(path, notebook.source, study_dir))
    user_checksums = checksums(user_files, notebook.source.parent)
    write_seal(executed, inputs, {executed.resolve(), *outputs}, user_checksums)


def run_notebook(notebook: Notebook, study_dir: Path) -> None:
    """Run a notebook, and save the executed copy in the study's folder `notebooks`.

    It runs in that folder with relative paths, so the copy can be rerun after the study is moved.
    """
    executed = study_dir.absolute() / "notebooks" / f"{notebook.name}.ipynb"
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # The kernel is reached over a Unix socket, because with TCP two kernels that start together
    # sometimes pick the same port. A socket's path must be short, so it is in /tmp, not $TMPDIR.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        source = Path(scratch, "source.ipynb")
        written = Path(scratch, executed.name)
        inputs = notebook_inputs(notebook, study_dir)
        log = Path(scratch, "opened")
        parameters = _prepare_copy(notebook, source)
        watch = f"__import__('maskmill.watching').watching.watch({str(log)!r})"
        log.touch()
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
                extra_arguments=[
                    "--IPKernelApp.log_level=CRITICAL",
                    f"--IPKernelApp.code_to_run={watch}",
                ],
                config=Config({"KernelManager": {"transport": "ipc", "ip": f"{scratch}/kernel"}}),
            )
        except papermill.PapermillExecutionError as error:
            raise MaskmillError(
                f"{notebook.source}, cell {error.cell_index}: {error.ename}: {error.evalue}\n"
                f"The cell:\n{error.source}"
            ) from None
        write_text(executed, read_text(written, "utf-8"))
        _seal(notebook, executed, inputs, log)
