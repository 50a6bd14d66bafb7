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

_PLACES = {"scores_path": "../scores.csv", "data_path": "../data.json", "out_dir": ".."}
_LARGEST_WATCHED = 64 << 20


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


def _is_users(path: Path, source: Path, study_dir: Path) -> bool:
    """Is this a module or a small file of the user's, beside the notebook or in the workspace?"""
    others = [Path(sys.prefix), Path(sys.base_prefix), codebase.PACKAGE, study_dir]
    others += [study_dir.parent / name for name in ("runs", "cache", "logs")]
    if not path.is_file() or any(path.is_relative_to(folder.resolve()) for folder in others):
        return False
    homes = [
        folder for folder in (source.resolve().parent, Path.cwd()) if path.is_relative_to(folder)
    ]
    is_shown = any("/." not in f"/{path.relative_to(home)}" for home in homes)
    is_module = path.suffix == ".py" and not {"site-packages", "dist-packages"} & {*path.parts}
    return is_module or (is_shown and path.stat().st_size <= _LARGEST_WATCHED)


def _opened(log: Path) -> tuple[set[Path], set[Path]]:
    """Return the files that the kernel only read, and those that it wrote."""
    read, written = set[Path](), set[Path]()
    for name, is_written in map(json.loads, set(log.read_text().splitlines())):
        if "__pycache__" not in name:
            (written if is_written else read).add(Path(name))
        elif not is_written and name.endswith(".pyc"):
            with suppress(ValueError):
                read.add(Path(importlib.util.source_from_cache(name)))
    return read - written, written


def _seal(notebook: Notebook, executed: Path, inputs: str, log: Path) -> None:
    (read, written), study_dir = _opened(log), executed.parent.parent.resolve()
    wrote = [path for path in written if path.is_relative_to(study_dir) and path.is_file()]
    used = (path for path in read if _is_users(path, notebook.source, study_dir))
    write_seal(
        executed, inputs, {executed.resolve(), *wrote}, checksums(used, notebook.source.parent)
    )


def run_notebook(notebook: Notebook, study_dir: Path) -> None:
    """The executed copy runs in its own folder, on relative paths, so it reruns anywhere."""
    executed = study_dir.absolute() / "notebooks" / f"{notebook.name}.ipynb"
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # Over TCP, kernels that start at the same moment sometimes pick the same port. A socket's
    # path must be short, so it goes in /tmp and not in $TMPDIR.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        source, written = Path(scratch, "source.ipynb"), Path(scratch, executed.name)
        inputs, log = notebook_inputs(notebook, study_dir), Path(scratch, "opened")
        parameters = _copy(notebook, source)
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
