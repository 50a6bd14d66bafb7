"""Executing runs for `maskmill train`: start the ranks, lock each folder, and write its result.

torch is imported only once a run turns out to be unfinished.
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

from maskmill.core import slurm
from maskmill.core.errors import Diverged, Stopped
from maskmill.core.files import Busy, lease, write_text
from maskmill.core.plugins import user_errors
from maskmill.core.result import write_result
from maskmill.core.settings import ComputeSettings
from maskmill.runs.attempt import Attempt
from maskmill.runs.launch import own_gpus, start_local_ranks, take_slurm_rank
from maskmill.runs.ledger import Watch
from maskmill.runs.meter import PROGRESS_FILE, Meter, mark
from maskmill.runs.provenance import code_version, keep_ledgers, note_attempt, provenance
from maskmill.study.recipes.paths import DIVERGED_FILE, OWNER_FILE, RECEIPT_FILE, RESULT_FILE, Paths
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import read_spec
from maskmill.training import stopping

# A Slurm job waits at most this long for another job to leave a folder, as its GPUs stand idle.
_QUEUED_WAIT_SECONDS = 600


def execute(
    folders: Sequence[Path],
    cache: Path | None,
    compute: ComputeSettings,
    srun: bool,
    wait: bool,
    budget_file: Path | None = None,
    may_diverge: bool = False,
) -> None:
    """Train the unfinished runs among `folders` in turn, then touch every folder's receipt.

    srun: whether this process is one of the ranks that srun started. If it is not, and there are
        several devices, it starts one copy of itself for each.
    wait: whether to wait for another job that is using a folder, instead of failing.
    budget_file: the study's budget.json. Training stops when that budget is used up.
    may_diverge: whether these are runs of a search, in which a run that diverges has only lost.
    """
    stopping.heed_warning()
    folders = [folder.absolute() for folder in folders]
    unfinished = [folder for folder in folders if not (folder / RESULT_FILE).exists()]
    if srun:
        take_slurm_rank(compute)
    is_rank = "RANK" in os.environ
    is_launcher = bool(unfinished) and not is_rank
    with own_gpus(compute) if is_launcher else nullcontext():
        if is_launcher and compute.devices > 1:
            start_local_ranks(compute.devices)
        else:
            for folder in unfinished:
                paths = Paths.of(results=folder.parent.parent, cache=cache)
                if may_diverge and paths.diverged(read_spec(folder, Pretraining, FinetuneRecipe)):
                    continue
                with suppress(Diverged) if may_diverge else nullcontext():
                    _execute_run(folder, paths, compute, wait, budget_file)
    if os.environ.get("RANK", "0") == "0":
        for folder in folders:
            (folder / RECEIPT_FILE).touch()


@contextmanager
def lock_run(folder: Path, wait: bool = False) -> Iterator[None]:
    """Take the file lock, and check that no running Slurm job owns the folder.

    Slurm is asked too, because on some file systems a lock does not reach other nodes.
    """
    owner_file = folder / OWNER_FILE
    own_job = os.environ.get("SLURM_JOB_ID", "")
    seconds = _QUEUED_WAIT_SECONDS if own_job else math.inf
    deadline = time.monotonic() + seconds
    with lease(folder, wait, seconds):
        while owner_file.exists():
            owner = owner_file.read_text()
            if owner == own_job or not slurm.may_be_running(owner):
                break
            if not wait or time.monotonic() >= deadline:
                raise Busy(
                    f"{folder}: Slurm job {owner} is writing here. Wait for it, or cancel it."
                )
            time.sleep(5)
        if own_job:
            write_text(owner_file, own_job)
        try:
            yield
        finally:
            owner_file.unlink(missing_ok=True)


def _execute_run(
    folder: Path, paths: Paths, compute: ComputeSettings, wait: bool, budget_file: Path | None
) -> None:
    """Pretrain or finetune one run. Every rank calls this, and rank 0 writes the result."""
    recipe = read_spec(folder, Pretraining, FinetuneRecipe)
    meter = Meter(folder, compute.devices)
    code_version()  # This is cached now, as the code on disk may change while the run trains.

    # Importing the libraries creates a million objects that live until the process ends, so the
    # garbage collector is kept from scanning them.
    is_first_import = "maskmill.training.loop" not in sys.modules
    gc.disable()
    from maskmill.core import distributed
    from maskmill.runs.finetune import Finetuner
    from maskmill.runs.pretrain import Pretrainer
    from maskmill.training import hardware

    if is_first_import:
        gc.freeze()
    gc.enable()

    hardware.join_ranks(compute)
    is_leader = distributed.rank() == 0
    with lock_run(folder, wait) if is_leader else nullcontext():
        # Another job may have finished the run while this one waited for the lock.
        scratch = None
        if is_leader and not (folder / RESULT_FILE).exists():
            scratch = paths.scratch(folder, create=True)
        scratch = distributed.broadcast_from_rank0(scratch)
        if not scratch:
            return
        watch = Watch(budget_file, paths, compute.devices, is_leader)
        budget_message = distributed.broadcast_from_rank0(watch.used_up() if is_leader else None)
        if budget_message:
            raise Stopped(f"{folder}: not started. {budget_message}")

        def stop_if_over_budget() -> None:
            if message := watch.used_up():
                stopping.request(message)

        meter.writes = is_leader
        attempt = Attempt(folder, scratch, paths, compute, meter)
        attempt.note(f"started on {compute.devices} device(s) of {compute.nodes} node(s)")
        earlier_code = note_attempt(scratch) if is_leader else []
        try:
            with meter.running(stop_if_over_budget), user_errors():
                if isinstance(recipe, Pretraining):
                    result = Pretrainer(attempt, recipe).run()
                else:
                    result = Finetuner(attempt, cast(FinetuneRecipe, recipe)).run()
        except BaseException as error:
            state = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
            attempt.note(f"{state}: {str(error) or type(error).__name__}")
            mark(folder, state)
            if isinstance(error, Diverged):
                write_text(folder / DIVERGED_FILE, f"{error}\n")
            raise
        if is_leader:
            result["provenance"] = provenance(compute, meter, earlier_code)
            keep_ledgers(paths, result["inputs"]["data"])
            write_result(folder, result)
            (folder / DIVERGED_FILE).unlink(missing_ok=True)
            with suppress(OSError):
                (folder / PROGRESS_FILE).unlink()
            shutil.rmtree(scratch, ignore_errors=True)
            attempt.note("finished")
        distributed.barrier()
