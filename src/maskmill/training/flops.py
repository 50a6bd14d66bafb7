"""Counting FLOPs, by watching the real model and losses at work.

A FLOP is a multiplication or an addition in a matrix product, a convolution or attention. The count
follows from the tensors' shapes, so it is the same on any device and in any precision.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from maskmill.models.packing import to_device
from maskmill.objectives.api import OverEmbeddings
from maskmill.training import hardware
from maskmill.training.job import Job

# A counted pass takes about this many FLOPs at most, which keeps its memory to a GB or two.
_PASS_FLOPS = 2e11
_FEWEST_EXAMPLES = 2  # Batch normalisation refuses a batch of one.
# A run counts this share of its work, in at most this many passes.
_COUNTED_SHARE = 0.01
_MOST_PASSES = 32
# A run with a budget has no length yet, so its schedules are sampled as if it had this one.
_NOMINAL_STEPS = 10_000


def _bilinear(x: Tensor, weight: Tensor, y: Tensor, *added: list[int], **_: object) -> int:
    """Count nn.Bilinear, whose operands are broadcast after each has got its `added` dimensions."""
    shapes = [list(operand.shape) for operand in (x, weight, y)]
    for shape, dimensions in zip(shapes, added[:3], strict=True):
        for dimension in sorted(dimensions):
            shape.insert(dimension, 1)
    return 2 * math.prod(map(max, *shapes))


_aten = torch.ops.aten
# Torch's own formulas, and those of the products that it leaves out.
_FORMULAS: dict[object, Callable[..., int]] = flop_registry | {
    _aten.dot: lambda x, *_, **__: 2 * x.numel(),
    _aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
    _aten.addmv: lambda _, matrix, *__, **___: 2 * matrix.numel(),
    _aten.addbmm: lambda _, x, y, **__: 2 * x.numel() * y.shape[2],
    _aten._euclidean_dist: lambda x, *_, out_val: 2 * x.shape[-1] * out_val.numel(),
    _aten._trilinear: _bilinear,
}


class _Counter(TorchDispatchMode):
    """Torch's FlopCounterMode, without its hooks on modules, which break `autograd.grad`."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        formula = _FORMULAS.get(func.overloadpacket)
        if not formula and torch.is_inference_mode_enabled():
            # In this mode, operators such as `linear` arrive whole, and not as their products.
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        if formula:
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


@contextmanager
def _unfused() -> Iterator[None]:
    """Switch off the kernels that hide their products: fused attention, blocks and RNNs."""
    backends = torch.backends
    onednn = bool(backends.mkldnn.enabled)
    before = backends.mha.get_fastpath_enabled(), onednn, backends.cudnn.enabled

    def switch(blocks: bool, onednn: bool, cudnn: bool) -> None:
        backends.mha.set_fastpath_enabled(blocks)
        backends.mkldnn.enabled = onednn  # type: ignore[assignment]
        backends.cudnn.enabled = cudnn

    switch(False, False, False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        switch(*before)


def count_flops(work: Callable[[], object]) -> int:
    """Call `work`, and return the FLOPs that it took."""
    with _unfused(), _Counter() as counter:
        work()
    return counter.flops


def _comparing_flops(job: Job, examples: int, width: int) -> int:
    """Count the losses that compare all of a step's embeddings, for a step of this size."""
    device = hardware.device(job.compute)
    vectors = torch.randn(2, examples, width, device=device, requires_grad=True)
    same_image = torch.eye(examples, dtype=torch.bool, device=device)

    def compare() -> None:
        for objective in job.learner.objectives:
            if isinstance(objective, OverEmbeddings):
                images, texts = torch.nn.functional.normalize(vectors, dim=2)
                loss = objective.step_loss(images, texts, same_image)
                if loss.requires_grad:
                    loss.backward()

    return count_flops(compare)


def sampled_step_flops(job: Job, examples: int, passes: int = 1) -> float:
    """Return the FLOPs of a whole step, from `passes` steps of at most `examples` each.

    The steps are spread over the run, and have the same examples whatever its seed. They change the
    job's learner, so do not train it afterwards.
    """
    batch_size = job.settings.batch_size
    size = min(examples, batch_size)
    settings = replace(job.settings, batch_size=size, steps=job.steps or _NOMINAL_STEPS)
    batches = replace(job.batches, settings=settings, seed=0)
    device = hardware.device(job.compute)
    learner = job.learner.to(device).train()
    learner.freeze(job.settings.freeze)
    texts = None

    def take_steps() -> None:
        nonlocal texts
        for n in range(passes):
            step = int((n + 0.5) / passes * batches.steps)
            built, _ = batches.step(step, [slice(0, size)], learner.model, alone=True)
            (batch,) = to_device(built, device)
            with hardware.autocast(job.compute):
                learner.begin_step([batch], [n], alone=True)
                loss = learner.losses(batch)["loss"]
            if loss.requires_grad:  # If it does not, the first step says why.
                loss.backward()
            learner.zero_grad()
            texts = batch.texts

    flops = count_flops(take_steps) / passes * batch_size / size
    compares = any(isinstance(objective, OverEmbeddings) for objective in learner.objectives)
    if compares and texts and size < batch_size:  # That work grows with the square of the batch.
        width = learner.model.embed_texts(texts).shape[1]
        flops -= _comparing_flops(job, size, width) * batch_size / size
        flops += _comparing_flops(job, batch_size, width)
    learner.cpu()
    return flops


def step_flops(job: Job, budget: float | None = None) -> float:
    """Return the FLOPs of a step of the job, which must not be trained afterwards.

    The sample depends on the job's cost alone, and not on its devices or its micro-batches.
    budget: the FLOPs of the whole run, if they are to decide its steps.
    """
    batch_size = job.settings.batch_size
    rough = sampled_step_flops(job, _FEWEST_EXAMPLES)
    if not rough:
        return 0
    size = min(batch_size, max(_FEWEST_EXAMPLES, int(_PASS_FLOPS * batch_size / rough)))
    examples = _COUNTED_SHARE * batch_size * (budget / rough if budget else job.steps)
    return sampled_step_flops(job, size, min(_MOST_PASSES, math.ceil(examples / size)))
