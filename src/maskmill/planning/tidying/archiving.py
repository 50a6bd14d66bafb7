"""A study as one zip file, which unzips to a workspace in which that study is finished.

Files are packed by name, never by what happens to lie in a folder. The workspace is first laid
out in a temporary folder, where it must give the same runs and name nothing of this machine.
"""

import html
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import nbformat

from maskmill.core import codebase
from maskmill.core.errors import InputError, warn
from maskmill.core.files import WORKFLOW_FOLDER, atomic, read_text, write_json, write_text
from maskmill.core.workspace import copy_parts, notebooks_beside
from maskmill.planning.decisions import ROUNDS_FILE
from maskmill.planning.inventory import is_shipped, outdated, sealed_files, sealed_outputs
from maskmill.planning.manifests import manifests
from maskmill.planning.plan import Plan
from maskmill.planning.record import NOTE_FILE
from maskmill.planning.tidying.portable import (
    RECORD_FOLDER,
    copy_included,
    search_path,
    write_plugins,
    write_study,
)
from maskmill.planning.tidying.usage import is_being_written
from maskmill.runs import seals
from maskmill.study.recipes.paths import STOP_FILE
from maskmill.study.recipes.specs import SPEC_FILE

_README = """\
This is the maskmill study {name}. Its report is results/{name}/report.html.

This folder is a workspace in which that study is finished. To make the figures, tables and report
again, install maskmill and type this here. It needs no data and no GPU. It runs the notebooks and
the Python files in this folder, so do it only if you trust their author.

    {variables}snakemake --cores all --forcerun scores

To analyse the same scores with maskmill's own notebooks instead:

    maskmill analyze results/{name}/scores.csv --out analysis

Each run's folder has its settings, curves, scores and outcomes, {weights} its weights.
A figure that shows examples holds images and captions of the data, under the data's licence.
"""
# Not whole folders: in a checkout, those hold the user's site file and other studies too.
_WORKSPACE_FILES = (
    "Snakefile",
    "profiles/default/config.yaml",
    "envs/conda.yaml",
    "notebooks/data.ipynb",
)
# Left out are a run's log, TensorBoard's files and the note of its plug-ins' paths.
_RUN_FILES = (
    *("spec.json", "result.json", "entered.json", "trained.json", "device-seconds.json"),
    *("curves.csv", "outcomes-*.parquet", "predictions-*"),
)
_TEXT_SUFFIXES = (".json", ".ipynb", ".html", ".csv", ".md", ".tex", ".txt")


def _readme(plan: Plan, weights: bool) -> str:
    folders = os.pathsep.join(f"$PWD/{folder}" for folder in search_path())
    return _README.format(
        name=plan.name,
        variables=f'PYTHONPATH="{folders}" ' if folders else "",
        weights="and" if weights else "but not",
    )


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy2(source, target)


def _run_folders(plan: Plan) -> dict[Path, Path]:
    """Return the folder of each run and imported model, by its place in the archive."""
    folders = {}
    for name in {run.name for run in (*plan.runs, *(cell.recipe.parent for cell in plan.cells))}:
        if plan.record.runs and name in plan.record.names:
            folders[Path(RECORD_FOLDER, "runs", name)] = plan.record.runs / name
        # Of a recorded run, the weights are here if anywhere.
        if (plan.paths.runs / name / "result.json").exists():
            folders[Path("results/runs", name)] = plan.paths.runs / name
    return dict(sorted(folders.items()))


