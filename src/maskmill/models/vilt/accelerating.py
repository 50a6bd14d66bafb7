"""Switching on fused attention and compiled blocks, each only after it has passed a trial.

Both depend on the GPU, its driver and a compiler. One that fails there must cost speed, not a run,
and one that is slower there must cost nothing.
"""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch._dynamo.config
import torch._functorch.config

from maskmill.errors import warn
from maskmill.models.packing import pack_pairs, to_device
from maskmill.models.vilt.encoder import Block, Transformer
from maskmill.models.vilt.kernels import varlen_attention

_TOLERANCE = 0.05  # relative; bf16 keeps under three digits
_SLACK = 1.1  # so much slower is within the noise of a short timing
_TIMED_SEQUENCES, _TIMED_PATCHES = 64, 200  # a micro-batch of the paper's


def _fuse_attention(block: Block) -> None:
    block.attend = varlen_attention


def _compiler(backend: str) -> Callable[[Block], None]:
    def apply(block: Block) -> None:
        """What comes before and after attention sees only (tokens, width), so one graph serves
        every batch and every block."""
        # DDP's optimiser would cut each of these small graphs in two.
        torch._dynamo.config.optimize_ddp = False
        torch._functorch.config.backward_pass_autocast = "off"  # as the loop runs backward
        options: dict[str, Any] = {"dynamic": True, "fullgraph": True, "backend": backend}
        block.stages = (
            torch.compile(Block.project, **options),
            torch.compile(Block.finish, **options),
        )

    return apply


def _trial(
    block: Block,
    half: bool,
    texts: Sequence[int] = (5, 12, 9),
    patches: Sequence[int] = (40, 7, 150),
) -> list[torch.Tensor]:
    """A block's outputs and input gradients, on sequences with so many tokens and patches."""
    weight, each = block.norm1.weight, np.arange(len(texts))
    pairs = to_device(pack_pairs(np.array(texts), np.array(patches), each, each), weight.device)
    draws = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(len(pairs.slots), len(weight), generator=draws, device=weight.device)
    x.requires_grad_()
    # As Lightning calls it, or the first step would compile other graphs than these.
    with torch.autocast(weight.device.type, torch.bfloat16, half, cache_enabled=False):
        added = block(x, pairs) - x
    return [added.detach(), *torch.autograd.grad(added.square().sum(), x)]


def _seconds(block: Block, half: bool) -> float:
    """Time training on token totals that the block has not met, as most real ones will be."""
    marks = []
    for longer in range(8):
        texts = [15 + longer, *[15] * (_TIMED_SEQUENCES - 1)]
        _trial(block.train(), half, texts, [_TIMED_PATCHES] * _TIMED_SEQUENCES)[1].sum().item()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks[1:])))


def _is_timed(block: Block) -> bool:
    return block.norm1.weight.is_cuda  # A CPU compiles only when the user insists.


def _fault(before: Block, changed: Block, half: bool) -> str | None:
    found, expected = _trial(changed.eval(), half), _trial(before.eval(), half)
    with_dropout = _trial(changed.train(), half)  # These are the graphs that train.
    pairs = zip(found, expected, strict=True)
    if not all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs):
        return "its results differ"
    if not all(each.isfinite().all() for each in with_dropout):
        return "its results are not finite"
    if _is_timed(before) and (ratio := _seconds(changed, half) / _seconds(before, half)) > _SLACK:
        return f"it takes {ratio:.1f} times as long"
    return None


def _changes(fused: bool, backend: str | None) -> dict[str, Callable[[Block], None]]:
    wanted: dict[str, Callable[[Block], None]] = (
        {"fused attention": _fuse_attention} if fused else {}
    )
    return wanted | ({"torch.compile": _compiler(backend)} if backend else {})


def accelerate(transformer: Transformer, half: bool, fused: bool, backend: str | None) -> list[str]:
    """Change the blocks, which are on their device, for training. Return what is now in use.

    Each change is tried on top of those that have passed, so the last trial is of what trains.
    """
    blocks: list[Any] = list(transformer.blocks)
    device, passed = blocks[0].norm1.weight.device, []
    for name, change in _changes(fused, backend).items():
        before, changed = copy.deepcopy(blocks[0]), copy.deepcopy(blocks[0])
        try:
            change(changed)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                fault = _fault(before, changed, half)
        except Exception as error:  # Kernels and compilers raise nearly anything.
            fault = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if fault:
            warn(f"{name} does not work here ({fault}), so training goes on without it.")
            continue
        passed.append(name)
        for block in blocks:
            change(block)
    return passed


def accelerate_untried(transformer: Transformer, backend: str | None) -> None:
    """For a caller with a trial of its own."""
    for change in _changes(True, backend).values():
        for block in transformer.blocks:
            change(block)
