"""Switch on fused attention and compiled blocks, each only after it has passed a trial.

Both depend on the GPU, its driver and a compiler. If one of them fails on a machine, the run must
go on without it. Time plays no part in the choice, since a busy GPU would then change results.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._dynamo.config
import torch._functorch.config

from maskmill.core.errors import warn
from maskmill.models.packing import pack_pairs, to_device
from maskmill.models.vilt.encoder import Block, Transformer
from maskmill.models.vilt.kernels import varlen_attention

_TOLERANCE = 0.05  # relative; bf16 keeps under three digits


def _fuse_attention(block: Block) -> None:
    block.attend = varlen_attention


def _compiler(backend: str) -> Callable[[Block], None]:
    """Return a function that compiles a block's stages before and after attention.

    Those stages see only (tokens, width), so one graph serves every batch and every block.
    """

    def apply(block: Block) -> None:
        # DDP's optimiser would cut each of these small graphs in two.
        torch._dynamo.config.optimize_ddp = False
        torch._functorch.config.backward_pass_autocast = "off"  # as in the training loop
        options: dict[str, Any] = {"dynamic": True, "fullgraph": True, "backend": backend}
        block.stages = (
            torch.compile(Block.project, **options),
            torch.compile(Block.finish, **options),
        )

    return apply


def _trial(block: Block, half: bool) -> list[torch.Tensor]:
    """Run a block on seeded random input. Return what it adds to the input, and the gradient."""
    weight = block.norm1.weight
    tokens, patches, indices = np.array([(5, 12, 9), (40, 7, 150), (0, 1, 2)])
    pairs = to_device(pack_pairs(tokens, patches, indices, indices), weight.device)
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(len(pairs.slots), len(weight), generator=generator, device=weight.device)
    x.requires_grad_()
    # These are the loop's autocast arguments. With others, the first step would compile again.
    with torch.autocast(weight.device.type, torch.bfloat16, half, cache_enabled=not half):
        added = block(x, pairs) - x
    return [added.detach(), *torch.autograd.grad(added.square().sum(), x)]


def _fault(before: Block, changed: Block, half: bool) -> str | None:
    """Return the reason why `changed` cannot replace `before`, or None if it can."""
    actual = _trial(changed.eval(), half)
    expected = _trial(before.eval(), half)
    with_dropout = _trial(changed.train(), half)  # Training uses the graphs with dropout.
    results = zip(actual, expected, strict=True)
    if not all((new - old).norm() <= _TOLERANCE * old.norm() for new, old in results):
        return "its results differ"
    if not all(tensor.isfinite().all() for tensor in with_dropout):
        return "its results are not finite"
    return None


def _changes(fused: bool, backend: str | None) -> dict[str, Callable[[Block], None]]:
    """Return the requested speed-ups by name. Each is a function that changes a block in place."""
    changes: dict[str, Callable[[Block], None]] = {}
    if fused:
        changes["fused attention"] = _fuse_attention
    if backend:
        changes["torch.compile"] = _compiler(backend)
    return changes


def accelerate(transformer: Transformer, half: bool, fused: bool, backend: str | None) -> list[str]:
    """Apply each speed-up that passes its trial to all blocks, and return the names of those.

    The blocks must be on their device already. Each change is tried on top of those that have
    passed, so the last trial tests the combination that will train.
    """
    blocks: list[Any] = list(transformer.blocks)
    device = blocks[0].norm1.weight.device
    passed = []
    for name, change in _changes(fused, backend).items():
        before = copy.deepcopy(blocks[0])
        changed = copy.deepcopy(blocks[0])
        try:
            change(changed)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                fault = _fault(before, changed, half)
        except Exception as error:  # Kernels and compilers raise nearly anything.
            first_line = str(error).strip().partition("\n")[0]
            fault = f"{type(error).__name__}: {first_line}"
        if fault:
            warn(f"{name} does not work here ({fault}), so training goes on without it.")
            continue
        passed.append(name)
        for block in blocks:
            change(block)
    return passed


def accelerate_untried(transformer: Transformer, backend: str | None) -> None:
    """Apply fused attention, and any compiler, without a trial. The caller must test them."""
    for change in _changes(True, backend).values():
        for block in transformer.blocks:
            change(block)