def _stage_results(plan: Plan, root: Path) -> None:
    """Copy the runs without their weights, and what the workflow wrote for the study."""
    for place, run in _run_folders(plan).items():
        for path in (path for pattern in _RUN_FILES for path in run.glob(pattern)):
            _copy(path, root / place / path.name)
    for folder in (plan.paths.runs / name for name in plan.stopped):
        for name in (SPEC_FILE, STOP_FILE) if (folder / STOP_FILE).exists() else ():
            _copy(folder / name, root / "results/runs" / folder.name / name)
    if note := plan.record.note():
        write_text(root / RECORD_FOLDER / NOTE_FILE, f"{note}\n")
    out = root / "results" / plan.name
    written = {*sealed_files(plan.out), *map(seals.seal_path, sealed_outputs(plan.out))}
    # The playground's list of the user's files is written again when the study next starts.
    written |= {each.path for each in manifests(plan) if each.path.name != ".strategies.json"}
    for path in filter(Path.is_file, written):
        _copy(path, out / path.relative_to(plan.out))
    plan.rounds.decisions.write(out / ROUNDS_FILE)
    # With these digests, the user's own data names the same runs though it is not there.
    if plan.data.tables:
        tables = {
            name: {key: value for key, value in table.items() if key != "paths"}
            for name, table in plan.data.tables.items()
        }
        write_json(out / "inputs.json", "manifest", {"tables": tables})


def _stage_notebooks(plan: Plan, root: Path) -> None:
    for notebook in plan.notebooks(notebooks_beside(plan.shipped_dir)):
        target = root / "notebooks" / f"{notebook.name}.ipynb"
        if is_shipped(notebook):
            _copy(notebook.source, target)
            continue
        document = nbformat.reads(read_text(notebook.source), 4)
        document.metadata = {}
        for cell in document.cells:  # Saved outputs may show anything that their author looked at.
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        write_text(target, nbformat.writes(document))


def _local_paths(plan: Plan) -> re.Pattern[bytes]:
    """Return a pattern for the folders of this machine that the study's files may mention."""
    folders = [Path.home(), Path.cwd(), Path(sys.prefix), Path(sys.base_prefix), codebase.PACKAGE]
    folders += [plan.file.parent, plan.paths.results, plan.paths.cache, plan.paths.data]
    folders += [path.parent for data in plan.data.sets.values() for path in data.paths.values()]
    folders += [Path(own.file).parent for own in (plan.study.own | plan.study.plugins).values()]
    names = {str(form) for each in folders for form in (each.absolute(), each.resolve())} - {"/"}
    names |= {html.escape(name).replace("&#x27;", "&#39;") for name in names}
    listed = b"|".join(re.escape(os.fsencode(name)) for name in sorted(names, key=len)[::-1])
    # Inside a longer path, or in an image's base64, the same letters mean something else.
    return re.compile(rb"(?:(?<![\w/+.-])|(?<=\\n)|(?<=file://))(?:%b)(?![\w+=-])" % listed)


def _remove_local_names(plan: Plan, root: Path) -> None:
    """Take this machine's folders and name out of results. Refuse code that has a folder in it."""
    folders = _local_paths(plan)
    host = re.compile(rb"(?<![\w/+<.-])%b(?![\w/+=>-])" % re.escape(socket.gethostname().encode()))
    for path in filter(Path.is_file, sorted(root.rglob("*"))):
        place = path.relative_to(root)
        is_result = place.parts[0] in ("results", RECORD_FOLDER) and place.name != "spec.json"
        if path.suffix not in (*_TEXT_SUFFIXES, ".py", ".yaml"):
            continue
        content = path.read_bytes()
        if is_result:
            cleaned = folders.sub(b"FOLDER", content)
            if path.suffix in (".ipynb", ".html"):  # Only a notebook can print the host's name.
                cleaned = host.sub(b"HOST", cleaned)
            if cleaned != content:
                path.write_bytes(cleaned)
        elif found := folders.search(content):
            raise InputError(
                f"{place} would give away the folder {os.fsdecode(found[0])}, and would not work "
                "elsewhere. Write a relative path in your file, and run the study again."
            )


