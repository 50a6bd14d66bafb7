"""The commands that the workflow's rules call. Type one to rerun or debug a job by hand."""

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from maskmill.cli.options import Cache, Threads
from maskmill.core.errors import InputError
from maskmill.core.settings import ComputeSettings, LoggerSettings

if TYPE_CHECKING:
    from maskmill.study.recipes.paths import Paths

app = typer.Typer()
step = partial(app.command, rich_help_panel="Workflow steps")
Folder = Annotated[Path, Argument(help="A folder with a spec.json that says what to build.")]
JobShare = Annotated[
    str | None, Option(help="Do only this share of the work, such as 2-of-8. Default: all of it.")
]
Shards = Annotated[Path, Argument(help="The source's folder of shards, such as cc3m/cc3m-shards.")]
StudyDir = Annotated[Path, Argument(help="The study's folder, under the results.")]
Accelerator = Annotated[
    Literal["auto", "cpu", "cuda"],
    Option(help="The kind of device to run on. auto uses a GPU if there is one."),
]
HangMinutes = Annotated[
    float | None,
    Option(min=0, help="End the job after so many idle minutes. Default: 10 on a GPU."),
]
Devices = Annotated[int, Option(min=1, help="The number of processes, one per GPU, on all nodes.")]
Nodes = Annotated[int, Option(min=1, help="The number of machines that the devices are on.")]
Srun = Annotated[
    bool, Option("--srun", help="Set this if srun has started one process per device.")
]


def _paths(folder: Path, cache: Path | None) -> "Paths":
    """Return the paths for building `folder`. By default the cache is the one that contains it."""
    from maskmill.study.recipes.paths import Paths

    return Paths.of(cache=cache or folder.parent.parent)


def _parse_share(job: str | None) -> tuple[int, int] | None:
    """Convert "2-of-8" to (2, 8)."""
    if job is None:
        return None
    match = re.fullmatch(r"(\d+)-of-(\d+)", job)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise InputError(f"--job {job}: write it as 2-of-8.")
    return int(match[1]), int(match[2])


@step()
def download(
    path: Annotated[Path, Argument(help="Where to put the file. It must end in SOURCE/NAME.")],
    url: Annotated[str, Argument(help="The address to download it from.")],
) -> None:
    """Download one file of a data source."""
    from maskmill.runs.prepare import fetch_file

    fetch_file(path, url)


@step()
def link_list(
    listing: Annotated[Path, Argument(help="The file that lists the URLs and their captions.")],
    shards: Shards,
) -> None:
    """Split a list of URLs into pieces, one for each shard that a crawl will write."""
    from maskmill.data.fetch.crawl import Crawl

    Crawl(shards).split_list(listing)


@step()
def crawl(
    shards: Shards,
    img2dataset: Annotated[str, Argument(help="The img2dataset executable.")],
    job: JobShare = None,
    min_coverage: Annotated[
        float, Option(help="Fail if less than this share of the listed images can be fetched.")
    ] = 0.5,
    threads: Annotated[
        int | None, Option(min=1, help="The number of images that are downloaded at once.")
    ] = None,
    copy: Annotated[
        str | None, Option(help="Download this Hugging Face data set's shards instead of crawling.")
    ] = None,
) -> None:
    """Download the images of a list of URLs."""
    from maskmill.runs.prepare import crawl_list

    crawl_list(shards, img2dataset, _parse_share(job), min_coverage, threads, copy)


@step()
def download_model(
    name: Annotated[str, Argument(help="The model's name on Hugging Face.")],
    file: Annotated[str, Argument(help="The file to download, such as config.json.")],
    models: Annotated[Path, Argument(help="The folder in which downloaded models are kept.")],
) -> None:
    """Download one file of a Hugging Face model."""
    from maskmill.data.fetch.hub import fetch

    fetch(name, file, models)


@step()
def store(
    folder: Folder,
    cache: Cache = None,
    job: JobShare = None,
    index_only: Annotated[
        bool,
        Option("--index-only", help="Only number the examples, for the jobs that share the rest."),
    ] = False,
) -> None:
    """Prepare a data set for training. Work that an earlier attempt finished is kept."""
    from maskmill.runs.prepare import build_store

    build_store(folder, _paths(folder, cache), _parse_share(job), index_only)


@step()
def screen(folder: Folder, cache: Cache = None) -> None:
    """Find the evaluation images in the pretraining data, so that pretraining leaves them out."""
    from maskmill.runs.prepare import build_screen

    build_screen(folder, _paths(folder, cache))


@step()
def features(
    folder: Folder,
    cache: Cache = None,
    threads: Threads = 1,
    accelerator: Accelerator = "auto",
    hang_minutes: HangMinutes = None,
) -> None:
    """Run a frozen backbone over a data set's images."""
    from maskmill.runs.prepare import build_features

    build_features(folder, _paths(folder, cache), threads, accelerator, hang_minutes)


@step()
def edits(
    folder: Folder,
    cache: Cache = None,
    threads: Threads = 1,
    accelerator: Accelerator = "auto",
    hang_minutes: HangMinutes = None,
) -> None:
    """Have a frozen BERT propose replacements for every word of a data set."""
    from maskmill.runs.prepare import build_edits

    compute = ComputeSettings(threads=threads, accelerator=accelerator, hang_minutes=hang_minutes)
    build_edits(folder, _paths(folder, cache), compute)


@step()
def pmi_groups(folder: Folder, cache: Cache = None) -> None:
    """Build a study's PMI table, and split its captions into the table's n-grams."""
    from maskmill.runs.prepare import build_study_table

    build_study_table(folder, _paths(folder, cache))


