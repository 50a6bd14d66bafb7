"""Carrying out run folders: skip the finished, start the ranks, hold the lease, leave a result.

Nothing heavy is imported until a run turns out to be unfinished.
"""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from maskmill.errors import MaskmillError
from maskmill.files import lease, write_json
from maskmill.settings import ComputeSettings, plain
from maskmill.study.places import RECEIPT_FILE, RESULT_FILE, Places
from maskmill.study.progress import PROGRESS_FILE, mark_failed
from maskmill.study.recipes import FinetuneRecipe, PretrainRecipe, read_spec

_RECORDED_PACKAGES = ("maskmill", "torch", "pytorch-lightning", "numpy", "pillow")


def carry_out(folders: Sequence[Path], cache: Path | None, compute: ComputeSettings) -> None:
    folders = [folder.absolute() for folder in folders]
    unfinished = [folder for folder in folders if not (folder / RESULT_FILE).exists()]
    if unfinished and compute.devices > 1 and "RANK" not in os.environ:
        _launch_ranks(compute.devices)
    else:
        for folder in unfinished:
            _one(folder, Places.of(results=folder.parent.parent, cache=cache), compute)
    for folder in folders:
        (folder / RECEIPT_FILE).touch()


def _launch_ranks(devices: int) -> None:
    """Run this same command once per device."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        torchrun([*local, f"--nproc-per-node={devices}", "-m", "maskmill", *sys.argv[1:]])
    except ChildFailedError:
        raise MaskmillError("One of this job's processes failed. Its message is above.") from None


def _one(folder: Path, places: Places, compute: ComputeSettings) -> None:
    recipe: Any = read_spec(folder, PretrainRecipe, FinetuneRecipe)

    from maskmill.stages import finetune, pretrain
    from maskmill.training import hardware

    hardware.join_ranks(compute)
    leader = hardware.rank() == 0
    with lease(folder) if leader else nullcontext():
        hardware.barrier()
        if (folder / RESULT_FILE).exists():  # Another job has finished it in the meantime.
            return
        note = _logger(folder, leader)
        note(f"started on {compute.devices} device(s)")
        try:
            if isinstance(recipe, PretrainRecipe):
                result = pretrain.run(folder, recipe, places, compute)
            else:
                result = finetune.run(folder, recipe, places, compute)
        except BaseException as error:
            note(f"failed: {str(error) or type(error).__name__}")
            mark_failed(folder)
            raise
        if leader:
            provenance = {
                "finished": _now(),
                "machine": f"{platform.system()} {platform.machine()}",
                "packages": {p: importlib.metadata.version(p) for p in _RECORDED_PACKAGES},
                "compute": {k: v for k, v in plain(compute).items() if k != "loggers"}
                | {"accelerator": hardware.accelerator(compute)}
                | {"precision": hardware.precision(compute)},
            }
            write_json(folder / RESULT_FILE, "result", result | {"provenance": provenance})
            (folder / PROGRESS_FILE).unlink(missing_ok=True)
            note("finished")
        hardware.barrier()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _logger(folder: Path, leader: bool) -> Callable[[str], None]:
    """Snakemake deletes its own log before each attempt. The run's log keeps them all."""

    def note(message: str) -> None:
        if leader:
            with (folder / "log.txt").open("a") as log:
                print(_now(), message, file=log)

    return note
