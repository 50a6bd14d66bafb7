"""Fitting a job to its device, before the first step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device

from maskmill.training import hardware, speed
from maskmill.training.job import Job, Stepwise
from maskmill.vilt.accelerating import accelerate
from maskmill.vilt.model import Vilt

_COMPILED_FROM = 200_000  # examples; we assume that compiling takes about a minute


def accelerate_job(job: Job) -> list[str]:
    compute, on_gpu = job.compute, hardware.accelerator(job.compute) == "cuda"
    repays = on_gpu and job.steps * job.settings.batch_size >= _COMPILED_FROM
    compiled = compute.compile == "on" or (compute.compile == "auto" and repays)
    if not isinstance(job.model, Vilt):
        return []
    model, half = job.model.to(hardware.device(compute)), hardware.is_half(compute)
    return accelerate(model, half, on_gpu and half, "inductor" if compiled else None)


def fitting_micro_batch(job: Job, gauge: Callable[[Any], float], room: float) -> int:
    """`gauge(work)` gives the memory that `work` takes. The trials change no weight or state."""
    device, model = hardware.device(job.compute), job.model

    def attempt(size: int) -> None:
        batches = move_data_to_device(job.batches.step(0, [slice(0, size)])[0], device)
        with torch.autocast(device.type, torch.bfloat16, enabled=hardware.is_half(job.compute)):
            if isinstance(model, Stepwise):
                model.begin_step(batches, alone=True)
            loss = job.losses(model, batches[0])["loss"]
        loss.backward()

    def peak_bytes(size: int) -> float:
        needed = gauge(partial(attempt, size))
        model.zero_grad()
        return needed

    model.to(device).train()
    # Still to come: gradients that accumulate, DDP's copy of them, and AdamW's two moments.
    room -= 4 * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    share = job.settings.batch_size // job.compute.devices
    return speed.largest_micro_batch(share, peak_bytes, room)


def micro_batch_of(job: Job) -> int | None:
    """The study's, or on a GPU the largest that fits on every rank."""
    if job.compute.micro_batch or hardware.accelerator(job.compute) == "cpu":
        return job.compute.micro_batch
    torch.cuda.set_device(device := hardware.device(job.compute))
    job.model.to(device)
    torch.cuda.empty_cache()
    return hardware.least(fitting_micro_batch(job, speed.cuda_peak, torch.cuda.mem_get_info()[0]))
