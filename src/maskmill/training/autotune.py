"""Trials before the first step: which kernels work, which micro-batch fits, what a pass costs."""

import math
from collections.abc import Callable
from functools import partial

import torch

from maskmill import distributed
from maskmill.models.measuring import count_flops
from maskmill.models.packing import Batch, to_device
from maskmill.training import hardware, speed
from maskmill.training.job import Job

_COMPILED_FROM = 200_000  # examples; we assume that compiling takes about a minute
_MEASURED_EXAMPLES = 24  # at most: attention that is written out takes more memory


def accelerate_job(job: Job) -> list[str]:
    compute, on_gpu = job.compute, hardware.accelerator(job.compute) == "cuda"
    repays = on_gpu and job.steps * job.settings.batch_size >= _COMPILED_FROM
    compiled = compute.compile == "on" or (compute.compile == "auto" and repays)
    model, half = job.learner.to(hardware.device(compute)).model, hardware.is_half(compute)
    return model.accelerate(half, on_gpu and half, "inductor" if compiled else None)


def _first_examples(job: Job, size: int) -> Batch:
    batches, _ = job.batches.step(0, [slice(0, size)], job.learner.model, alone=True)
    return to_device(batches[0], hardware.device(job.compute))


def _trial(job: Job, batch: Batch) -> None:
    """Take a forward and a backward pass, and leave no trace in the model."""
    learner, device = job.learner.train(), hardware.device(job.compute)
    buffers = [buffer.clone() for buffer in learner.buffers()]
    try:
        half = hardware.is_half(job.compute)
        # As Lightning calls it, or compiled blocks would be compiled again.
        with torch.autocast(device.type, torch.bfloat16, half, cache_enabled=False):
            learner.begin_step([batch], [0], alone=True)
            loss = learner.losses(batch)["loss"]
        loss.backward()
    finally:
        learner.zero_grad()
        for buffer, before in zip(learner.buffers(), buffers, strict=True):
            buffer.copy_(before)


def flop_counter(job: Job, micro_batch: int) -> Callable[[Batch], float]:
    """Return the model's own count, or for one that has none, that of one measured pass."""
    model = job.learner.model
    if model.counts_flops:
        return model.flops
    size = math.gcd(micro_batch, _MEASURED_EXAMPLES)
    each = count_flops(partial(_trial, job, _first_examples(job, size))) / size
    return lambda batch: each * batch.size


def fitting_micro_batch(
    job: Job, gauge: Callable[[Callable[[], object]], float], room: float
) -> int:
    """`gauge(work)` gives the memory that `work` takes."""
    job.learner.to(hardware.device(job.compute))
    # Still to come: gradients that accumulate, DDP's copy of them, and AdamW's two moments.
    room -= 4 * sum(p.nbytes for p in job.learner.parameters() if p.requires_grad)
    share = job.settings.batch_size // job.compute.devices
    return speed.largest_micro_batch(
        share, lambda size: gauge(lambda: _trial(job, _first_examples(job, size))), room
    )


def micro_batch_of(job: Job) -> int | None:
    """Return the study's, or on a GPU the largest that fits on every rank."""
    if job.compute.micro_batch or hardware.accelerator(job.compute) == "cpu":
        return job.compute.micro_batch
    torch.cuda.set_device(device := hardware.device(job.compute))
    job.learner.to(device)
    torch.cuda.empty_cache()
    fitting = fitting_micro_batch(job, speed.cuda_peak, torch.cuda.mem_get_info()[0])
    return min(distributed.all_gather_objects(fitting))