@step()
def train(
    folders: Annotated[list[Path], Argument(help="Run folders. Finished ones are skipped.")],
    cache: Cache = None,
    threads: Threads = 1,
    devices: Devices = 1,
    nodes: Nodes = 1,
    workers: Annotated[
        int, Option(min=0, help="The number of data loader processes per device.")
    ] = 0,
    micro_batch: Annotated[
        int | None, Option(min=1, help="The most examples that a device processes at a time.")
    ] = None,
    accelerator: Accelerator = "auto",
    precision: Annotated[
        Literal["auto", "32-true", "bf16-mixed"],
        Option(help="The precision of training. auto uses bf16 on a GPU that supports it."),
    ] = "auto",
    checkpoint_minutes: Annotated[
        float, Option(min=0, help="The minutes between the checkpoints that a run resumes from.")
    ] = ComputeSettings.checkpoint_minutes,
    logger: Annotated[
        list[str] | None,
        Option(help="A Lightning logger, as JSON with the keys `path` and `arguments`."),
    ] = None,
    compile: Annotated[
        Literal["auto", "on", "off"], Option(help="Whether to use torch.compile.")
    ] = "auto",
    half_scoring: Annotated[
        Literal["auto", "on", "off"],
        Option(help="Whether to score retrieval pairs in fp16, and recheck close ones in fp32."),
    ] = "auto",
    discard_finetuned: Annotated[
        bool, Option("--discard-finetuned", help="Do not keep finetuned weights after scoring.")
    ] = False,
    srun: Srun = False,
    wait: Annotated[
        bool, Option("--wait", help="If another job is using a folder, wait instead of failing.")
    ] = False,
    hang_minutes: HangMinutes = None,
    memory_gb: Annotated[
        int | None,
        Option(min=1, help="The host memory of each process. Default: its share of the machine's."),
    ] = None,
    runs_per_gpu: Annotated[
        int | None,
        Option(min=1, help="How many jobs share a GPU. Default: by their memory and the CPUs."),
    ] = None,
    budget: Annotated[
        Path | None, Option(help="The study's budget.json. Training stops when that is used up.")
    ] = None,
    may_diverge: Annotated[
        bool, Option("--may-diverge", help="Go on to the next run if one diverges, as in a search.")
    ] = False,
) -> None:
    """Pretrain, or finetune and score, as each folder's spec.json says."""
    from maskmill.runs.execute import execute

    compute = ComputeSettings(
        devices=devices,
        threads=threads,
        workers=workers,
        micro_batch=micro_batch,
        accelerator=accelerator,
        precision=precision,
        checkpoint_minutes=checkpoint_minutes,
        loggers=tuple(LoggerSettings(**json.loads(text)) for text in logger or ()),
        compile=compile,
        half_scoring=half_scoring,
        nodes=nodes,
        keep_finetuned_weights=not discard_finetuned,
        hang_minutes=hang_minutes,
        memory_gb=memory_gb,
        runs_per_gpu=runs_per_gpu,
    )
    execute(folders, cache, compute, srun, wait, budget, may_diverge)


@step()
def probe(
    out: Annotated[Path, Argument(help="The folder to which each process writes its findings.")],
    folder: Annotated[
        list[Path], Option(help="A folder that jobs must be able to write to. Repeatable.")
    ],
    devices: Devices = 1,
    nodes: Nodes = 1,
    accelerator: Accelerator = "auto",
    srun: Srun = False,
) -> None:
    """Check the machines that this command runs on. `maskmill doctor` runs it as a job."""
    from maskmill.cluster.probe import probe as check

    check(out, folder, ComputeSettings(devices, accelerator=accelerator, nodes=nodes), srun)


@step()
def scores(
    manifest: Annotated[Path, Argument(help="The JSON file that lists the runs.")],
    runs: Annotated[Path, Argument(help="The folder that holds the runs' folders.")],
    out: Annotated[Path, Argument(help="The CSV file to write.")],
    whole_study: Annotated[
        bool,
        Option("--whole-study", help="Also write controls.csv, facts.json and outcomes.parquet."),
    ] = False,
    record: Annotated[
        Path | None, Option(help="A second folder of runs, which `maskmill record` wrote.")
    ] = None,
) -> None:
    """Gather the scores of the runs that a manifest lists."""
    from maskmill.runs.scores import gather

    gather(manifest, runs, out, whole_study, record)


@step()
def notebook(
    source: Annotated[Path, Argument(help="The .ipynb file to run.")],
    study_dir: StudyDir,
    name: Annotated[
        str | None, Option(help="The notebook's name in the study. Default: the file's name.")
    ] = None,
) -> None:
    """Run a notebook on a study's scores, with the parameters that the study gives it."""
    from maskmill.analysis.report.notebook import run_notebook
    from maskmill.core.files import read_json
    from maskmill.study.notebooks import Notebook

    name = name or source.stem
    path = study_dir / "notebooks" / f".{name}.json"
    parameters = read_json(path, "manifest") if path.exists() else {"shared": {}, "own": {}}
    run_notebook(Notebook(name, source, (), parameters["shared"], parameters["own"]), study_dir)


@step()
def report(
    study_dir: StudyDir,
    notebooks: Annotated[
        list[Path] | None, Argument(help="The executed notebooks, in order.")
    ] = None,
) -> None:
    """Join a study's executed notebooks into report.html."""
    from maskmill.analysis.report.page import write_report

    write_report(study_dir, notebooks or ())
