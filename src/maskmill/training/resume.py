"""The checkpoints from which an unfinished run goes on: the newest, and the one before it."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from maskmill import distributed
from maskmill.errors import InputError, MaskmillError, warn
from maskmill.files import STEP_FILE, check_stamp, remove_partials, write_text
from maskmill.parsing import parse_json
from maskmill.runs.result import Inputs
from maskmill.tensors import State, load_strictly, read_safetensors, save_tensors
from maskmill.training.learner import Learner

RESUME_FILE = "resume.safetensors"
PREVIOUS_FILE = "resume-previous.safetensors"


@dataclass
class Progress:
    step: int = 0  # the next one to take
    seconds: float = 0.0
    waited: float = 0.0  # of those seconds, for data
    peak_seconds: float = 0.0  # that the first rank's arithmetic would take at its peak
    counts: dict[str, int] = field(default_factory=dict)  # summed over the steps taken


def _crc(tensors: State) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy().tobytes(), crc)
    return crc


def save_resume(
    folder: Path,
    learner: Learner,
    optimiser: torch.optim.Optimizer,
    progress: Progress,
    inputs: Inputs,
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in learner.checkpoint().items()}
    for number, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{number}/{name}": tensor for name, tensor in state.items()}
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    facts = {"progress": vars(progress), "inputs": inputs, "crc": _crc(tensors)}
    remove_partials(folder)
    if (folder / RESUME_FILE).exists():
        (folder / RESUME_FILE).replace(folder / PREVIOUS_FILE)
    save_tensors(folder / RESUME_FILE, "resume", tensors, facts)
    write_text(folder / STEP_FILE, str(progress.step))


Checkpoint = tuple[State, dict[str, Any]]


def _read(path: Path) -> Checkpoint | None:
    """Return None if it is damaged. A disk's error says nothing about the file, and is raised."""
    try:
        tensors, metadata = read_safetensors(path)
        stamped = parse_json(metadata.get("maskmill", ""), str(path))
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise MaskmillError(
                f"{path}: cannot be read ({error.__cause__}). The file is kept. Run the job again."
            ) from None
        return None
    facts = check_stamp(stamped, "resume", path)  # One from a newer release is not damaged.
    return (tensors, facts) if facts["crc"] == _crc(tensors) else None


def _identity(inputs: Inputs) -> tuple[object, ...]:
    """Return what decides a run's result. The rest describes the data, and varies by release."""
    fingerprints = {store: facts["fingerprint"] for store, facts in inputs["data"].items()}
    return fingerprints, inputs.get("screen"), inputs.get("parent_sha256")


def _newest_sound(folder: Path) -> tuple[str | None, Checkpoint | None]:
    for path in (p for name in (RESUME_FILE, PREVIOUS_FILE) if (p := folder / name).exists()):
        if found := _read(path):
            return path.name, found
        warn(f"{path} is damaged, so the run goes on from an earlier step.")
        if path.name == RESUME_FILE:  # Or the next save would put it in the sound one's place.
            path.unlink(missing_ok=True)
    return None, None


def load_resume(
    folder: Path, learner: Learner, inputs: Inputs
) -> tuple[Progress, dict[int, State]]:
    """Put the newest sound checkpoint's weights into `learner`. Return the optimiser's state.

    The first rank picks the file. DDP copies only weights, so it would not notice a rank that had
    another step or optimiser state.
    """
    name, found = _newest_sound(folder) if distributed.rank() == 0 else (None, None)
    if not (name := distributed.from_leader(name)):
        return Progress(), {}
    path = folder / name
    found = found or _read(path)
    steps = distributed.all_gather_objects(found[1]["progress"]["step"] if found else None)
    if not found or len(set(steps)) > 1:
        raise MaskmillError(
            f"{path}: the ranks do not read the same checkpoint (their steps: {steps}). The file "
            "is kept. Run the job again, and check that its nodes share this folder."
        )
    tensors, facts = found
    if _identity(facts["inputs"]) != _identity(inputs):
        raise InputError(
            f"{path}: this run began on other data or another parent than it finds now. "
            f"Restore those, or remove {folder} to train from the start."
        )
    weights: State = {}
    optimiser: dict[int, State] = {}
    for name, tensor in tensors.items():
        owner, *number, key = name.split("/")
        (weights if owner == "model" else optimiser.setdefault(int(number[0]), {}))[key] = tensor
    for part, own in learner.split_checkpoint(weights):
        load_strictly(part, own, path)
    return Progress(**facts["progress"]), optimiser
