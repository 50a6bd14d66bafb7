"""Linear layers on a CPU through oneDNN, which comes with torch.

torch multiplies fp32 matrices with MKL, which leaves AVX-512 unused on AMD's processors. There,
oneDNN is about twice as fast. The choice depends on the processor and the shapes, and never on a
timing, so a machine gives the same numbers every time.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# torch.compile uses this kernel on a CPU. Some builds of torch lack it.
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
# oneDNN takes a millisecond to compile a kernel for each new shape, and packed batches differ in
# their numbers of tokens. So the rows are padded to a multiple of this.
_ROW_MULTIPLE = 64
# Below these sizes, the overhead of a call from Python takes up the gain.
_LEAST_MULTIPLICATIONS = 1 << 24
_LEAST_WIDTH = 128


def can_run(x: Tensor) -> bool:
    """Return whether oneDNN may take `x`: plain fp32 on a CPU, and not traced or counted."""
    if torch.compiler.is_compiling() or not (_HAS_ONEDNN and x.is_cpu and x.numel()):
        return False
    is_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32 and not is_in_torch_dispatch_mode()


def processor() -> Mapping[str, Any]:
    """Return what torch knows of this processor, which for an older torch is nothing."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@cache
def beats_mkl() -> bool:
    """Return whether this is one of AMD's processors with AVX-512."""
    return "AMD" in processor().get("cpu_name", "") and bool(processor().get("avx512_f"))


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Return whether a linear layer with this input and weight should go through oneDNN."""
    is_large = x.numel() * len(weight) >= _LEAST_MULTIPLICATIONS
    return can_run(x) and is_large and weight.ndim == 2 and beats_mkl()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return grad.T @ x. oneDNN copies its left operand, so the narrower one goes there."""
    if grad.shape[1] <= x.shape[1]:
        return product(grad.T, x.T)
    return product(x.T, grad.T).T.contiguous()


def _padded(x: Tensor) -> Tensor:
    spare = -len(x) % _ROW_MULTIPLE
    return torch.cat([x, x.new_zeros(spare, x.shape[1])]) if spare else x.contiguous()


class _Linear(torch.autograd.Function):
    """F.linear, for `x` of shape (..., inputs)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # resize_ drops the padding without making a view, which the caller could not overwrite.
        return product(_padded(x.flatten(0, -2)), weight, bias).resize_(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grads[0].flatten(0, -2)
        of_x, of_weight, of_bias = ctx.needs_input_grad
        grad_bias = grad.sum(dim=0) if of_bias else None
        if torch.is_grad_enabled():  # A loss needs the gradient of this gradient.
            return grads[0] @ weight, grad.T @ x.flatten(0, -2), grad_bias
        grad = _padded(grad)
        grad_x = product(grad, weight.T).resize_(x.shape) if of_x else None
        grad_weight = weight_gradient(grad, _padded(x.flatten(0, -2))) if of_weight else None
        return grad_x, grad_weight, grad_bias


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim > 1 and is_faster(input, weight):
        return _Linear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


class _LinearLayers(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (_linear if func is F.linear else func)(*args, **kwargs or {})


def linear_layers(device: torch.device, width: int) -> AbstractContextManager[object]:
    """Within this context, the linear layers of any model use oneDNN where it is faster.

    width: the model's hidden size.
    """
    pays = device.type == "cpu" and width >= _LEAST_WIDTH and beats_mkl()
    return _LinearLayers() if pays else nullcontext()
