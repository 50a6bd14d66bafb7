"""Stand-ins for all that needs torch, so that a test of scheduling takes little time.

`maskmill train` itself is real, with its seats, locks, meter and watchdog. A test steers the runs
with files in the working folder, in whose names RATE is a run's masking rate:

brake          runs go on until it is deleted, and write "PID STEP" to brake.at
brake-RATE     the same for one run
memory         the part of a GPU that a run needs, and memory-RATE that for one run
fails-RATE     that run fails
hangs-RATE     that run hangs after its training, once
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

_gpu = SimpleNamespace(allowed=1.0, needed=0.0)


class Trainer:
    def __init__(self, attempt, recipe):
        self._attempt = attempt
        self._rate = getattr(recipe, "parent", recipe).rate

    def run(self):
        from maskmill.core import watchdog
        from maskmill.core.errors import Stopped
        from maskmill.training import stopping

        needs = filter(Path.exists, map(Path, (f"memory-{self._rate}", "memory")))
        _gpu.needed = float(next((path.read_text() for path in needs), 0.1))
        if _gpu.needed > _gpu.allowed:
            raise RuntimeError("CUDA out of memory.")
        if Path(f"fails-{self._rate}").exists():
            raise RuntimeError("It was told to fail.")
        report = self._attempt.training_reporter()
        with stopping.on_termination():
            for step in range(1, 10**6):
                report(step, 10**6)
                watchdog.feed()
                if stopping.requested.is_set():
                    (self._attempt.scratch / "step").write_text(f'{{"step": {time.time()}}}')
                    raise Stopped(f"stopped at step {step}.")
                if not (Path("brake").exists() or Path(f"brake-{self._rate}").exists()):
                    break
                Path(f"brake.{os.getpid()}").write_text(f"{os.getpid()} {step}")
                Path(f"brake.{os.getpid()}").replace("brake.at")
                time.sleep(0.1)
        if (hangs := Path(f"hangs-{self._rate}")).exists():
            hangs.unlink()
            time.sleep(3600)
        return {"inputs": {"data": {}}, "slurm_job": os.environ.get("SLURM_JOB_ID")}


def probe(out, folders, compute, srun):
    from maskmill.core.files import write_json

    write_json(out / f"rank-{os.environ['SLURM_PROCID']}.json", "doctor", {"findings": []})


def install():
    from maskmill.core import watchdog

    modules = {
        "cluster.probe": {"probe": probe},
        "runs.pretrain": {"Pretrainer": Trainer},
        "runs.finetune": {"Finetuner": Trainer},
        "core.distributed": {
            "rank": lambda: int(os.environ.get("RANK", "0")),
            "broadcast_from_rank0": lambda value: value,
            "barrier": lambda: None,
        },
        "training.hardware": {
            "join_ranks": lambda compute: watchdog.set_limit(compute.hang_minutes),
            "accelerator": lambda compute: "cuda",
            "precision": lambda compute: "32-true",
            "machine_name": lambda: "stand-in",
            "device_name": lambda compute: "stand-in",
        },
        "training.gpus": {
            "limit_memory": lambda runs: setattr(_gpu, "allowed", 1 / runs),
            "memory_needed": lambda: ("stand-in", _gpu.needed),
            "has_run_out": lambda: False,
        },
    }
    for name, members in modules.items():
        sys.modules[f"maskmill.{name}"] = SimpleNamespace(**members)
