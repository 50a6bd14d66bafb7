"""`compute.runs_per_gpu`: how many jobs share a GPU, and what each of them then gets.

Jobs of one kind need the same memory. The first has a GPU alone, and records how much it took.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskmill.core.files import write_text
from maskmill.core.settings import ComputeSettings, plain
from maskmill.core.slurm import RUNS_VARIABLE
from maskmill.runs.meter import read_or_empty
from maskmill.study.hardware import CPU_RANK_GB
from maskmill.study.recipes.base import Recipe

# Runs that differ only in these keys of their recipes are of one kind.
_NO_EFFECT_ON_MEMORY = {
    *("seed", "strategy", "strategy_options", "code", "helpers", "rate", "matched", "pmi"),
    *("shuffled", "steps", "epochs", "lr", "warmup", "weight_decay"),
}
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED")


def _kind(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _kind(each) for key, each in value.items() if key not in _NO_EFFECT_ON_MEMORY}
    return value


class Sharing:
    """The sharing of a GPU by the job that carries out `runs`.

    cpus, memory_gb: the CPUs and the host memory that go with one GPU.
    kind: equal for the jobs that need the same memory.
    """

    def __init__(
        self,
        results: Path,
        runs: Sequence[Recipe],
        compute: ComputeSettings,
        cpus: int,
        memory_gb: int,
    ) -> None:
        self._compute = compute
        self._cpus = cpus
        self._memory_gb = memory_gb
        # By default a run alone has a loader worker for every other CPU. It can do with one.
        self._min_workers = compute.workers if compute.workers < cpus - 1 else 1
        kinds = sorted({json.dumps(_kind(plain(run)), sort_keys=True) for run in runs})
        described = repr((kinds, compute.micro_batch, compute.precision))
        self.kind = hashlib.sha256(described.encode()).hexdigest()[:16]
        self._record = results / "logs" / "gpu-memory" / f"{self.kind}.json"

    def runs(self) -> int | None:
        """Return how many such jobs share a GPU, or None until one has recorded its memory."""
        compute = self._compute
        if compute.devices > 1 or compute.accelerator == "cpu":
            return 1
        if compute.runs_per_gpu:
            return compute.runs_per_gpu
        by_cpus = self._cpus // max(compute.threads, 1 + self._min_workers)
        most = min(by_cpus, self._memory_gb // CPU_RANK_GB)
        if most <= 1:
            return 1
        part = self._recorded().get("part")
        return max(1, min(most, int(1 / part))) if part else None

    def runs_here(self) -> int:
        """Return among how many jobs the one in this process divides its GPU."""
        return int(os.environ.get(RUNS_VARIABLE) or self.runs() or 1)

    def divided(self, runs: int, batch_size: int) -> ComputeSettings:
        """Return the hardware of a run that has 1 / `runs` of a GPU and of what goes with it."""
        compute = replace(self._compute, runs_per_gpu=runs)
        if runs == 1:
            return compute
        return replace(
            compute,
            workers=min(compute.workers, max(self._min_workers, self._cpus // runs - 1)),
            memory_gb=max(1, self._memory_gb // runs),
            # Dropout's draws follow the micro-batches, so those must be as if the run were alone.
            # A batch that fits in half of a GPU would be taken whole. Any other runs out of memory.
            micro_batch=compute.micro_batch or batch_size,
        )

    def _recorded(self) -> dict[str, Any]:
        return read_or_empty(self._record.parent, self._record.name)

    def record(self, gpu: str, part: float) -> None:
        """Note that this job has needed this `part` of the memory of a GPU of the model `gpu`."""
        known = self._recorded()
        if known.get("gpu") != gpu or part > known["part"]:
            with suppress(OSError):
                write_text(self._record, json.dumps({"gpu": gpu, "part": part}))


def is_out_of_memory(error: BaseException) -> bool:
    """Go by the message, as CUDA's libraries and a user's plug-in raise errors of other types."""
    return bool(_OUT_OF_MEMORY.search(str(error)))
