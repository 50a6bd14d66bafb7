"""Carrying out run folders: skip the finished, start the ranks, hold the lease, leave a result.

Nothing heavy is imported until a run turns out to be unfinished.
"""

import gc
import math
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import cast

from maskmill.cluster import slurm
from maskmill.errors import Stopped
from maskmill.files import Busy, lease, write_text
from maskmill.planning import budget
from maskmill.planning.paths import OWNER_FILE, RECEIPT_FILE, RESULT_FILE, Paths
from maskmill.planning.progress import PROGRESS_FILE, Meter, mark
from maskmill.planning.recipes import FinetuneRecipe, Pretraining
from maskmill.planning.specs import read_spec
from maskmill.plugins import user_errors
from maskmill.runs.attempt import Attempt
from maskmill.runs.launch import own_gpus, start_local_ranks, take_slurm_rank
from maskmill.runs.provenance import code_version, keep_ledgers, note_attempt, provenance
from maskmill.runs.result import write_result
from maskmill.settings import ComputeSettings
from maskmill.training import stopping
from maskmill.training.quick_import import import_lightning

_QUEUED_WAIT_SECONDS = 600  # for another job in the folder; this one's GPUs stand idle meanwhile


def execute(
    folders: Sequence[Path],
    cache: Path | None,
    compute: ComputeSettings,
    srun: bool,
    wait: bool,
    budget_file: Path | None = None,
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
                paths = Paths.of(results=folder.parent.parent, cache=cache)
                _one(folder, paths, compute, wait, budget_file)
    for folder in folders if os.environ.get("RANK", "0") == "0" else ():
        (folder / RECEIPT_FILE).touch()


@contextmanager
def lock_run(folder: Path, wait: bool = False) -> Iterator[None]:
    """Take the file lock, and check that no running Slurm job owns the folder.

    On some file systems a lock does not reach other nodes.
    """
    owner, ours = folder / OWNER_FILE, os.environ.get("SLURM_JOB_ID", "")
    seconds = _QUEUED_WAIT_SECONDS if ours else math.inf
    end = time.monotonic() + seconds
    with lease(folder, wait, seconds):
        while (other := owner.read_text() if owner.exists() else ours) != ours:
            if not slurm.may_be_running(other):
                break
            if not wait or time.monotonic() >= end:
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


def _one(
    folder: Path, paths: Paths, compute: ComputeSettings, wait: bool, budget_file: Path | None
) -> None:
    recipe = read_spec(folder, Pretraining, FinetuneRecipe)
    meter = Meter(folder, compute.devices)
    code_version()

    # The libraries make a million objects that live to the end, so collecting is wasted on them.
    first = "pytorch_lightning" not in sys.modules
    gc.disable()
    import_lightning()
    from maskmill import distributed
    from maskmill.runs.finetune import Finetuner
    from maskmill.runs.pretrain import Pretrainer
    from maskmill.training import hardware

    if first:
        gc.freeze()
    gc.enable()

    hardware.join_ranks(compute)
    leader = distributed.rank() == 0
    with lock_run(folder, wait) if leader else nullcontext():
        # Another job may have finished it in the meantime.
        going = leader and not (folder / RESULT_FILE).exists()
        if not (scratch := distributed.from_leader(going and paths.scratch(folder, create=True))):
            return
        watch = budget.Watch(budget_file, paths.runs, compute.devices, leader)
        if told := distributed.from_leader(leader and watch.used_up()):
            raise Stopped(f"{folder}: not started. {told}")

        def heed_budget() -> None:
            if told := watch.used_up():
                stopping.request(told)

        meter.writes = leader
        attempt = Attempt(folder, scratch, paths, compute, meter)
        attempt.note(f"started on {compute.devices} device(s) of {compute.nodes} node(s)")
        earlier_code = note_attempt(scratch) if leader else []
        try:
            with meter.running(heed_budget), user_errors():
                if isinstance(recipe, Pretraining):
                    result = Pretrainer(attempt, recipe).run()
                else:
                    result = Finetuner(attempt, cast(FinetuneRecipe, recipe)).run()
        except BaseException as error:
            state = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
            attempt.note(f"{state}: {str(error) or type(error).__name__}")
            mark(folder, state)
            raise
        if leader:
            result["provenance"] = provenance(compute, meter, earlier_code)
            keep_ledgers(paths, result["inputs"]["data"])
            write_result(folder, result)
            with suppress(OSError):
                (folder / PROGRESS_FILE).unlink()
            shutil.rmtree(scratch, ignore_errors=True)
            attempt.note("finished")
        distributed.barrier()
