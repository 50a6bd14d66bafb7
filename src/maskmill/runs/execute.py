"""Executing runs for `maskmill train`: start the ranks, lock each folder, and write its result.

torch is imported only once a run turns out to be unfinished.
"""

import gc
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import cast

from maskmill.core import slurm, watchdog
from maskmill.core.errors import Diverged, Stopped
from maskmill.core.files import Busy, lease, write_text
from maskmill.core.plugins import user_errors
from maskmill.core.result import write_result
from maskmill.core.settings import ComputeSettings
from maskmill.runs.attempt import Attempt
from maskmill.runs.launch import restart_alone, start_local_ranks, take_slurm_rank
from maskmill.runs.ledger import Watch
from maskmill.runs.meter import PROGRESS_FILE, Meter, mark
from maskmill.runs.pins import pinned_weights
from maskmill.runs.provenance import code_version, keep_ledgers, note_attempt, provenance
from maskmill.runs.seats import Seat, own_gpus
from maskmill.runs.sharing import Sharing, is_out_of_memory
from maskmill.study.hardware import host_per_gpu, visible_gpus
from maskmill.study.recipes.paths import (
    DIVERGED_FILE,
    OWNER_FILE,
    RECEIPT_FILE,
    RESULT_FILE,
    STOP_FILE,
    Paths,
)
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import read_spec
from maskmill.training import stopping

# A Slurm job waits at most this long for another job to leave a folder, as its GPUs stand idle.
_QUEUED_WAIT_SECONDS = 600
_STOPPED_BY_USER = "`maskmill resume` brings it back."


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
    if unfinished and compute.devices > 1 and "RANK" not in os.environ:
        with own_gpus(compute):
            start_local_ranks(compute.devices)
    elif unfinished:
        recipes = {folder: _read_run(folder) for folder in folders}
        results = folders[0].parent.parent
        sharing = Sharing(results, [*recipes.values()], compute, *host_per_gpu(compute))
        failures: list[str] = []
        stops: list[str] = []
        with _seated(compute, sharing) as seat, _watched(compute):
            for folder in unfinished:
                paths = Paths.of(results=folder.parent.parent, cache=cache)
                if (may_diverge or failures) and paths.diverged(recipes[folder]):
                    continue
                try:
                    _execute_run(folder, recipes[folder], paths, sharing, seat, wait, budget_file)
                except Diverged as error:  # The job's other seeds may still do well.
                    failures.append(str(error))
                except Stopped as error:
                    from maskmill.core import distributed

                    if not distributed.broadcast_from_rank0(paths.stopped(recipes[folder])):
                        raise
                    stops.append(str(error))
                stopping.withdraw(_STOPPED_BY_USER)
        if failures and not may_diverge:
            raise Diverged("\n".join(failures))
        if stops:
            raise Stopped("\n".join(stops))
    if srun:  # Python drops its handlers as it exits, so a late warning would fail the job.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if os.environ.get("RANK", "0") == "0":
        for folder in folders:
            (folder / RECEIPT_FILE).touch()


def _read_run(folder: Path) -> Pretraining | FinetuneRecipe:
    return cast(Pretraining | FinetuneRecipe, read_spec(folder, Pretraining, FinetuneRecipe))


@contextmanager
def _seated(compute: ComputeSettings, sharing: Sharing) -> Iterator[Seat]:
    """Take a seat on a GPU. If the block runs out of a shared GPU's memory, start again alone."""
    seat = Seat()  # The ranks of a job on several GPUs have been given theirs.
    try:
        with ExitStack() as held:
            if compute.devices == 1:
                seat = held.enter_context(own_gpus(compute, sharing.runs_here))
            yield seat
    except Exception as error:
        if seat.runs == 1 or not is_out_of_memory(error):
            raise
        print(f"1/{seat.runs} of the GPU's memory was too little. Waiting to run alone.")
        restart_alone()


