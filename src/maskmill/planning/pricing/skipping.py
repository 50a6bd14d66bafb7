"""Running a model without its heavy arithmetic, so that counting a large one takes a second.

Torch's meta device would do that too, but it stops at any line that reads a value, such as
`if mask.any()`. Here every tensor has values. They only mean nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_LARGE = 1 << 18  # values


def _mapped(value: Any, change: Callable[[Tensor], object]) -> Any:
    """Apply `change` to each tensor in an operator's arguments or results."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(item, change) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def _tensors(values: Any) -> list[Tensor]:
    """Return the tensors in an operator's arguments or results."""
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _are_floats(results: object) -> bool:
    return {tensor.is_floating_point() for tensor in _tensors(results)} == {True}


class SkippingLargeOperators(TorchDispatchMode):
    """In this context, an operator that computes floats from a large tensor is not carried out.

    A large result is one zero, repeated, and so takes no memory. A small result is random, so that
    a loss which normalises or inverts it still works.
    """

    def __init__(self) -> None:
        super().__init__()
        self._zero = torch.zeros(16, dtype=torch.uint8)
        self._results: dict[str, Any] = {}  # on the meta device, by operator and arguments

    def _is_large(self, tensor: Tensor) -> bool:
        """Return whether the tensor is large, or is a part of a large result."""
        if not tensor.is_cpu or tensor.is_sparse:
            return False
        return tensor.numel() > _LARGE or tensor.data_ptr() == self._zero.data_ptr()

    def _made_up(self, like: Tensor) -> Tensor:
        if like.numel() > _LARGE:
            return self._zero.view(like.dtype)[0].expand(like.shape)
        return torch.rand(like.shape, dtype=like.dtype)

    def _shapes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the operator's results on the meta device, or None if they depend on values."""
        key = str((func, _mapped((args, kwargs), lambda tensor: (tensor.shape, tensor.dtype))))
        if key not in self._results:
            args, kwargs = _mapped(
                (args, kwargs), lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")
            )
            try:
                self._results[key] = func(*args, **kwargs)
            except RuntimeError:  # If the arguments are at fault, the real operator says so too.
                self._results[key] = None
        return self._results[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A made-up token may lie outside the vocabulary of a checkpoint's own embeddings.
        is_lookup = func is torch.ops.aten.embedding.default
        if func.is_view or not (is_lookup or any(map(self._is_large, _tensors(args)))):
            return func(*args, **kwargs)
        is_in_place = func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor)
        results = self._shapes(func, args, kwargs)
        if not _are_floats(results) or (is_in_place and results.shape != args[0].shape):
            results = func(*args, **kwargs)
        if is_in_place:
            return args[0]
        return _mapped(results, self._made_up) if _are_floats(results) else results
