"""A study as one zip file, and rebuilding its report from that file on another machine.

The zip is laid out as a workspace is: results/STUDY, results/runs and notebooks. Its folder
`study` has the study's file, for the reader.
"""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from maskmill.errors import InputError, warn
from maskmill.files import WORKFLOW_FOLDER, atomic, json_text, read_json
from maskmill.planning import seals
from maskmill.planning.inventory import outdated
from maskmill.planning.plan import Plan
from maskmill.runs.origins import read_origin
from maskmill.runs.result import RESULT_FILE
from maskmill.runs.scores import PARTIAL_FOLDER
from maskmill.study.notebooks import Notebook
from maskmill.tidying.usage import is_being_written
from maskmill.workspace import notebooks_beside, shipped

ARCHIVE_FILE = "archive.json"
_README = """\
This is the maskmill study {name}. Its report is results/{name}/report.html.

To rebuild the report, install maskmill and type this in the present folder. It needs no data and no
GPU. It runs the notebooks in notebooks/, so do it only if you trust their author.

    maskmill rebuild .

To analyse the same scores with maskmill's own notebooks instead:

    maskmill analyze results/{name}/scores.csv --out analysis

results/runs has each run's settings, curves, scores and outcomes, {weights} its weights.
A figure that shows examples holds images and captions of the data, under the data's licence.
"""


def _files_in(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.rglob("*")) if path.is_file())


def _study_files(folder: Path) -> Iterator[Path]:
    for path in _files_in(folder):
        parts = path.relative_to(folder).parts
        is_scratch = {".ipynb_checkpoints", "__pycache__"} & set(parts)
        if parts[0] not in (PARTIAL_FOLDER, WORKFLOW_FOLDER) and not is_scratch:
            yield path


def _run_files(run: Path, weights: bool) -> Iterator[Path]:
    for path in _files_in(run):
        is_weights = path.suffix == ".safetensors"
        if not path.name.startswith(".") and (weights or not is_weights):
            yield path


def _notebook_names(folder: Path) -> list[str]:
    return read_json(folder / ".report.json", "manifest")["notebooks"]


def _notebook_files(folder: Path, sources: dict[str, Path]) -> dict[str, Path]:
    """Return the notebooks, and the user's files that they read, by their names in the zip."""
    files = {}
    for name in _notebook_names(folder):
        executed = folder / "notebooks" / f"{name}.ipynb"
        source = sources.get(name, executed)  # The executed copy runs as well as its source.
        files[f"notebooks/{name}.ipynb"] = source
        seal = seals.read_seal(executed)
        for relative in seal.used if seal and name in sources else ():
            place = os.path.normpath(f"notebooks/{relative}")
            if place.startswith(".."):
                place = f"notebooks/{Path(relative).name}"
            files[place] = source.parent / relative
    return files


def _require_finished(folder: Path, plan: Plan | None, notebooks_dir: Path) -> None:
    report = folder / "report.html"
    if is_being_written(folder / WORKFLOW_FOLDER):
        raise InputError(f"{folder}: this study is running. Archive it when it has ended.")
    if not report.is_file() or not (folder / ".report.json").is_file():
        raise InputError(f"{report}: there is no such report. Run the study to its end first.")
    if plan is None:
        warn(f"{folder}: its study file is gone, so it is archived as it last ran.")
    elif plan.out / report.name in outdated(plan, notebooks_dir).outputs:
        raise InputError(
            f"{report}: the study, a notebook or maskmill has changed since this was written. "
            "Run the study again, which keeps its finished runs, and then archive it."
        )


def write_archive(folder: Path, plan: Plan | None, out: Path, weights: bool = False) -> list[str]:
    """Write the study whose results are in `folder` to the zip `out`. Return the names in it.

    `plan` is of the study's file as it is today, or None if that is gone.
    """
    if out.suffix.lower() != ".zip" or out.is_dir():
        raise InputError(f"--out {out}: name a file that ends in .zip.")
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"--out {out}: this is inside the study's folder. Name another place.")
    name = folder.name
    origin = read_origin(folder.parent, name) or {}
    notebooks_dir = shipped("notebooks").absolute()
    if Path(origin.get("shipped", "")).is_absolute():
        notebooks_dir = notebooks_beside(Path(origin["shipped"]))
    _require_finished(folder, plan, notebooks_dir)

    sources = {each.name: each.source for each in plan.notebooks(notebooks_dir)} if plan else {}
    files = _notebook_files(folder, sources)
    files |= {f"results/{name}/{path.relative_to(folder)}": path for path in _study_files(folder)}
    listed = read_json(folder / "study.json", "manifest")["runs"]
    runs = seals.run_folders(listed, folder.parent / "runs", plan.record.runs if plan else None)
    for run in runs.values():
        for path in _run_files(run, weights):
            files[f"results/runs/{run.name}/{path.relative_to(run)}"] = path
    without_weights = [
        run
        for run in runs.values()
        if (run / RESULT_FILE).exists() and not any(run.glob("*.safetensors"))
    ]
    if weights and without_weights:
        warn(f"{len(without_weights)} of {len(runs)} runs have kept no weights of their own.")
    if Path(origin.get("study", "")).is_file():
        files[f"study/{name}.yaml"] = Path(origin["study"])

    texts = {
        "README.txt": _README.format(name=name, weights="and" if weights else "but not"),
        ARCHIVE_FILE: json_text("archive", {"study": name, "weights": weights}),
    }
    with (
        atomic(out) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        for place, text in texts.items():
            archive.writestr(f"{name}/{place}", text)
        for place, path in files.items():
            # Weights hardly shrink, and deflating them would take minutes.
            method = zipfile.ZIP_STORED if path.suffix == ".safetensors" else None
            archive.write(path, f"{name}/{place}", method)
    return [*texts, *files]


def rebuild_report(root: Path) -> Path:
    """Run the notebooks of the unpacked archive in `root` again. Return the report's path."""
    from maskmill.analysis.report.analyse import build_report

    if not (root / ARCHIVE_FILE).is_file():
        below = [path.parent for path in sorted(root.glob(f"*/{ARCHIVE_FILE}"))]
        fix = f"Did you mean {below[0]}?" if below else "Unzip the archive, and name its folder."
        raise InputError(f"{root}: there is no {ARCHIVE_FILE} here. {fix}")
    root = root.absolute()
    folder = root / "results" / read_json(root / ARCHIVE_FILE, "archive")["study"]
    notebooks = []
    for name in _notebook_names(folder):
        given = read_json(folder / f"notebooks/.{name}.json", "manifest")
        source = root / f"notebooks/{name}.ipynb"
        notebooks.append(Notebook(name, source, shared=given["shared"], own=given["own"]))
    # A notebook may import a module that lay beside it, by a path that was the author's.
    search_path = [str(root / "notebooks"), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    return build_report(notebooks, folder)
