"""The resources that each rule requests from Slurm, under the names that Snakemake uses."""

import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from maskmill.core.settings import ComputeSettings
from maskmill.planning.plan import Plan
from maskmill.study.hardware import CPU_RANK_GB
from maskmill.study.site import Site

# A job's shell may lack the function `module`, which a site's `setup` lines often call.
_DEFINE_MODULE = """\
if ! type module >/dev/null 2>&1 && [ -n "${MODULESHOME:-}" ]; then . "$MODULESHOME/init/bash"; fi
"""
# The option of sbatch for each Snakemake resource.
_SBATCH_FLAGS = {
    "slurm_account": "account",
    "slurm_partition": "partition",
    "runtime": "time",
    "mem_mb": "mem",
    "tasks": "ntasks",
    "cpus_per_task": "cpus-per-task",
    "qos": "qos",
    "gres": "gres",
    "gpu": "gpus",
    "constraint": "constraint",
    "nodes": "nodes",
    "exclude": "exclude",
}


def cpu_request(site: Site, memory_gb: int = CPU_RANK_GB) -> dict[str, Any]:
    """Return the resources of a job that needs no GPU."""
    return {
        "slurm_account": site.cpu_account or site.account,
        "slurm_partition": site.cpu_partition,
        "qos": site.cpu_qos or site.qos,
        "constraint": site.cpu_constraint,
        "runtime": site.minutes,
        "mem_mb": 1000 * (site.cpu_memory_gb or memory_gb),
        "slurm_extra": " ".join(site.cpu_sbatch),
    }


def training_request(
    site: Site, compute: ComputeSettings, queue_position: int = 0
) -> dict[str, Any]:
    """Return the resources of a job with one task per device.

    queue_position: the job's place in the study's order. A later job gets a lower priority.
    """
    per_node = compute.devices // compute.nodes
    request = cpu_request(site)
    request |= {"gres": "", "cpus_per_task": compute.threads // compute.devices + compute.workers}
    if compute.accelerator != "cpu":
        request |= {
            "slurm_account": site.account,
            "slurm_partition": site.partition,
            "qos": site.qos,
            "constraint": site.constraint,
            "gres": ":".join(filter(None, ("gpu", site.gpu_type, str(per_node)))),
            "cpus_per_task": site.cpus_per_gpu,
            "mem_mb": 1000 * site.memory_gb_per_gpu,
            "slurm_extra": " ".join(site.sbatch),
        }
    ours = f"--ntasks-per-node={per_node} --signal=USR1@{site.warning} --nice={10 * queue_position}"
    request["mem_mb"] *= per_node
    request["slurm_extra"] = f"{ours} {request['slurm_extra']}"
    return request | {"nodes": compute.nodes, "tasks": compute.devices}


def asks_for_gpus(request: Mapping[str, Any]) -> bool:
    return bool(request.get("gres") or request.get("gpu"))


def sbatch_options(request: dict[str, Any], exclude: str | None = None) -> list[str]:
    """Convert Snakemake resources to options of sbatch. `exclude` lists the nodes to avoid."""
    extra = shlex.split(request.get("slurm_extra", ""))
    request = request | {"exclude": exclude}
    if any(option.startswith("--mem-per-") for option in extra):  # sbatch refuses both at once.
        request["mem_mb"] = None
    options = [
        f"--{flag}={request[key]}" for key, flag in _SBATCH_FLAGS.items() if request.get(key)
    ]
    return options + extra


def srun(site: Site, compute: ComputeSettings) -> list[str]:
    """Return the srun command that starts one rank per device.

    It repeats the job's layout, not all of which srun inherits.
    """
    cpus_per_task = training_request(site, compute)["cpus_per_task"]
    return [
        "srun",
        f"--nodes={compute.nodes}",
        f"--ntasks={compute.devices}",
        f"--ntasks-per-node={compute.devices // compute.nodes}",
        f"--cpus-per-task={cpus_per_task}",
        "--kill-on-bad-exit",
        "--export=ALL",
    ]


def setup_lines(site: Site) -> str:
    """Return the shell lines that a job runs before its command."""
    # This comes after the site's lines, as a module that they load may bring its own Python.
    prefer_our_python = f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"'
    lines = ["set -eo pipefail", _DEFINE_MODULE, *site.setup, prefer_our_python]
    return "\n".join([*lines, "set -u;"])


class Requests:
    """Gives the workflow's rules their `resources`, which are empty without Slurm."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._site = plan.site

    def _resources(self, request: dict[str, Any]) -> dict[str, Any]:
        if not self._plan.on_slurm:
            return {}
        return {key: value for key, value in request.items() if value is not None}

    def cpu(self, memory_gb: int = 4) -> dict[str, Any]:
        """Return the resources of a rule that needs no GPU."""
        return self._resources(cpu_request(self._site, memory_gb))

    def one_device(self) -> dict[str, Any]:
        """Return the resources of a rule that uses one device of the study's accelerator."""
        compute = ComputeSettings(accelerator=self._plan.study.compute.accelerator)
        return self._resources(training_request(self._site, compute))

    def training(self, receipt_of: Callable[[Any], Path]) -> dict[str, Any]:
        """Return the resources of a training rule, each as a function of a job's wildcards.

        receipt_of: a function that gives a job's output from its wildcards.
        """
        if not self._plan.on_slurm:
            return {}

        def resource_function(key: str) -> Callable[[Any], Any]:
            def value(wildcards: Any) -> Any:
                receipt = receipt_of(wildcards)
                compute = self._plan.compute(receipt)
                queue_position = self._plan.queue_position(receipt)
                return training_request(self._site, compute, queue_position)[key]

            return value

        keys = training_request(self._site, ComputeSettings())
        return {key: resource_function(key) for key in keys}

    @property
    def accelerator(self) -> str:
        """Return the --accelerator of a `one_device` job. If it was given a GPU, it must use it."""
        requested = self._plan.study.compute.accelerator
        return "cuda" if self._plan.on_slurm and requested == "auto" else requested

    @property
    def hang_flags(self) -> list[str]:
        return [f"--hang-minutes={self._site.hang_minutes}"] if self._site.hang_minutes else []

    def launcher(self, receipt: str | Path) -> list[str]:
        """Return the command that goes before `maskmill train`: srun, or else a plain `env`."""
        if not self._plan.on_slurm:
            return ["env"]
        return srun(self._site, self._plan.compute(Path(receipt)))

    def shell_prefix(self) -> str:
        """Return the site's setup lines, with their braces escaped for Snakemake."""
        return setup_lines(self._site).replace("{", "{{").replace("}", "}}")
