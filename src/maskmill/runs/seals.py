"""Seals: a file beside each output of the analysis, with digests of what its step read and wrote.

A step and the planner compute the digests with the same functions, from content alone. So a seal
is valid in any folder and any checkout, and no date can make an old file pass for new.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from maskmill.core import codebase
from maskmill.core.errors import InputError
from maskmill.core.files import CURVES_FILE, checksum, read_json, write_json
from maskmill.core.result import RESULT_FILE
from maskmill.scoring.outcomes import outcome_files
from maskmill.study.notebooks import Notebook
from maskmill.study.recipes.paths import ENTERED_FILE

COMPANIONS = ("controls.csv", "facts.json", "outcomes.parquet")  # written with scores.csv
SLICE_KINDS = ("configs", "tasks", "seeds")  # the folders of the tables of a part of a study
DATA_NOTEBOOK = "data"
SUFFIX = ".seal"


def content_of(path: Path) -> str | None:
    """Return a file's checksum, or None if there is no such file."""
    return checksum(path) if path.is_file() else None


def _digest(*parts: object) -> str:
    """Hash `parts` with the package's code, so that a change to the code breaks every seal."""
    text = json.dumps([codebase.package_digest(), *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def run_digest(folder: Path) -> str:
    """Return a digest of the files that gathering reads from a run's folder."""
    files = [folder / RESULT_FILE, folder / ENTERED_FILE, *outcome_files(folder).values()]
    curves = folder / CURVES_FILE
    return _digest(list(map(content_of, files)), curves.exists() and curves.stat().st_size)


def run_folders(listed: list[dict[str, Any]], runs: Path, record: Path | None) -> dict[str, Path]:
    """Return the folder of each run that a manifest lists, and of its parent, by name."""
    return {
        entry[key]: (record if record and entry["recorded"] else runs) / entry[key]
        for entry in listed
        for key in ("pretrain_run", "run")
    }


def table_inputs(
    manifest: dict[str, Any], folders: Iterable[Path], of_run: Callable[[Path], str] = run_digest
) -> str:
    """Return a digest of all that a table of scores is gathered from."""
    return _digest(manifest, list(map(of_run, folders)))


def _gathered_checksums(study_dir: Path) -> list[str | None]:
    return [content_of(study_dir / name) for name in ("study.json", "scores.csv", *COMPANIONS)]


def notebook_inputs(notebook: Notebook, study_dir: Path) -> str:
    """Return a digest of a notebook's source, its parameters and the results that it reads."""
    is_of_data = notebook.name == DATA_NOTEBOOK
    read = content_of(study_dir / "data.json") if is_of_data else _gathered_checksums(study_dir)
    return _digest(content_of(notebook.source), notebook.shared, notebook.own, read)


def report_inputs(study_dir: Path, notebooks: Sequence[Path]) -> str:
    """Return a digest of the results and the executed notebooks that the report shows."""
    return _digest(
        _gathered_checksums(study_dir), [(path.name, content_of(path)) for path in notebooks]
    )


@dataclass(frozen=True)
class Seal:
    """What one step of the analysis read and wrote."""

    inputs: str  # the digest of the step's inputs
    wrote: dict[str, str | None]  # checksums, by path from the output's folder


def seal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}{SUFFIX}")


def write_seal(output: Path, inputs: str, wrote: Iterable[Path]) -> None:
    """Seal `output`. The digest `inputs` must have been computed before the step read them."""
    checksums = {os.path.relpath(path, output.parent): content_of(path) for path in sorted(wrote)}
    write_json(seal_path(output), "seal", asdict(Seal(inputs, checksums)))


def read_seal(output: Path) -> Seal | None:
    """Return the seal of `output`, or None if it is absent or truncated."""
    with suppress(InputError, KeyError):
        content = read_json(seal_path(output), "seal")
        return Seal(content["inputs"], content["wrote"])
    return None


def check_sealed(table: Path) -> None:
    """Refuse a table that the workflow wrote, and that was cut off or edited since."""
    seal = read_seal(table.with_name("scores.csv") if table.name in COMPANIONS else table)
    if seal and table.is_file() and seal.wrote.get(table.name) != content_of(table):
        raise InputError(
            f"{table}: it was cut off or edited since the workflow wrote it. Run the study, which "
            "gathers it again. To use an edited table, copy it to another folder."
        )
