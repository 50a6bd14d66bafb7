"""What each rule asks of Slurm, as Snakemake resources. Without Slurm, nothing."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maskmill.planning.plan import Plan
from maskmill.settings import ComputeSettings
from maskmill.study.site import Site

_SETUP = """\
if ! type module >/dev/null 2>&1 && [ -n "${MODULESHOME:-}" ]; then . "$MODULESHOME/init/bash"; fi
"""


def _common(site: Site) -> dict[str, Any]:
    return {"slurm_account": site.account, "qos": site.qos, "runtime": site.minutes}


def cpu_request(site: Site, memory_gb: int) -> dict[str, Any]:
    return _common(site) | {"slurm_partition": site.cpu_partition, "mem_mb": 1000 * memory_gb}


def training_request(site: Site, compute: ComputeSettings, rank: int = 0) -> dict[str, Any]:
    per_node, on_gpus = compute.devices // compute.nodes, compute.accelerator != "cpu"
    gres = ":".join(filter(None, ("gpu", site.gpu_type, str(per_node))))
    cpus = site.cpus_per_gpu if on_gpus else compute.threads // compute.devices + compute.workers
    return _common(site) | {
        "slurm_partition": site.partition if on_gpus else site.cpu_partition,
        "gres": gres if on_gpus else "",
        "constraint": site.constraint if on_gpus else None,
        "nodes": compute.nodes,
        "tasks": compute.devices,
        "cpus_per_task": cpus,
        "mem_mb": 1000 * per_node * (site.memory_gb_per_gpu if on_gpus else 4),
        # With this key the plugin starts no srun of its own. With no value it allows a single
        # task, which it refuses of a real MPI job.
        "mpi": "",
        # Or it turns `tasks` into --ntasks-per-gpu, which many sites refuse.
        "tasks_per_gpu": 0,
        "slurm_extra": f"--ntasks-per-node={per_node} --signal=USR1@{site.warning} "
        f"--nice={10 * rank}",
    }


def sbatch_options(request: dict[str, Any]) -> list[str]:
    """The same request, for sbatch itself."""
    flags = {"slurm_account": "account", "slurm_partition": "partition", "runtime": "time"}
    flags |= {"mem_mb": "mem", "tasks": "ntasks", "cpus_per_task": "cpus-per-task"}
    flags |= {name: name for name in ("qos", "gres", "constraint", "nodes")}
    options = [f"--{flag}={request[key]}" for key, flag in flags.items() if request.get(key)]
    return options + request.get("slurm_extra", "").split()


class Requests:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._site = plan, plan.site

    def _resources(self, request: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in request.items() if v is not None and self._plan.on_slurm}

    def cpu(self, memory_gb: int = 4) -> dict[str, Any]:
        return self._resources(cpu_request(self._site, memory_gb))

    def one_device(self) -> dict[str, Any]:
        compute = ComputeSettings(accelerator=self._plan.study.compute.accelerator)
        return self._resources(training_request(self._site, compute))

    def training(self, receipt_of: Callable[[Any], Path]) -> dict[str, Any]:
        """`receipt_of` gives a job's output from its wildcards."""

        def getter(key: str) -> Callable[[Any], Any]:
            def value(wildcards: Any) -> Any:
                receipt = receipt_of(wildcards)
                compute, rank = self._plan.compute(receipt), self._plan.rank(receipt)
                return training_request(self._site, compute, rank)[key]

            return value

        keys = training_request(self._site, ComputeSettings()) if self._plan.on_slurm else {}
        return {key: getter(key) for key in keys}

    def launcher(self, receipt: str | Path) -> list[str]:
        """What goes before `maskmill train`. The plugin hides the layout from srun."""
        if not self._plan.on_slurm:
            return ["env"]
        compute = self._plan.compute(Path(receipt))
        request = training_request(self._site, compute)
        return [
            *("srun", f"--nodes={compute.nodes}", f"--ntasks={compute.devices}"),
            f"--ntasks-per-node={compute.devices // compute.nodes}",
            *(f"--cpus-per-task={request['cpus_per_task']}", "--kill-on-bad-exit", "--export=ALL"),
        ]

    def shell_prefix(self) -> str:
        """The site's setup lines. A module that brings its own Python does not displace ours."""
        ours = f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"'
        lines = ["set -eo pipefail", _SETUP, *self._site.setup, ours, "set -u;"]
        return "\n".join(lines).replace("{", "{{").replace("}", "}}")
