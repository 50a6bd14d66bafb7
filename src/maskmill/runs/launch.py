"""Starting a job's processes from one command."""

import multiprocessing
import os
import signal
import sys
from typing import NoReturn

from maskmill.core import slurm
from maskmill.core.errors import MaskmillError
from maskmill.core.settings import ComputeSettings


def take_slurm_rank(compute: ComputeSettings) -> None:
    """In a process that srun started, set the environment variables that torchrun would set."""
    env = os.environ
    # Slurm's step id differs with each attempt, which avoids a port that an earlier attempt holds.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 15000
    address = slurm.first_address(env["SLURM_STEP_NODELIST"]) if compute.nodes > 1 else "127.0.0.1"
    os.environ |= {
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "GROUP_RANK": env["SLURM_NODEID"],
        "WORLD_SIZE": str(compute.devices),
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
    }


def start_local_ranks(devices: int) -> None:
    """Run this same command once per device with torchrun, and wait for all of them."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        torchrun([*local, f"--nproc-per-node={devices}", "-m", "maskmill", *sys.argv[1:]])
    except ChildFailedError:
        raise MaskmillError("One of this job's processes failed. Its message is above.") from None


def restart_alone() -> NoReturn:
    """Replace this process with the same command, on a GPU of its own.

    Only a new process holds none of the GPU's memory, and so chooses its micro-batch as if alone.
    """
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # It would end a process that is still starting.
    command = [sys.executable, "-m", "maskmill", *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | {slurm.RUNS_VARIABLE: "1"})
