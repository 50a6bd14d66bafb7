"""The site file: a cluster, and where things go on it. Nothing in it renames a run."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _minutes(value: Any) -> int:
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


def _expanded(path: str) -> str:
    if unset := re.search(r"\$\{?(\w+)", path := os.path.expandvars(path)):
        raise ValueError(f"the variable {unset[1]} is not set. Export it, or write the path out.")
    return path


def _word(value: Any) -> Any:
    return str(value) if type(value) is int else value  # Accounts are often numbers.


def _joined(value: Any) -> Any:
    """Nodes may come as a list, or as text with commas or spaces between them."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    return (re.sub(r"[,\s]+", ",", text.strip()) or None) if isinstance(text, str) else text


Nodes = Annotated[str, Field(pattern=r"^[\w.,\[\]-]+$")]
Word = Annotated[Annotated[str, Field(pattern=r"^[\w.,@+-]+$")], BeforeValidator(_word)]
Count = Annotated[int, Field(strict=True, ge=1)]
Folder = Annotated[str, AfterValidator(_expanded)]


class Site(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    account: Word | None = None
    partition: Word | None = None
    cpu_partition: Word | None = None
    qos: Word | None = None
    gpu_type: Word | None = None
    constraint: str | None = None
    gpus_per_node: Count = 8
    cpus_per_gpu: Count = 8
    memory_gb_per_gpu: Count = 48
    pretrain_gpus: Count | None = None
    finetune_gpus: Count | None = None
    time_limit: Annotated[str, BeforeValidator(lambda value: f"{_minutes(value)}m")] = "240m"
    warning_seconds: Count = 300
    attempts: Count = 3
    hang_minutes: Annotated[float, Field(strict=True, gt=0, le=10_000)] | None = None
    max_jobs: Count | None = None
    exclude: Annotated[Nodes | None, BeforeValidator(_joined)] = None
    poll_seconds: Count = 30
    setup: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda v: v.splitlines() if isinstance(v, str) else v or ()),
    ] = ()
    results: Folder | None = None
    data: Folder | None = None
    cache: Folder | None = None
    mirrors: dict[str, str] = Field(default_factory=dict)
    keep_finetuned_weights: bool = True
    check_disk: bool = True

    @property
    def minutes(self) -> int:
        return _minutes(self.time_limit)

    @property
    def warning(self) -> int:
        """Slurm may warn up to a minute early, so a short limit gets a short warning."""
        return min(self.warning_seconds, 15 * self.minutes)
