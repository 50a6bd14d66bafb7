"""What each rule asks of Slurm, as Snakemake resources. Without Slurm, nothing."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from maskmill.planning.hardware import CPU_RANK_GB
from maskmill.planning.plan import Plan
from maskmill.settings import ComputeSettings
from maskmill.study.site import Site

_SETUP = """\
if ! type module >/dev/null 2>&1 && [ -n "${MODULESHOME:-}" ]; then . "$MODULESHOME/init/bash"; fi
"""
# Inside a job, Snakemake drops SLURM_CONF, without which some sites' srun and squeue find no Slurm.
CONF_VARIABLE = "MASKMILL_SLURM_CONF"
_RESTORE_CONF = f'if [ -n "${{{CONF_VARIABLE}:-}}" ]; then export SLURM_CONF="${CONF_VARIABLE}"; fi'


def carry_slurm_conf() -> None:
    if "SLURM_CONF" in os.environ:
        os.environ[CONF_VARIABLE] = os.environ["SLURM_CONF"]


def _common(site: Site) -> dict[str, Any]:
    # With the key `mpi` the plugin starts no srun of its own, which would run before our shell
    # prefix. With no value it allows a single task, which it refuses of a real MPI job.
    return {"slurm_account": site.account, "qos": site.qos, "runtime": site.minutes, "mpi": ""}


def cpu_request(site: Site, memory_gb: int) -> dict[str, Any]:
    return _common(site) | {"slurm_partition": site.cpu_partition, "mem_mb": 1000 * memory_gb}


def training_request(site: Site, compute: ComputeSettings, rank: int = 0) -> dict[str, Any]:
    per_node, on_gpus = compute.devices // compute.nodes, compute.accelerator != "cpu"
    gres = ":".join(filter(None, ("gpu", site.gpu_type, str(per_node))))
    extra = f"--ntasks-per-node={per_node} --signal=USR1@{site.warning} --nice={10 * rank}"
    if on_gpus and re.search(r"[^\w.]", site.gpu_type or ""):  # The plugin refuses it as `gres`.
        gres, extra = "", f"--gpus-per-node={site.gpu_type}:{per_node} {extra}"
    cpus = site.cpus_per_gpu if on_gpus else compute.threads // compute.devices + compute.workers
    return _common(site) | {
        "slurm_partition": site.partition if on_gpus else site.cpu_partition,
        "gres": gres if on_gpus else "",
        "constraint": site.constraint if on_gpus else None,
        "nodes": compute.nodes,
        "tasks": compute.devices,
        "cpus_per_task": cpus,
        "mem_mb": 1000 * per_node * (site.memory_gb_per_gpu if on_gpus else CPU_RANK_GB),
        # Or the plugin turns `tasks` into --ntasks-per-gpu, which many sites refuse.
        "tasks_per_gpu": 0,
        "slurm_extra": extra,
    }


def asks_for_gpus(request: Mapping[str, Any]) -> bool:
    return bool(request.get("gres")) or "--gpus-per-node" in (request.get("slurm_extra") or "")


def sbatch_options(request: dict[str, Any], exclude: str | None = None) -> list[str]:
    """The same request, for sbatch itself."""
    flags = {"slurm_account": "account", "slurm_partition": "partition", "runtime": "time"}
    flags |= {"mem_mb": "mem", "tasks": "ntasks", "cpus_per_task": "cpus-per-task"}
    flags |= {name: name for name in ("qos", "gres", "constraint", "nodes", "exclude")}
    request = request | {"exclude": exclude}
    options = [f"--{flag}={request[key]}" for key, flag in flags.items() if request.get(key)]
    return options + request.get("slurm_extra", "").split()


def srun(site: Site, compute: ComputeSettings) -> list[str]:
    """What starts one rank per device. The plugin hides the job's layout from srun."""
    cpus = training_request(site, compute)["cpus_per_task"]
    return [
        *("srun", f"--nodes={compute.nodes}", f"--ntasks={compute.devices}"),
        f"--ntasks-per-node={compute.devices // compute.nodes}",
        *(f"--cpus-per-task={cpus}", "--kill-on-bad-exit", "--export=ALL"),
    ]


def setup_lines(site: Site) -> str:
    """What a job runs first. A module that brings its own Python does not displace ours."""
    ours = f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"'
    return "\n".join(["set -eo pipefail", _RESTORE_CONF, _SETUP, *site.setup, ours, "set -u;"])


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
                compute, rank = self._plan.compute(receipt), self._plan.queue_position(receipt)
                return training_request(self._site, compute, rank)[key]

            return value

        keys = training_request(self._site, ComputeSettings()) if self._plan.on_slurm else {}
        return {key: getter(key) for key in keys}

    @property
    def accelerator(self) -> str:
        """For a job of `one_device`. One that asks Slurm for a GPU must use it."""
        wished = self._plan.study.compute.accelerator
        return "cuda" if self._plan.on_slurm and wished == "auto" else wished

    def launcher(self, receipt: str | Path) -> list[str]:
        """What goes before `maskmill train`."""
        return (
            srun(self._site, self._plan.compute(Path(receipt))) if self._plan.on_slurm else ["env"]
        )

    def shell_prefix(self) -> str:
        return setup_lines(self._site).replace("{", "{{").replace("}", "}}")
