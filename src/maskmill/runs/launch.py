"""Starting a job's ranks from one command, and giving each its own device."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from maskmill.core import slurm
from maskmill.core.errors import MaskmillError
from maskmill.core.files import locked
from maskmill.core.settings import ComputeSettings
from maskmill.study.hardware import visible_gpus


def take_slurm_rank(compute: ComputeSettings) -> None:
    """In a process that srun started, set the environment variables that torchrun would set."""
    env = os.environ
    # Slurm's step id differs with each attempt, which avoids a port that an earlier attempt holds.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 15000
    os.environ |= {
        "RANK": env["SLURM_PROCID"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "GROUP_RANK": env["SLURM_NODEID"],
        "WORLD_SIZE": str(compute.devices),
        "MASTER_ADDR": slurm.first_address(env["SLURM_STEP_NODELIST"]),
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


@contextmanager
def own_gpus(compute: ComputeSettings) -> Iterator[None]:
    """Reserve enough of this machine's GPUs, and make only those visible within the block.

    It waits while this user's other maskmill jobs hold them. Snakemake can count GPUs, but does not
    tell a job which ones to use.
    """
    gpus = () if compute.accelerator == "cpu" else visible_gpus()
    if compute.devices > len(gpus):
        yield  # There are no GPUs, or too few. If that is a problem, training reports it.
        return
    # Each Slurm job gets its own locks. Jobs have different GPUs, yet each may call its first "0".
    slurm_job = os.environ.get("SLURM_JOB_ID")
    suffix = f"-{slurm_job}" if slurm_job else ""
    folder = Path(tempfile.gettempdir(), f"maskmill-gpus-{os.getuid()}{suffix}")
    folder.mkdir(exist_ok=True)
    previous = os.environ.get("CUDA_VISIBLE_DEVICES")
    reserved = list[str]()
    with ExitStack() as locks:
        # One job reserves at a time, so two jobs never wait for ever with half of the GPUs each.
        with locked(folder / "queue"):
            while len(reserved) < compute.devices:
                for gpu in [gpu for gpu in gpus if gpu not in reserved]:
                    with suppress(Timeout):
                        if len(reserved) < compute.devices:
                            locks.enter_context(locked(folder / gpu.replace("/", "-"), 0))
                            reserved.append(gpu)
                if len(reserved) < compute.devices:
                    time.sleep(0.5)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(reserved)
        try:
            yield
        finally:
            os.environ.pop("CUDA_VISIBLE_DEVICES")
            if previous is not None:
                os.environ["CUDA_VISIBLE_DEVICES"] = previous
