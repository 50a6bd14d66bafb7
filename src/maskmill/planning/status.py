"""The state of each of a study's runs, from the files that their jobs write."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskmill.core.files import LEASE_FILE, STEP_FILE, TRAINED_FILE, is_held
from maskmill.core.slurm import SlurmJob
from maskmill.data.fetch.download import Download
from maskmill.planning.plan import Plan
from maskmill.runs.facts import first_and_last_loss
from maskmill.runs.meter import LOG_FILE, PROGRESS_FILE, hours_spent, read_or_empty
from maskmill.study.recipes.paths import OWNER_FILE, RECEIPT_FILE, RESULT_FILE
from maskmill.study.recipes.runs import Pretraining

# A job that has written nothing for this long is taken to be gone.
_SILENT_SECONDS = 600


def progress_mark(plan: Plan, output: Path) -> list[Any]:
    """Summarise what the job with this output has saved so far.

    The value changes only with real progress, so comparing two shows whether an attempt made any.
    """
    marks: list[Any] = []
    for run in plan.runs_of(output):
        folder = plan.paths.folder(run)
        marks += [plan.done(run), (folder / TRAINED_FILE).exists()]
        # An empty scratch folder, which an attempt makes as it starts, must count as none.
        scratch = plan.paths.scratch(folder)
        scored_bytes = 0
        for shard in scratch.glob("scoring/*/*/*.npy") if scratch else ():
            with suppress(FileNotFoundError):  # A partial shard is deleted when complete.
                scored_bytes += shard.stat().st_size
        marks += [read_or_empty(scratch, STEP_FILE) if scratch else {}, scored_bytes]
    store = output.parent.parent if output.parent.name == "jobs" else output.parent
    return marks or [len(list(store.glob("parts/*.arrow")))]


@dataclass(frozen=True)
class RunState:
    """One row of the status display: a run, a download, a crawl or a store."""

    name: str
    state: str  # waiting, queued, starting, training, scoring, stopped, diverged, failed or done
    done: int = 0  # steps, or shards while scoring
    total: int = 0
    seconds_left: float | None = None
    device_hours: float = 0.0
    log: str | None = None
    slurm_job: str | None = None
    slurm_reason: str | None = None  # why that job waits
    variant: str | None = None  # of the run's arm, which the run's name does not show
    stage: str = "data"  # or "pretraining", or "scored" for a run of a task
    first_loss: float | None = None
    loss: float | None = None  # of its newest step


def _unfinished_state(folder: Path, job: SlurmJob | None, slurm_knows: bool) -> dict[str, Any]:
    """Combine a run's progress file with the state of its Slurm `job`, if it has one."""
    known = read_or_empty(folder) or {"state": "waiting"}
    is_working = known["state"] in ("training", "scoring")
    if job and job.state == "PENDING":
        return known | {"state": "queued", "seconds_left": None}
    if job:
        return known if is_working else known | {"state": "starting"}
    if not is_working:
        return known
    if (folder / OWNER_FILE).exists():  # A lock may not reach the node of a Slurm job.
        is_gone = slurm_knows or _is_silent(folder)
    else:
        is_gone = not is_held(folder / LEASE_FILE, without_locks=not _is_silent(folder))
    return known | {"state": "stopped", "seconds_left": None} if is_gone else known


def _is_silent(folder: Path) -> bool:
    with suppress(OSError):
        return time.time() - (folder / PROGRESS_FILE).stat().st_mtime > _SILENT_SECONDS
    return True


def _slurm_job(run_name: str, receipt: Path | None, alive: list[SlurmJob]) -> SlurmJob | None:
    """Return the job whose comment names this run, or its group of runs."""
    endings = [run_name]
    if receipt and receipt.name != RECEIPT_FILE:
        group_hash = receipt.name.rpartition("-")[2]
        endings.append(f"{receipt.parent.name}_{group_hash}")
    return next((job for job in alive if job.comment.endswith(tuple(endings))), None)


def run_states(plan: Plan, alive: list[SlurmJob] | None = None) -> list[RunState]:
    """Return the state of each of the study's runs.

    alive: Slurm's unfinished jobs, if Slurm was asked.
    """
    receipts = {run.name: receipt for receipt in plan.jobs for run in plan.runs_of(receipt)}
    states = []
    for run in plan.runs:
        folder = plan.paths.folder(run)
        job = _slurm_job(run.name, receipts.get(run.name), alive or [])
        progress: dict[str, Any]
        if plan.is_searching and plan.paths.diverged(run):
            progress = {"state": "diverged"}
        elif plan.done(run):
            steps = read_or_empty(folder, RESULT_FILE).get("training", {}).get("steps", 0)
            progress = {"state": "done", "done": steps, "total": steps}
        else:
            progress = _unfinished_state(folder, job, slurm_knows=alive is not None)
            if progress["state"] in ("waiting", "failed") and plan.paths.stopped(run):
                progress["state"] = "stopped"
        log = folder / LOG_FILE
        first_loss, loss = first_and_last_loss(folder)
        state = RunState(
            run.name,
            **progress,
            device_hours=hours_spent(folder),
            log=str(log) if log.exists() else None,
            slurm_job=job.id if job else None,
            slurm_reason=job.reason if job and job.reason else None,
            variant=plan.variant_of(run) or None,
            stage="pretraining" if isinstance(run, Pretraining) else "scored",
            first_loss=first_loss,
            loss=loss,
        )
        states.append(state)
    return states


def data_states(plan: Plan) -> list[RunState]:
    """Return the states of the downloads, crawls and caches that are under way."""
    states = []
    folders = []
    for data in plan.data.sets.values():
        if plan.done(data.store):
            continue
        folders += [data.crawl.work] if data.crawl else []
        for file in data.downloads():
            with suppress(OSError):  # The download may be finishing at this moment.
                download = Download(file.path)
                if received := download.received:
                    total = download.total or file.file.size or received
                    states.append(
                        RunState(file.key, "downloading (MB)", received >> 20, max(1, total >> 20))
                    )
    folders += [
        folder
        for folder, recipe in plan.recipes.items()
        if recipe.cache_folder and not plan.done(recipe)
    ]
    for folder in folders:
        if (progress := read_or_empty(folder)) and not _is_silent(folder):
            states.append(RunState(folder.name, **progress))
    return list({state.name: state for state in states}.values())
