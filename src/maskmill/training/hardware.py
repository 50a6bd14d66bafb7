"""Devices, precision and processes."""

import ctypes
import os
import platform
from datetime import timedelta

import torch

from maskmill.errors import InputError
from maskmill.settings import ComputeSettings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def accelerator(compute: ComputeSettings) -> str:
    if compute.accelerator == "cpu" or (
        compute.accelerator == "auto" and not torch.cuda.is_available()
    ):
        return "cpu"
    if torch.cuda.device_count() < (wanted := compute.devices // compute.nodes):
        raise InputError(
            f"This job needs {wanted} GPUs here, and torch sees {torch.cuda.device_count()}. Check "
            "the driver and CUDA_VISIBLE_DEVICES, or set compute.accelerator to cpu."
        )
    return "cuda"


def precision(compute: ComputeSettings) -> str:
    """bf16 on a GPU that has it natively. Where it is emulated it is slower than fp32."""
    if compute.precision != "auto":
        return compute.precision
    native = accelerator(compute) == "cuda" and torch.cuda.is_bf16_supported(False)
    return "bf16-mixed" if native else "32-true"


def device(compute: ComputeSettings) -> torch.device:
    if accelerator(compute) == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def device_name(compute: ComputeSettings) -> str:
    if accelerator(compute) == "cuda":
        return torch.cuda.get_device_name(device(compute))
    return f"CPU process of {max(1, compute.threads // compute.devices)} thread(s)"


def _keep_freed_memory() -> None:
    """glibc gives large freed blocks back to the system, so a CPU would fault in the pages of an
    embedding's gradient again in every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def join_ranks(compute: ComputeSettings) -> None:
    """Meet the other processes of this job, if it has any."""
    torch.set_num_threads(max(1, compute.threads // compute.devices))
    # Saturated softmaxes give subnormal numbers, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    _keep_freed_memory()
    if compute.devices > 1 and not torch.distributed.is_initialized():
        on_gpu = accelerator(compute) == "cuda"
        if on_gpu:
            torch.cuda.set_device(device(compute))
        # One rank may wait hours for another's share of the scoring. Its launcher ends dead jobs.
        backend = "nccl" if on_gpu else "gloo"
        torch.distributed.init_process_group(backend, timeout=timedelta(days=1))


def is_half(compute: ComputeSettings) -> bool:
    return precision(compute) != "32-true"
