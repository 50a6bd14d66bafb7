"""The commands that the workflow's rules call. Type one to rerun or debug a job by hand."""

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from maskmill.cli.options import Cache, Threads
from maskmill.errors import InputError
from maskmill.settings import ComputeSettings, LoggerSettings

if TYPE_CHECKING:
    from maskmill.planning.paths import Paths

app = typer.Typer()
step = partial(app.command, rich_help_panel="Workflow steps")
Folder = Annotated[Path, Argument(help="A folder with a spec.json.")]
Job = Annotated[str | None, Option(help="Do only this share, such as 2-of-8. Default: all of it.")]


def _paths(folder: Path, cache: Path | None) -> "Paths":
    """For a folder of the cache, which by default is the one that it lies in."""
    from maskmill.planning.paths import Paths

    return Paths.of(cache=cache or folder.parent.parent)


def _share(job: str | None) -> tuple[int, int] | None:
    if job is None:
        return None
    if not (found := re.fullmatch(r"(\d+)-of-(\d+)", job)) or not 0 < int(found[1]) <= int(
        found[2]
    ):
        raise InputError(f"--job {job}: write it as 2-of-8.")
    return int(found[1]), int(found[2])


@step()
def download(path: Path, url: str) -> None:
    """Download one file of a data source."""
    from maskmill.data.fetch.steps import fetch_file

    fetch_file(path, url)


@step()
def link_list(listing: Path, shards: Path) -> None:
    """Cut a list of URLs into the pieces that become `shards`."""
    from maskmill.data.fetch.crawl import Crawl

    Crawl(shards).split_list(listing)


@step()
def crawl(
    shards: Path,
    img2dataset: str,
    job: Job = None,
    min_coverage: float = 0.0,
    threads: Annotated[int | None, Option(min=1, help="Links that are open at once.")] = None,
    copy: Annotated[str | None, Option(help="Fetch this Hugging Face data set instead.")] = None,
) -> None:
    """Get the images of a list of URLs."""
    from maskmill.data.fetch.steps import crawl_list

    crawl_list(shards, img2dataset, _share(job), min_coverage, threads, copy)


@step()
def download_model(name: str, file: str, models: Path) -> None:
    """Copy one file of a Hugging Face model."""
    from maskmill.data.fetch.hub import fetch

    fetch(name, file, models)


@step()
def store(
    folder: Folder,
    cache: Cache = None,
    job: Job = None,
    index_only: Annotated[bool, Option("--index-only", help="Stop after the index.")] = False,
) -> None:
    """Prepare a data set. What an earlier attempt finished is kept."""
    from maskmill.data.store.build import build_store

    build_store(folder, _paths(folder, cache), _share(job), index_only)


@step()
def screen(folder: Folder, cache: Cache = None) -> None:
    """Find the evaluation images in the pretraining data."""
    from maskmill.data.store.screen import build_screen

    build_screen(folder, _paths(folder, cache))


@step()
def features(folder: Folder, cache: Cache = None, threads: Threads = 1) -> None:
    """Run a frozen backbone over a data set's images."""
    from maskmill.data.images.build_features import build_features

    build_features(folder, _paths(folder, cache), threads)


@step()
def edits(
    folder: Folder,
    cache: Cache = None,
    threads: Threads = 1,
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
) -> None:
    """Have a frozen BERT propose other words for every word of a data set."""
    from maskmill.data.edits.build import build_edits

    compute = ComputeSettings(threads=threads, accelerator=accelerator)
    build_edits(folder, _paths(folder, cache), compute)


@step()
def pmi_groups(folder: Folder, cache: Cache = None) -> None:
    """Build a study's PMI table, and group its captions."""
    from maskmill.data.text.build_pmi import build_study_table

    build_study_table(folder, _paths(folder, cache))


@step()
def train(
    folders: Annotated[list[Path], Argument(help="Run folders. Finished ones are skipped.")],
    cache: Cache = None,
    threads: Threads = 1,
    devices: Annotated[int, Option(min=1)] = 1,
    nodes: Annotated[int, Option(min=1, help="How many machines the devices are on.")] = 1,
    workers: Annotated[int, Option(min=0)] = 0,
    micro_batch: Annotated[int | None, Option(min=1)] = None,
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto",
    checkpoint_minutes: Annotated[float, Option(min=0)] = ComputeSettings.checkpoint_minutes,
    logger: Annotated[list[str] | None, Option(help="JSON with `path` and `arguments`.")] = None,
    compile: Literal["auto", "on", "off"] = "auto",
    half_scoring: Literal["auto", "on", "off"] = "auto",
    discard_finetuned: Annotated[bool, Option("--discard-finetuned", help="Once scored.")] = False,
    srun: Annotated[bool, Option("--srun", help="srun starts one process per device.")] = False,
    wait: Annotated[bool, Option("--wait", help="Wait for another job in the folder.")] = False,
    hang_minutes: Annotated[float | None, Option(min=0, help="Default: 10 on a GPU.")] = None,
    memory_gb: Annotated[int | None, Option(min=1, help="Of each rank.")] = None,
    budget: Annotated[Path | None, Option(help="The study's budget.json.")] = None,
) -> None:
    """Pretrain, or finetune and score, as each folder's spec.json says."""
    from maskmill.runs.execute import execute

    loggers = tuple(LoggerSettings(**json.loads(text)) for text in logger or ())
    how = (devices, threads, workers, micro_batch, accelerator, precision, checkpoint_minutes)
    compute = ComputeSettings(
        *how,
        loggers,
        compile,
        nodes,
        not discard_finetuned,
        hang_minutes,
        memory_gb,
        half_scoring=half_scoring,
    )
    execute(folders, cache, compute, srun, wait, budget)


@step()
def probe(
    out: Annotated[Path, Argument(help="The folder for each rank's findings.")],
    folder: Annotated[list[Path], Option(help="A folder that jobs must write to.")],
    devices: Annotated[int, Option(min=1)] = 1,
    nodes: Annotated[int, Option(min=1)] = 1,
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    srun: Annotated[bool, Option("--srun", help="srun starts one process per device.")] = False,
) -> None:
    """Check the machines that this runs on. This is the job of `doctor`."""
    from maskmill.runs.probe import probe as check

    check(out, folder, ComputeSettings(devices, accelerator=accelerator, nodes=nodes), srun)


@step()
def scores(
    manifest: Path,
    runs: Path,
    out: Path,
    whole_study: Annotated[bool, Option("--whole-study", help="Also write controls.csv.")] = False,
    record: Annotated[Path | None, Option(help="The runs of the study's record.")] = None,
) -> None:
    """Gather the scores of the runs that a manifest lists."""
    from maskmill.runs.scores import gather

    gather(manifest, runs, out, whole_study, record)


@step()
def notebook(
    source: Path,
    study_dir: Path,
    name: Annotated[str | None, Option(help="Its name in the study. Default: the file's.")] = None,
) -> None:
    """Run a notebook on a study's scores, with the parameters that the study gives it."""
    from maskmill.files import read_json
    from maskmill.runs.notebook import run_notebook
    from maskmill.study.notebooks import Notebook

    path = study_dir / "notebooks" / f".{name or source.stem}.json"
    given = read_json(path, "manifest") if path.exists() else {"shared": {}, "own": {}}
    run_notebook(
        Notebook(name or source.stem, source, (), given["shared"], given["own"]), study_dir
    )


@step()
def report(study_dir: Path, notebooks: Annotated[list[Path] | None, Argument()] = None) -> None:
    """Join a study's executed notebooks into report.html."""
    from maskmill.analysis.report.page import write_report

    write_report(study_dir, notebooks or ())
