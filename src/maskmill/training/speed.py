"""Measuring a device's peak speed and memory, and reading values from it without waiting."""

import re
from collections.abc import Callable
from functools import cache
from time import perf_counter

import torch

from maskmill.core.errors import InputError
from maskmill.core.settings import GPUS

# Later micro-batches may have longer texts and larger images than the trial's, and the allocator
# wastes some memory.
_HEADROOM = 1.5


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Return the FLOP/s of the fastest of three large matrix products, after one to warm up.

    `threads` is only part of the cache's key.
    """
    side = 8192 if device.type == "cuda" else 768
    seconds = []
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    for _ in range(4):
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(perf_counter() - started)
    return 2 * side**3 / min(seconds[1:])


def peak_flops(device: torch.device, half: bool) -> float:
    """Return one device's peak FLOP/s: the data sheet's for a known GPU, and otherwise measured."""
    if device.type != "cuda":
        return matmul_rate(device, torch.float32, torch.get_num_threads())
    words = re.findall(r"\w+", torch.cuda.get_device_name(device).lower().replace("rtx 4", "rtx4"))
    # The sheets' figures for the H100 and H200 are for their faster, SXM form.
    is_slower_form = ("pcie" in words or "nvl" in words) and "a100" not in words
    known_gpu = next((word for word in words if word in GPUS), None)
    if known_gpu and not is_slower_form:
        return 1e12 * GPUS[known_gpu][0 if half else 1]
    return matmul_rate(device, torch.bfloat16 if half else torch.float32, 1)


def largest_micro_batch(share: int, peak_bytes: Callable[[int], float], room: float) -> int:
    """Return the largest divisor of `share` that fits in `room` bytes, trying ever larger ones.

    share: one rank's examples in a step.
    peak_bytes(n): the bytes that a forward and backward pass of n examples takes, or inf.
    """
    fitting = 0
    trials = [(0, 0.0)]  # (examples, bytes)
    for size in (n for n in range(1, share + 1) if share % n == 0):
        # Memory grows linearly, so extrapolate from the last two trials. No trial then has to come
        # near the limit.
        if len(trials) > 2:
            (small, small_bytes), (large, large_bytes) = trials[-2:]
            per_example = _HEADROOM * max(0.0, large_bytes - small_bytes) / (large - small)
            # The fixed part of the memory, plus `size` examples with headroom.
            predicted = large_bytes + per_example * size - per_example / _HEADROOM * large
            if predicted > room:
                break
        needed = peak_bytes(size)
        if needed > room:
            break
        fitting = size
        trials.append((size, needed))
    if not fitting:
        raise InputError("Not even one example fits on this GPU. Free it, or use a smaller model.")
    return fitting


def cuda_peak(work: Callable[[], object]) -> float:
    """Return the GPU bytes that calling `work` adds at its peak, or inf if memory runs out."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    try:
        work()
    except torch.OutOfMemoryError:
        return float("inf")
    return torch.cuda.max_memory_allocated() - before


class DeviceValues:
    """Named scalars that are being copied to the host. Creating this does not wait for the copy."""

    def __init__(self, names: list[str], values: torch.Tensor) -> None:
        self._names = names
        self._values = values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.Event() if values.is_cuda else None
        if self._arrived:
            self._arrived.record()

    def get(self) -> dict[str, float]:
        """Wait for the copy, and return the values by name."""
        if self._arrived:
            self._arrived.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))
