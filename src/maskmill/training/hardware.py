"""Choosing a job's device and precision, and setting up its processes."""

import ctypes
import os
import platform
from datetime import timedelta
from functools import cache

import torch

from maskmill.core import distributed, watchdog
from maskmill.core.errors import InputError, warn
from maskmill.core.settings import ComputeSettings
from maskmill.models.onednn import processor
from maskmill.training import gpus

# Options of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _was_given_gpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").strip() not in ("", "-1", "NoDevFiles")


@cache
def _warn_of_unused_gpus() -> None:
    warn(f"the GPUs here are not used: {gpus.driver_problem()}")


def accelerator(compute: ComputeSettings) -> str:
    """Return "cuda" or "cpu". Raise InputError if the job needs GPUs that it cannot use.

    A job that Slurm gave GPUs uses them or fails. It never falls back on the CPU.
    """
    if compute.accelerator == "cpu":
        return "cpu"
    if compute.accelerator == "auto" and not torch.cuda.is_available():
        if not _was_given_gpus():
            return "cpu"
        if "SLURM_JOB_ID" not in os.environ:
            _warn_of_unused_gpus()
            return "cpu"
    gpus_per_node = compute.devices // compute.nodes
    problem = gpus.driver_problem()
    if not problem and torch.cuda.device_count() < gpus_per_node:
        problem = f"torch sees {torch.cuda.device_count()}. Check CUDA_VISIBLE_DEVICES."
    if not problem:
        problem = gpus.architecture_problem(_local_rank())
    if problem:
        raise InputError(
            f"This job needs {gpus_per_node} GPUs on {platform.node()}, but {problem} To train "
            "on the CPU, set compute.accelerator to cpu."
        )
    return "cuda"


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def precision(compute: ComputeSettings) -> str:
    """Return the training precision, as `compute.precision` names it.

    "auto" gives bf16 only on a GPU that supports it natively. Emulated bf16 is slower than fp32.
    """
    if compute.precision != "auto":
        return compute.precision
    native = accelerator(compute) == "cuda" and torch.cuda.is_bf16_supported(False)
    return "bf16-mixed" if native else "32-true"


def device(compute: ComputeSettings) -> torch.device:
    """Return this rank's device."""
    if accelerator(compute) == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", _local_rank())


def device_name(compute: ComputeSettings) -> str:
    """Return a description of this rank's device, for people to read."""
    if accelerator(compute) == "cuda":
        return torch.cuda.get_device_name(device(compute))
    return f"CPU process of {max(1, compute.threads // compute.devices)} thread(s)"


def machine_name() -> str:
    """Return the system and the processor. Different processors round differently."""
    # A virtual machine may give processors of several generations one name.
    name = processor().get("cpu_name", ""), f"({torch.backends.cpu.get_cpu_capability()})"
    return " ".join(filter(None, (platform.system(), platform.machine(), *name)))


def tune_cpu() -> None:
    """Remove two causes of slow steps on a CPU, for the rest of this process."""
    # Saturated softmaxes give subnormal numbers, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    # glibc gives large freed blocks back to the system, so every step would page-fault on an
    # embedding's gradient again.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def join_ranks(compute: ComputeSettings) -> None:
    """Set up this process's threads, kernels and watchdog, and connect to any other ranks."""
    torch.set_num_threads(max(1, compute.threads // compute.devices))
    tune_cpu()
    # cuDNN's attention builds a graph for each new shape, and with a mask can give NaN gradients.
    torch.backends.cuda.enable_cudnn_sdp(False)
    on_gpu = accelerator(compute) == "cuda"
    # A full-size step can take a CPU an hour, so a CPU job has no limit by default.
    minutes = compute.hang_minutes or (watchdog.GPU_MINUTES if on_gpu else None)
    watchdog.set_limit(minutes)
    if compute.devices > 1 and not torch.distributed.is_initialized():
        if on_gpu:
            torch.cuda.set_device(device(compute))
        timeout = timedelta(minutes=max(minutes, watchdog.GPU_MINUTES)) if minutes else None
        distributed.join("nccl" if on_gpu else "gloo", timeout)


def is_half(compute: ComputeSettings) -> bool:
    """Return whether training uses mixed precision."""
    return precision(compute) != "32-true"


def autocast(compute: ComputeSettings) -> torch.autocast:
    """Return the context of a training pass. Trials use it too, so that nothing compiles twice."""
    return torch.autocast(
        accelerator(compute), torch.bfloat16, is_half(compute), cache_enabled=False
    )


def scores_in_half(compute: ComputeSettings) -> bool:
    """Return whether all pairs are scored in fp16, with a recheck in fp32.

    "auto" means fp16 on a GPU only, since a CPU is seldom faster in fp16. A study that asks for
    fp32 training gets fp32 scoring too.
    """
    if compute.half_scoring != "auto":
        return compute.half_scoring == "on"
    return accelerator(compute) == "cuda" and compute.precision != "32-true"