@contextmanager
def _watched(compute: ComputeSettings) -> Iterator[None]:
    """Watch for a hang from before torch is imported, which then says if a GPU is really used."""
    has_gpus = compute.accelerator != "cpu" and visible_gpus()
    watchdog.set_limit(compute.hang_minutes or (watchdog.GPU_MINUTES if has_gpus else None))
    with watchdog.watching():
        yield


@contextmanager
def lock_run(folder: Path, wait: bool = False) -> Iterator[None]:
    """Take the file lock, and check that no running Slurm job owns the folder.

    Slurm is asked too, because on some file systems a lock does not reach other nodes.
    """
    owner_file = folder / OWNER_FILE
    own_job = os.environ.get("SLURM_JOB_ID", "")
    seconds = _QUEUED_WAIT_SECONDS if own_job else math.inf
    deadline = time.monotonic() + seconds
    with ExitStack() as held:
        with watchdog.paused():
            held.enter_context(lease(folder, wait, seconds))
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


def _memory_watch(sharing: Sharing, seat: Seat) -> Callable[[], None]:
    """Keep a run to its seat's memory, and return the function to call as it makes progress."""
    from maskmill.training import gpus

    if seat.runs > 1:
        gpus.limit_memory(seat.runs)
    most = 0.0

    def check() -> None:
        nonlocal most
        gpu, part = gpus.memory_needed()
        if part > most:
            most = part
            sharing.record(gpu, part)
        # A trial of a faster kernel takes any error for a no, which alone might have been a yes.
        if seat.runs > 1 and gpus.has_run_out():
            raise MemoryError("A trial ran out of memory.")

    return check


def _execute_run(
    folder: Path,
    recipe: Pretraining | FinetuneRecipe,
    paths: Paths,
    sharing: Sharing,
    seat: Seat,
    wait: bool,
    budget_file: Path | None,
) -> None:
    """Pretrain or finetune one run. Every rank calls this, and rank 0 writes the result."""
    settings = recipe.settings if isinstance(recipe, Pretraining) else recipe.training
    compute = sharing.divided(seat.runs, settings.batch_size)
    meter = Meter(folder, compute.devices, seat.sharers)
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
    if compute.devices == 1 and hardware.accelerator(compute) == "cuda":
        meter.on_progress = _memory_watch(sharing, seat)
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

        def stop_if_asked() -> None:
            advice = watch.used_up() or (paths.stopped(recipe) and _STOPPED_BY_USER)
            if advice and not stopping.requested.is_set():
                stopping.request(advice)

        stop_if_asked()
        reason = stopping.requested.is_set() and stopping.resume_advice()
        if reason := distributed.broadcast_from_rank0(reason):
            raise Stopped(f"{folder}: not started. {reason}")
        meter.writes = is_leader
        attempt = Attempt(folder, scratch, paths, compute, meter)
        shared = f", with 1/{seat.runs} of the GPU" if seat.runs > 1 else ""
        attempt.note(f"started on {compute.devices} device(s) of {compute.nodes} node(s){shared}")
        earlier_code = note_attempt(scratch) if is_leader else []
        try:
            with meter.running(stop_if_asked), user_errors():
                models = pinned_weights(recipe, paths)
                if isinstance(recipe, Pretraining):
                    result = Pretrainer(attempt, recipe).run()
                else:
                    result = Finetuner(attempt, recipe).run()
                meter.on_progress()
        except BaseException as error:
            state = "stopped" if isinstance(error, Stopped | KeyboardInterrupt) else "failed"
            attempt.note(f"{state}: {str(error) or type(error).__name__}")
            mark(folder, state)
            if isinstance(error, Diverged):
                write_text(folder / DIVERGED_FILE, f"{error}\n")
            raise
        if is_leader:
            if models:
                result["inputs"]["models"] = models
            result["provenance"] = provenance(compute, meter, earlier_code)
            keep_ledgers(paths, result["inputs"]["data"])
            write_result(folder, result)
            for name in (DIVERGED_FILE, STOP_FILE, PROGRESS_FILE):
                (folder / name).unlink(missing_ok=True)
            shutil.rmtree(scratch, ignore_errors=True)
            attempt.note("finished")
        distributed.barrier()
