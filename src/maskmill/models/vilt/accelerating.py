"""Switching on fused attention and compiled blocks, each only after it has passed a trial.

Both depend on the GPU, its driver and a compiler. One that fails there must cost speed, not a run.
"""

import copy
from collections.abc import Callable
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


def _trial(block: Block, half: bool) -> list[torch.Tensor]:
    """A block's outputs and input gradients, on a few sequences of unequal length."""
    weight, each = block.norm1.weight, np.arange(3)
    pairs = to_device(
        pack_pairs(np.array([5, 12, 9]), np.array([40, 7, 150]), each, each), weight.device
    )
    x = torch.randn(len(pairs.slots), len(weight), generator=torch.Generator().manual_seed(0))
    x = x.to(weight.device).requires_grad_()
    # As Lightning calls it, or the first step would compile other graphs than these.
    with torch.autocast(weight.device.type, torch.bfloat16, half, cache_enabled=False):
        added = block(x, pairs) - x
    return [added.detach(), *torch.autograd.grad(added.square().sum(), x)]


def _passes(name: str, change: Callable[[Block], None], block: Block, half: bool) -> bool:
    plain, changed = copy.deepcopy(block).eval(), copy.deepcopy(block).eval()
    try:
        change(changed)
        found, expected = _trial(changed, half), _trial(plain, half)
        device = block.norm1.weight.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            with_dropout = _trial(changed.train(), half)  # These are the graphs that train.
        if all(each.isfinite().all() for each in with_dropout) and all(
            (a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)
        ):
            return True
        reason = "its results differ"
    except Exception as error:  # Kernels and compilers raise nearly anything.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    warn(f"{name} does not work here ({reason}), so training goes on without it.")
    return False


def accelerate(transformer: Transformer, half: bool, fused: bool, backend: str | None) -> list[str]:
    """Change the blocks, which are on their device, for training. Return what is now in use."""
    wanted = {"fused attention": _fuse_attention} if fused else {}
    changes: dict[str, Any] = wanted | ({"torch.compile": _compiler(backend)} if backend else {})
    blocks: list[Any] = list(transformer.blocks)
    passed = [name for name, change in changes.items() if _passes(name, change, blocks[0], half)]
    for name in passed:
        for block in blocks:
            changes[name](block)
    return passed
