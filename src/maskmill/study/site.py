"""The site file: a cluster, and where things go on it. Nothing in it renames a run."""

import os
import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _parse_minutes(value: Any) -> int:
    """Convert a duration such as 90m, 4h, 2d or 1-04:00:00 to whole minutes."""
    text = str(value).strip().lower()
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mhd])[a-z]*", text):
        minutes = float(found[1]) * {"m": 1, "h": 60, "d": 1440}[found[2]]
    elif found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):\d\d", text):
        minutes = int(found[1] or 0) * 1440 + int(found[2]) * 60 + int(found[3])
    else:
        # To Slurm, 4:00 is four minutes, and 240 is minutes too. Few people mean that.
        raise ValueError(f"{value!r} is not a clear duration. Write it as 90m, 4h, 2d or 04:00:00.")
    if minutes < 2:
        raise ValueError(f"{value} leaves no time to start and to save. Give at least 2m.")
    return int(minutes)


def _expand_variables(path: str) -> str:
    path = os.path.expandvars(path)
    if unset := re.search(r"\$\{?(\w+)", path):
        raise ValueError(f"the variable {unset[1]} is not set. Export it, or write the path out.")
    return path


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value  # Accounts are often numbers.


def _join_nodes(value: Any) -> Any:
    """Join nodes with commas. They may come as a list, or as text with commas or spaces."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return (re.sub(r"[,\s]+", ",", text.strip()) or None) if isinstance(text, str) else text


# maskmill sets these options of sbatch itself, or could not follow a job that has them.
_OUR_OPTIONS = (
    *("job-name", "comment", "output", "error", "wrap", "export", "chdir", "signal", "dependency"),
    *("time", "nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "gres", "gpus"),
    *("gpus-per-node", "gpus-per-task", "array", "wait", "test-only", "quiet"),
)


def _split_options(value: Any) -> Any:
    """Return options of sbatch as quoted `--name=value`. They come as a list, or as one text."""
    if not isinstance(value, str | list | tuple):
        return value or ()
    options: list[str] = []
    for text in [value] if isinstance(value, str) else value:
        for word in shlex.split(str(text)):
            if re.match(r"--\w", word):
                options.append(word)
            elif options and "=" not in options[-1] and not word.startswith("-"):
                options[-1] += f"={word}"
            else:
                raise ValueError(f"{word}: write each option in full, as in --reservation=NAME.")
    for name in (option[2:].partition("=")[0] for option in options):
        if "clusters".startswith(name):
            raise ValueError(
                "with --clusters, the other commands of Slurm would not see the jobs. Put "
                "`export SLURM_CLUSTERS=NAME` in your shell's profile, which they all follow."
            )
        if any(ours.startswith(name) for ours in _OUR_OPTIONS):  # sbatch takes abbreviations.
            raise ValueError(
                f"--{name} is maskmill's to set, by this file's other keys. Remove it."
            )
    return [shlex.quote(option) for option in options]  # A queued job reads them again.


Options = Annotated[tuple[str, ...], BeforeValidator(_split_options)]
Nodes = Annotated[str, Field(pattern=r"^[\w.,\[\]-]+$")]
Word = Annotated[Annotated[str, Field(pattern=r"^[\w.,@+-]+$")], BeforeValidator(_number_as_text)]
Count = Annotated[int, Field(strict=True, ge=1)]
Folder = Annotated[str, AfterValidator(_expand_variables)]


class Site(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    """The version of the site file's format."""
    account: Word | None = None
    """The Slurm account. Null leaves it to Slurm."""
    partition: Word | None = None
    """The partition for GPU jobs. Null leaves it to Slurm."""
    qos: Word | None = None
    """The Slurm quality of service. Null leaves it to Slurm."""
    gpu_type: Word | None = None
    """The type of GPU to ask for, such as `a100`."""
    constraint: str | None = None
    """A Slurm constraint for GPU jobs."""
    sbatch: Options = ()
    """Further options of `sbatch` for GPU jobs, such as `[--reservation=ours]`."""
    cpu_account: Word | None = None
    """The account for jobs without a GPU. Null takes `account`."""
    cpu_partition: Word | None = None
    """The partition for jobs without a GPU. Null leaves it to Slurm."""
    cpu_qos: Word | None = None
    """The quality of service for jobs without a GPU. Null takes `qos`."""
    cpu_constraint: str | None = None
    """A Slurm constraint for jobs without a GPU."""
    cpu_sbatch: Options = ()
    """Further options of `sbatch` for jobs without a GPU."""
    cpu_memory_gb: Count | None = None
    """The memory of a job without a GPU, or of each of its training processes, in GB. Null means 4,
    and 16 for a PMI table."""
    gpus_per_node: Count = 8
    """The GPUs in one node. A job runs one process per GPU."""
    cpus_per_gpu: Count = 8
    """The CPU cores to ask for with each GPU. The shipped site file sets 24, for `paper`."""
    memory_gb_per_gpu: Count = 48
    """The host memory to ask for with each GPU, in GB."""
    pretrain_gpus: Count | None = None
    """The GPUs for one pretraining run. Null takes the study's number. Gradient accumulation keeps
    the study's batch size."""
    finetune_gpus: Count | None = None
    """The GPUs for one finetuning run. Null takes the study's number."""
    time_limit: Annotated[str, BeforeValidator(lambda value: f"{_parse_minutes(value)}m")] = "240m"
    """The time limit of every job, written as `90m`, `4h`, `2d` or `04:00:00`. A longer run
    continues in the next job."""
    warning_seconds: Count = 300
    """How long before the time limit a job saves and ends. At most a quarter of the limit is
    used."""
    attempts: Count = 3
    """How many attempts in a row a job may make without progress, before the workflow gives up on
    it."""
    hang_minutes: Annotated[float, Field(strict=True, gt=0, le=10_000)] | None = None
    """A job that runs a model, and makes no progress for this long, is ended. Null means 10
    on a GPU, and no limit on a CPU. This also applies without Slurm."""
    max_jobs: Count | None = None
    """The most jobs of this results folder in the queue at once, counting the two of `maskmill
    submit`. Null means no limit."""
    exclude: Annotated[Nodes | None, BeforeValidator(_join_nodes)] = None
    """Nodes that no job may use, as a list or in the form `gpu[01-04]`."""
    poll_seconds: Count = 30
    """How often the workflow asks Slurm about its jobs."""
    setup: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda v: v.splitlines() if isinstance(v, str) else v or ()),
    ] = ()
    """Shell lines to run at the start of each job, such as `module load cuda`."""
    results: Folder | None = None
    """The folder for what must last: specs, scores, curves and weights. This also applies without
    Slurm."""
    data: Folder | None = None
    """The folder for the data sets' source files, which may be purged. This also applies without
    Slurm."""
    cache: Folder | None = None
    """The folder for stores, downloaded models and resume checkpoints, which may be purged. This
    also applies without Slurm."""
    mirrors: dict[str, str] = Field(default_factory=dict)
    """Other URLs or local paths for the data sets' files. This also applies without Slurm. See
    docs/fetching.md#using-mirrors-and-local-copies."""
    keep_finetuned_weights: bool = True
    """If false, finetuned weights are deleted once they have been scored. This also applies without
    Slurm."""
    check_disk: bool = True
    """If false, the workflow does not compare its disk estimate with the free space before it
    queues jobs."""

    @property
    def minutes(self) -> int:
        """The time limit of a job, in minutes."""
        return _parse_minutes(self.time_limit)

    @property
    def warning(self) -> int:
        """How many seconds before its time limit a job is told to save and stop.

        This is at most a quarter of the limit, since Slurm may send the signal a minute early.
        """
        return min(self.warning_seconds, 15 * self.minutes)
