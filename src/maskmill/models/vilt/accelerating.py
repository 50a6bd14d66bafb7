"""Switch on fused attention and compiled blocks, each only after it has passed a trial.

Both depend on the GPU, its driver and a compiler. If one of them fails on a machine, the run must
go on without it. If one is slower there than the plain code, it must stay off.
"""

import copy
import time
from collections.abc import Callable, Sequence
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
_MAX_SLOWDOWN = 1.1  # a ratio of times up to this is within the noise of a short timing
# The timed batch has the size of a micro-batch in the paper's setting.
_TIMED_SEQUENCES = 64
_TIMED_PATCHES = 200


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


def _trial(
    block: Block,
    half: bool,
    texts: Sequence[int] = (5, 12, 9),
    patches: Sequence[int] = (40, 7, 150),
) -> list[torch.Tensor]:
    """Run a block on seeded random input. Return what it adds to the input, and the gradient.

    texts, patches: the number of text tokens, and of patches, in each sequence.
    """
    weight = block.norm1.weight
    indices = np.arange(len(texts))
    pairs = to_device(
        pack_pairs(np.array(texts), np.array(patches), indices, indices), weight.device
    )
    generator = torch.Generator(weight.device).manual_seed(0)
    x = torch.randn(len(pairs.slots), len(weight), generator=generator, device=weight.device)
    x.requires_grad_()
    # These are the loop's autocast arguments. With others, the first step would compile again.
    with torch.autocast(weight.device.type, torch.bfloat16, half, cache_enabled=not half):
        added = block(x, pairs) - x
    return [added.detach(), *torch.autograd.grad(added.square().sum(), x)]


def _seconds(block: Block, half: bool) -> float:
    """Return the median seconds of a forward and backward pass, after two passes to warm up.

    Each pass has a total of tokens that the block has not met before, as most real batches will.
    """
    end_times = []
    for extra_tokens in range(8):
        texts = [15 + extra_tokens, *[15] * (_TIMED_SEQUENCES - 1)]
        patches = [_TIMED_PATCHES] * _TIMED_SEQUENCES
        _trial(block.train(), half, texts, patches)[1].sum().item()  # `item` waits for the GPU.
        end_times.append(time.perf_counter())
    return float(np.median(np.diff(end_times[1:])))


def _is_timed(block: Block) -> bool:
    """Return whether a change must also prove its speed.

    On a CPU it need not, because blocks are compiled there only if the user asked for it.
    """
    return block.norm1.weight.is_cuda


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
    if _is_timed(before):
        slowdown = _seconds(changed, half) / _seconds(before, half)
        if slowdown > _MAX_SLOWDOWN:
            return f"it takes {slowdown:.1f} times as long"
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