def _try_out(plan: Plan, root: Path) -> None:
    """Refuse the workspace in `root` unless it has the same runs, and the user's notebooks run."""
    # A new process has none of the user's modules loaded, and finds only those in the archive.
    folders = [codebase.PACKAGE.parent, *(root / folder for folder in search_path())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}

    def refusal(cause: str) -> InputError:
        return InputError(
            "The archive would not work elsewhere. Name each file of yours that it needs with "
            f"--include.\n{cause.replace(f'{root}/', '').strip()}"
        )

    def maskmill(*arguments: str) -> str:
        command = [sys.executable, "-m", "maskmill", *arguments]
        done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise refusal(done.stderr)
        return done.stdout

    theirs = {run["name"] for run in json.loads(maskmill("status", "--json"))["runs"]}
    if theirs != {run.name for run in plan.runs}:
        plugins = (plan.study.own | plan.study.plugins).values()
        read = [os.path.relpath(path) for plugin in plugins for path in plugin.paths.values()]
        raise refusal(f"Its study has other runs. Your plug-ins use {', '.join(read) or 'files'}.")
    for notebook in plan.notebooks(notebooks_beside(plan.shipped_dir)):
        if not is_shipped(notebook):
            maskmill("notebook", f"notebooks/{notebook.name}.ipynb", f"results/{plan.name}")


def _weights(plan: Plan) -> Iterator[tuple[Path, Path]]:
    """Yield each file of weights or embeddings, after its place in the archive."""
    folders = _run_folders(plan)
    with_weights = set()
    for place, run in folders.items():
        for path in sorted(run.glob("*.safetensors")):
            with_weights.add(run.name)
            yield place / path.name, path
    trained = {run.name for run in plan.runs if run.seed is not None}
    if lacking := trained - with_weights:
        warn(f"{len(lacking)} of {len(trained)} trained runs have kept no weights.")


def _require_finished(plan: Plan) -> None:
    report = plan.out / "report.html"
    if is_being_written(plan.out / WORKFLOW_FOLDER):
        raise InputError(f"{plan.out}: this study is running. Archive it when it has ended.")
    if not report.is_file():
        raise InputError(f"{report}: there is no such report. Run the study to its end first.")
    if report in outdated(plan, notebooks_beside(plan.shipped_dir)).outputs:
        raise InputError(
            f"{report}: the study, a notebook or maskmill has changed since this was written. "
            "Run the study again, which keeps its finished runs, and then archive it."
        )


def _check_destination(out: Path, folder: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".zip" or out.is_dir():
        raise InputError(f"--out {out}: name a file that ends in .zip.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--out {out}: this is inside the study's folder. Name another place.")
    if out.exists() and not overwrite:
        raise InputError(
            f"--out {out}: this file exists, and may hold runs that you no longer have. Name "
            "another, or add --overwrite."
        )


def write_archive(
    plan: Plan, out: Path, weights: bool, included: Sequence[Path], overwrite: bool
) -> list[Path]:
    """Write a finished study to the zip `out`, with the user's `included` files. List its files."""
    _check_destination(out, plan.out, overwrite)
    _require_finished(plan)
    with tempfile.TemporaryDirectory() as scratch, atomic(out.absolute()) as partial:
        root = Path(scratch, plan.name)
        copy_parts(_WORKSPACE_FILES, root)
        copy_included(included, root)
        study = write_study(plan, root)
        write_text(root / "config/config.yaml", f"study: {json.dumps(str(study))}\n")
        write_text(root / "README.txt", _readme(plan, weights))
        write_plugins(plan, root)
        _stage_notebooks(plan, root)
        _stage_results(plan, root)
        _remove_local_names(plan, root)
        files = {path.relative_to(root): path for path in sorted(root.rglob("*")) if path.is_file()}
        if weights:
            files.update(_weights(plan))
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped:
            for place, path in files.items():
                # Weights hardly shrink, and deflating them would take minutes.
                method = zipfile.ZIP_STORED if path.suffix == ".safetensors" else None
                zipped.write(path, plan.name / place, method)
        _try_out(plan, root)
    return list(files)
