"""Named tensors: in safetensors files, and into a model."""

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

from maskmill.errors import InputError
from maskmill.files import atomic, check_stamp, stamp

State = dict[str, Tensor]


def read_safetensors(path: Path) -> tuple[State, dict[str, str]]:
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
    """With the permissions of any new file here: safetensors would let only its owner read it."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        partial.touch()
        mode = stat.S_IMODE(partial.stat().st_mode)
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None
        with suppress(OSError):  # Some file systems have no permissions.
            partial.chmod(mode)


def save_tensors(path: Path, kind: str, tensors: State, facts: dict[str, Any]) -> None:
    write_safetensors(path, tensors, {"maskmill": json.dumps(stamp(kind) | facts)})


def load_tensors(path: Path, kind: str) -> tuple[State, dict[str, Any]]:
    tensors, metadata = read_safetensors(path)
    return tensors, check_stamp(json.loads(metadata.get("maskmill", "{}")), kind, path)


def stored_format(path: Path) -> str:
    """Return the kind of maskmill file that this is, or "". Only the file's head is read."""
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
    """Load every tensor, and fill every parameter but those of the submodules in `may_lack`."""
    own = module.state_dict()
    problems = [
        *(f"{n} is missing" for n in own if n not in state and n.split(".")[0] not in may_lack),
        *(f"{name} is not part of the model" for name in state if name not in own),
        *(
            f"{name} is {list(state[name].shape)} and the model's is {list(own[name].shape)}"
            for name in own
            if name in state and state[name].shape != own[name].shape
        ),
    ]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(
            f"{origin}: these weights do not fit: {'; '.join(problems[:3])}{more}. "
            "Use weights of this architecture, or change the study's model and images to theirs."
        )
    module.load_state_dict(state, strict=False)


@torch.no_grad()
def initialise(module: torch.nn.Module, std: float, seed: int) -> None:
    """Weights from N(0, std^2), biases 0, gains 1. A single number stays as it is."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, std, generator=generator)
        elif parameter.ndim:
            parameter.fill_(0 if name.endswith("bias") else 1)
