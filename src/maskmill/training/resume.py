"""The checkpoint from which an unfinished run goes on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from maskmill.errors import InputError
from maskmill.vilt.weights import State, load_strictly, load_tensors, save_tensors

RESUME_FILE = "resume.safetensors"


@dataclass
class Progress:
    step: int = 0  # the next one to take
    seconds: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)  # summed over the steps taken


def save_resume(
    folder: Path,
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    progress: Progress,
    inputs: dict[str, Any],
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for number, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{number}/{name}": tensor for name, tensor in state.items()}
    facts = {"progress": vars(progress), "inputs": inputs}
    save_tensors(folder / RESUME_FILE, "resume", tensors, facts)


def load_resume(
    folder: Path, model: torch.nn.Module, inputs: dict[str, Any]
) -> tuple[Progress, dict[int, State]]:
    """Put the checkpoint's weights, if there is one, into `model`. Return the optimiser's state."""
    path = folder / RESUME_FILE
    if not path.exists():
        return Progress(), {}
    tensors, facts = load_tensors(path, "resume")
    if facts["inputs"] != inputs:
        raise InputError(
            f"{path}: this run began on other data or another parent than it finds now. "
            "Restore those, or remove this file to train from the start."
        )
    weights: State = {}
    optimiser: dict[int, State] = {}
    for name, tensor in tensors.items():
        owner, *number, key = name.split("/")
        (weights if owner == "model" else optimiser.setdefault(int(number[0]), {}))[key] = tensor
    load_strictly(model, weights, path)
    return Progress(**facts["progress"]), optimiser
