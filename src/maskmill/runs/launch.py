"""From one command to a job's ranks, each with a device of its own."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from maskmill.cluster import slurm
from maskmill.errors import MaskmillError
from maskmill.files import locked
from maskmill.planning.hardware import visible_gpus
from maskmill.settings import ComputeSettings


def take_slurm_rank(compute: ComputeSettings) -> None:
    """srun has started every rank. Tell this one its place, as torchrun would."""
    given = os.environ
    # A step's number differs with each attempt, so a port that an earlier one holds is avoided.
    port = 15000 + (int(given["SLURM_JOB_ID"]) * 7 + int(given["SLURM_STEP_ID"])) % 15000
    os.environ |= {
        "RANK": given["SLURM_PROCID"],
        "LOCAL_RANK": given["SLURM_LOCALID"],
        "GROUP_RANK": given["SLURM_NODEID"],
        "WORLD_SIZE": str(compute.devices),
        "MASTER_ADDR": slurm.first_address(given["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": str(port),
    }


def start_local_ranks(devices: int) -> None:
    """Run this same command once per device."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        torchrun([*local, f"--nproc-per-node={devices}", "-m", "maskmill", *sys.argv[1:]])
    except ChildFailedError:
        raise MaskmillError("One of this job's processes failed. Its message is above.") from None


@contextmanager
def own_gpus(compute: ComputeSettings) -> Iterator[None]:
    """Wait until enough of this machine's GPUs are free of our other jobs, and see only those.

    Snakemake can count GPUs, but does not tell a job which are its own.
    """
    gpus = () if compute.accelerator == "cpu" else visible_gpus()
    if compute.devices > len(gpus):
        yield  # None, or too few: training says what is wrong.
        return
    # Slurm gives each job other GPUs, though every one of them may call its first "0".
    job = os.environ.get("SLURM_JOB_ID")
    folder = Path(tempfile.gettempdir(), f"maskmill-gpus-{os.getuid()}" + f"-{job}" * bool(job))
    folder.mkdir(exist_ok=True)
    before, mine = os.environ.get("CUDA_VISIBLE_DEVICES"), list[str]()
    with ExitStack() as held:
        with locked(folder / "queue"):  # One job gathers at a time, so two never hold half each.
            while len(mine) < compute.devices:
                for gpu in [gpu for gpu in gpus if gpu not in mine]:
                    with suppress(Timeout):
                        if len(mine) < compute.devices:
                            held.enter_context(locked(folder / gpu.replace("/", "-"), 0))
                            mine.append(gpu)
                if len(mine) < compute.devices:
                    time.sleep(0.5)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(mine)
        try:
            yield
        finally:
            os.environ.pop("CUDA_VISIBLE_DEVICES")
            os.environ |= {} if before is None else {"CUDA_VISIBLE_DEVICES": before}
