"""Carrying out run folders: skip the finished, start the ranks, hold the lease, leave a result.

Nothing heavy is imported until a run turns out to be unfinished.
"""

import gc
import importlib.metadata
import os
import platform
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from maskmill.cluster import slurm
from maskmill.errors import Stopped
from maskmill.files import Busy, lease, write_json, write_text
from maskmill.settings import ComputeSettings, plain
from maskmill.stages.launch import own_gpus, start_local_ranks, take_slurm_rank
from maskmill.study.places import OWNER_FILE, RECEIPT_FILE, RESULT_FILE, Places
from maskmill.study.progress import PROGRESS_FILE, Meter, mark
from maskmill.study.recipes import RUN_RECIPES, FinetuneRecipe, Pretraining, VilemRecipe, read_spec
from maskmill.training import stopping

_RECORDED_PACKAGES = ("maskmill", "torch", "pytorch-lightning", "numpy", "pillow")


def carry_out(
    folders: Sequence[Path], cache: Path | None, compute: ComputeSettings, srun: bool, wait: bool
) -> None:
    """srun: this process is one of the ranks that srun started."""
    stopping.heed_warning()
    folders = [folder.absolute() for folder in folders]
    unfinished = [folder for folder in folders if not (folder / RESULT_FILE).exists()]
    if srun:
        take_slurm_rank(compute)
    is_rank = "RANK" in os.environ
    with own_gpus(compute) if unfinished and not is_rank else nullcontext():
        if unfinished and compute.devices > 1 and not is_rank:
            start_local_ranks(compute.devices)
        else:
            for folder in unfinished:
                _one(folder, Places.of(results=folder.parent.parent, cache=cache), compute, wait)
    for folder in folders if os.environ.get("RANK", "0") == "0" else ():
        (folder / RECEIPT_FILE).touch()


@contextmanager
def sole_writer(folder: Path, wait: bool = False) -> Iterator[None]:
    """The lease, and for file systems whose locks do not reach other nodes, Slurm's word too."""
    owner, ours = folder / OWNER_FILE, os.environ.get("SLURM_JOB_ID", "")
    with lease(folder, wait):
        while (other := owner.read_text() if owner.exists() else ours) != ours:
            if not slurm.is_running(other):
                break
            if not wait:
                raise Busy(
                    f"{folder}: Slurm job {other} is writing here. Wait for it, or cancel it."
                )
            time.sleep(5)
        if ours:
            write_text(owner, ours)
        try:
            yield
        finally:
            owner.unlink(missing_ok=True)


def _stage_of(recipe: Pretraining | FinetuneRecipe) -> Any:
    finetuning = isinstance(recipe, FinetuneRecipe)
    if isinstance(getattr(recipe, "parent", recipe), VilemRecipe):
        from maskmill.stages import vilem

        return vilem.finetune if finetuning else vilem.pretrain
    from maskmill.stages import finetune, pretrain

    return finetune.run if finetuning else pretrain.run


def _one(folder: Path, places: Places, compute: ComputeSettings, wait: bool) -> None:
    recipe: Any = read_spec(folder, *RUN_RECIPES)
    meter = Meter(folder, compute.devices)

    # The libraries make a million objects that live to the end, so collecting is wasted on them.
    first = "torch" not in sys.modules
    gc.disable()
    stage = _stage_of(recipe)
    if first:
        gc.freeze()
    gc.enable()
    from maskmill.stages.fit import Run
    from maskmill.training import hardware

    hardware.join_ranks(compute)
    leader = hardware.rank() == 0
    with sole_writer(folder, wait) if leader else nullcontext():
        # Another job may have finished it in the meantime.
        going = leader and not (folder / RESULT_FILE).exists()
        if not (scratch := hardware.from_leader(going and places.scratch(folder, create=True))):
            return
        meter.writes = leader
        run = Run(folder, scratch, places, compute, meter)
        run.note(f"started on {compute.devices} device(s) of {compute.nodes} node(s)")
        try:
            result = stage(run, recipe)
        except BaseException as error:
            state = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
            run.note(f"{state}: {str(error) or type(error).__name__}")
            mark(folder, state)
            raise
        finally:
            meter.tick(now=True)
        if leader:
            provenance = _provenance(compute) | {"device_seconds": meter.total()}
            provenance["scoring_seconds"] = round(meter.scoring_seconds, 2)
            write_json(folder / RESULT_FILE, "result", result | {"provenance": provenance})
            with suppress(OSError):
                (folder / PROGRESS_FILE).unlink()
            shutil.rmtree(scratch, ignore_errors=True)
            run.note("finished")
        hardware.barrier()


def _provenance(compute: ComputeSettings) -> dict[str, Any]:
    from maskmill.training import hardware

    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{platform.system()} {platform.machine()}",
        "packages": {name: importlib.metadata.version(name) for name in _RECORDED_PACKAGES},
        "compute": {key: value for key, value in plain(compute).items() if key != "loggers"}
        | {"accelerator": hardware.accelerator(compute), "precision": hardware.precision(compute)},
        "device": hardware.device_name(compute),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
