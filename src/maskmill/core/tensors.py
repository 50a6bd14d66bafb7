"""Reading and writing safetensors files, and loading or initialising a model's weights."""

import json
import os
import pickle
import re
import stat
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskmill.core.errors import InputError
from maskmill.core.files import atomic, check_stamp, stamp

State = dict[str, Tensor]


def read_safetensors(path: Path) -> tuple[State, dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    try:
        with safe_open(path, "pt") as file:
            # Cloned, so that nothing depends on the file staying in place.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path}: cannot be read ({error}). Check the path, or restore it."
        ) from error


def write_safetensors(path: Path, tensors: State, metadata: dict[str, str]) -> None:
    """Write tensors atomically, with the permissions of any other new file in the folder.

    Left to itself, safetensors would let only the owner read the file.
    """
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.touch()
        mode = stat.S_IMODE(partial.stat().st_mode)
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            # safetensors reports a system error, such as a full disk, only in its message.
            os_error = re.search(r"os error (\d+)", str(error))
            if not os_error:
                raise
            code = int(os_error[1])
            raise OSError(code, os.strerror(code), str(path)) from None
        with suppress(OSError):  # Some file systems have no permissions.
            partial.chmod(mode)


def save_tensors(path: Path, kind: str, tensors: State, facts: dict[str, Any]) -> None:
    """Write tensors in the stored format `kind`, with `facts` as JSON in the metadata."""
    write_safetensors(path, tensors, {"maskmill": json.dumps(stamp(kind) | facts)})


def load_tensors(path: Path, kind: str) -> tuple[State, dict[str, Any]]:
    """Return the tensors and the facts that `save_tensors` wrote in the format `kind`."""
    tensors, metadata = read_safetensors(path)
    return tensors, check_stamp(json.loads(metadata.get("maskmill", "{}")), kind, path)


def stored_format(path: Path) -> str:
    """Return the file's format, such as "weights", or "" if it is not a maskmill file.

    Only the file's header is read.
    """
    try:
        with safe_open(path, "pt") as file:
            stamped = json.loads((file.metadata() or {}).get("maskmill", "{}"))
    except (OSError, SafetensorError):
        return ""
    return stamped.get("format", "").removeprefix("maskmill.")


def join_as_safetensors(paths: Sequence[Path], to: Path) -> None:
    """Write the tensors of some safetensors files, or of a pickled state dict, as one file."""
    tensors: State = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                tensors |= read_safetensors(path)[0]
            else:
                tensors |= torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise InputError(f"{path}: cannot be read without running code from it.") from None
    # Tied weights share memory, which safetensors refuses.
    write_safetensors(
        to, {name: tensor.clone() for name, tensor in tensors.items()}, {"format": "pt"}
    )


def load_strictly(
    module: torch.nn.Module, state: State, origin: object, may_lack: Collection[str] = ()
) -> None:
    """Load `state` into `module`. Refuse missing, unexpected and misshapen tensors.

    origin: where the weights came from, for the error message.
    may_lack: the top-level submodules whose tensors may be missing from `state`.
    """
    expected = module.state_dict()
    problems = []
    for name in expected:
        if name not in state and name.split(".")[0] not in may_lack:
            problems.append(f"{name} is missing")
    for name in state:
        if name not in expected:
            problems.append(f"{name} is not part of the model")
    for name, tensor in expected.items():
        if name in state and state[name].shape != tensor.shape:
            problems.append(
                f"{name} is {list(state[name].shape)} and the model's is {list(tensor.shape)}"
            )
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"{origin}: these weights do not fit: {'; '.join(problems[:3])}{more}. "
            "Use weights of this architecture, or change the study's model and images to match."
        )
    module.load_state_dict(state, strict=False)


@torch.no_grad()
def initialise(module: torch.nn.Module, std: float, seed: int) -> None:
    """Draw weights from N(0, std^2), and set biases to 0 and other vectors (gains) to 1.

    Scalar parameters keep their value.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, std, generator=generator)
        elif parameter.ndim:
            parameter.fill_(0 if name.endswith("bias") else 1)
