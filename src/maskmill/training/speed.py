"""How fast a run goes, and how much of a batch a device can take at once."""

import re
from collections.abc import Callable
from functools import cache
from time import perf_counter

import torch

from maskmill.errors import InputError
from maskmill.settings import GPUS

# Later micro-batches may have longer texts and larger images than the trial's, and the allocator
# wastes some memory.
_HEADROOM = 1.5


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """FLOP/s of the best of three large products."""
    side, seconds = 8192 if device.type == "cuda" else 768, []
    matrix = torch.ones(side, side, device=device, dtype=dtype)
    for _ in range(4):
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(perf_counter() - started)
    return 2 * side**3 / min(seconds[1:])


def peak_flops(device: torch.device, half: bool) -> float:
    """One device's: from the data sheet of a GPU that we know, and else measured."""
    if device.type != "cuda":
        return matmul_rate(device, torch.float32, torch.get_num_threads())
    words = re.findall(r"\w+", torch.cuda.get_device_name(device).lower().replace("rtx 4", "rtx4"))
    # The sheets' figures for the H100 and H200 are for their faster, SXM form.
    slower = {"pcie", "nvl"} & {*words} and "a100" not in words
    if (known := next((word for word in words if word in GPUS), None)) and not slower:
        return 1e12 * GPUS[known][0 if half else 1]
    return matmul_rate(device, torch.bfloat16 if half else torch.float32, 1)


def largest_micro_batch(share: int, peak_bytes: Callable[[int], float], room: float) -> int:
    """The largest divisor of `share` that fits, judged from trials of ever larger ones.

    peak_bytes(n): the memory that a forward and backward pass of n examples takes, or inf.
    """
    fitting, tried = 0, [(0, 0.0)]
    for size in (n for n in range(1, share + 1) if share % n == 0):
        if len(tried) > 2:  # Memory grows linearly, so no trial comes near the limit.
            (small, less), (large, more) = tried[-2:]
            each = _HEADROOM * max(0.0, more - less) / (large - small)
            if more + each * size - each / _HEADROOM * large > room:
                break
        if (needed := peak_bytes(size)) > room:
            break
        fitting = size
        tried.append((size, needed))
    if not fitting:
        raise InputError("Not even one example fits on this GPU. Free it, or use a smaller model.")
    return fitting


def cuda_peak(work: Callable[[], object]) -> float:
    """The bytes that `work` adds at its peak."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    try:
        work()
    except torch.OutOfMemoryError:
        return float("inf")
    return torch.cuda.max_memory_allocated() - before


class DeviceValues:
    """Numbers on their way from the device. Starting the copy does not wait for it."""

    def __init__(self, names: list[str], values: torch.Tensor) -> None:
        self._names, self._values = names, values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.Event() if values.is_cuda else None
        if self._arrived:
            self._arrived.record()

    def get(self) -> dict[str, float]:
        if self._arrived:
            self._arrived.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))
