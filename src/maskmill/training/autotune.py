"""Trial passes before the first step, to choose kernels and a micro-batch size."""

from collections.abc import Callable

import torch

from maskmill.core import distributed
from maskmill.models.packing import Batch, to_device
from maskmill.training import hardware, speed
from maskmill.training.job import Job

_MIN_EXAMPLES_TO_COMPILE = 200_000  # We assume that compiling takes about a minute.


def accelerate_job(job: Job) -> list[str]:
    """Move the learner to its device, switch on the faster kernels, and return their names."""
    compute = job.compute
    on_gpu = hardware.accelerator(compute) == "cuda"
    worth_compiling = on_gpu and job.steps * job.settings.batch_size >= _MIN_EXAMPLES_TO_COMPILE
    should_compile = compute.compile == "on" or (compute.compile == "auto" and worth_compiling)
    model = job.learner.to(hardware.device(compute)).model
    half = hardware.is_half(compute)
    return model.accelerate(half, on_gpu and half, "inductor" if should_compile else None)


def _first_examples(job: Job, size: int) -> Batch:
    """Return the first `size` examples of step 0 as one micro-batch, on the job's device."""
    batches, _ = job.batches.step(0, [slice(0, size)], job.learner.model, alone=True)
    return to_device(batches[0], hardware.device(job.compute))


def _trial(job: Job, batch: Batch) -> None:
    """Run a forward and a backward pass, then clear the gradients and restore the buffers."""
    learner = job.learner.train()
    buffers = [buffer.clone() for buffer in learner.buffers()]
    try:
        with hardware.autocast(job.compute):
            learner.begin_step([batch], [0], alone=True)
            loss = learner.losses(batch)["loss"]
        if loss.requires_grad:  # If it does not, the first step says why.
            loss.backward()
    finally:
        learner.zero_grad()
        for buffer, before in zip(learner.buffers(), buffers, strict=True):
            buffer.copy_(before)


def fitting_micro_batch(
    job: Job, measure_memory: Callable[[Callable[[], object]], float], free_bytes: float
) -> int:
    """Return the largest micro-batch size that can be trained in `free_bytes` of memory.

    `measure_memory(function)` calls the function, and returns the bytes that it took at its peak.
    """
    job.learner.to(hardware.device(job.compute))
    # Training will need four more copies of the weights: the accumulated gradients, DDP's copy of
    # those gradients, and AdamW's two moments.
    free_bytes -= 4 * sum(p.nbytes for p in job.learner.parameters() if p.requires_grad)
    examples_per_rank = job.settings.batch_size // job.compute.devices

    def peak_bytes(size: int) -> float:
        return measure_memory(lambda: _trial(job, _first_examples(job, size)))

    return speed.largest_micro_batch(examples_per_rank, peak_bytes, free_bytes)


def micro_batch_of(job: Job) -> int | None:
    """Return the micro-batch size that the study sets, or else the largest that fits every GPU.

    On a CPU with no size set, return None: a rank then takes its share of a step in one pass.
    """
    if job.compute.micro_batch or hardware.accelerator(job.compute) == "cpu":
        return job.compute.micro_batch
    device = hardware.device(job.compute)
    torch.cuda.set_device(device)
    job.learner.to(device)
    torch.cuda.empty_cache()
    fitting = fitting_micro_batch(job, speed.cuda_peak, torch.cuda.mem_get_info()[0])
    return min(distributed.all_gather_objects(fitting))
