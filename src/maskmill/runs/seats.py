"""Reserving this machine's GPUs, whole or in part. Snakemake does not tell a job which is its own.

A seat is a locked file, named after its GPU and the number of runs that the GPU is divided among.
The system frees the lock of a process that dies, so no seat is ever lost.
"""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from maskmill.core.errors import Stopped
from maskmill.core.files import is_held, locked
from maskmill.core.settings import ComputeSettings
from maskmill.study.hardware import visible_gpus
from maskmill.training import stopping


@dataclass(frozen=True)
class Seat:
    """A job's place on its GPUs."""

    runs: int = 1  # The job has this fraction of a GPU: 1 / runs.
    folder: Path | None = None  # has the seats of that GPU

    def sharers(self) -> int:
        """Return how many jobs are on the GPU now, with this one."""
        return max(1, len(_taken(self.folder))) if self.folder and self.runs > 1 else 1


def _taken(gpu: Path) -> list[Path]:
    return [seat for seat in gpu.glob("1-of-*") if is_held(seat)]


def _free_part(gpu: Path) -> Fraction:
    """Return the part of a GPU that no job holds, and delete the seats of jobs that have ended."""
    taken = _taken(gpu)
    for seat in set(gpu.glob("1-of-*")).difference(taken):
        seat.unlink(missing_ok=True)
    return Fraction(1) - sum(Fraction(1, int(seat.name.split("-")[2])) for seat in taken)


@contextmanager
def own_gpus(compute: ComputeSettings, runs: Callable[[], int] = lambda: 1) -> Iterator[Seat]:
    """Wait for a seat on enough of this machine's GPUs, and make only those visible in the block.

    runs: returns among how many jobs this one can divide a GPU. That may change while it waits.
    """
    gpus = () if compute.accelerator == "cpu" else visible_gpus()
    if compute.devices > len(gpus):
        yield Seat()  # There are no GPUs, or too few. If that is a problem, training reports it.
        return
    # Each Slurm job gets its own seats. Jobs have different GPUs, yet each may call its first "0".
    slurm_job = os.environ.get("SLURM_JOB_ID")
    suffix = f"-{slurm_job}" if slurm_job else ""
    machine = Path(tempfile.gettempdir(), f"maskmill-gpus-{os.getuid()}{suffix}")
    folders = {gpu: machine / f"seats-{gpu.replace('/', '-')}" for gpu in gpus}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
    previous = os.environ.get("CUDA_VISIBLE_DEVICES")
    with ExitStack() as seats:
        # One job chooses at a time, so small jobs never overtake one that waits for whole GPUs.
        with locked(machine / "queue"):
            while True:
                part = Fraction(1, runs())
                free = {gpu: _free_part(folder) for gpu, folder in folders.items()}
                chosen = sorted(gpus, key=lambda gpu: -free[gpu])[: compute.devices]
                if free[chosen[-1]] >= part:
                    break
                if stopping.requested.is_set():
                    raise Stopped(f"Stopped while waiting for a GPU. {stopping.resume_advice()}")
                time.sleep(0.1)
            for gpu in chosen:
                name = f"1-of-{part.denominator}-{uuid.uuid4().hex[:8]}"
                seats.enter_context(locked(folders[gpu] / name))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
        try:
            yield Seat(part.denominator, folders[chosen[0]])
        finally:
            os.environ.pop("CUDA_VISIBLE_DEVICES")
            if previous is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = previous
