"""Checkpoints for resuming an unfinished run. The newest one and the one before it are kept."""

import io
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from maskmill.core import distributed
from maskmill.core.errors import InputError, MaskmillError, warn
from maskmill.core.files import STEP_FILE, check_stamp, remove_partials, write_text
from maskmill.core.parsing import parse_json
from maskmill.core.result import RunInputs
from maskmill.core.tensors import State, load_strictly, read_safetensors, save_tensors
from maskmill.training.learner import Learner

RESUME_FILE = "resume.safetensors"
PREVIOUS_FILE = "resume-previous.safetensors"
_OTHER_STATE = "optimiser/other"  # the bytes of all of the optimiser's state that is not a tensor


@dataclass
class Progress:
    """How far a run has trained. A checkpoint stores these fields."""

    step: int = 0  # the next step to take
    seconds: float = 0.0  # spent on the steps so far
    waited: float = 0.0  # the seconds, among those, that were spent waiting for data
    counts: dict[str, int] = field(default_factory=dict)  # of tokens, summed over the steps taken


def _crc(tensors: State) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, crc)
    return crc


def save_resume(
    folder: Path,
    learner: Learner,
    optimiser: torch.optim.Optimizer,
    progress: Progress,
    inputs: RunInputs,
) -> None:
    """Write a checkpoint to `folder`, and keep the one that it replaces as a fallback."""
    tensors = {f"model/{name}": tensor for name, tensor in learner.checkpoint().items()}
    other = optimiser.state_dict()
    by_parameter, other["state"] = other["state"], {}
    for number, state in by_parameter.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor):
                tensors[f"optimiser/{number}/{name}"] = value
            else:
                other["state"].setdefault(number, {})[name] = value
    content = io.BytesIO()
    torch.save(other, content)
    tensors[_OTHER_STATE] = torch.frombuffer(content.getbuffer(), dtype=torch.uint8)
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }
    facts = {"progress": vars(progress), "inputs": inputs, "crc": _crc(tensors)}
    remove_partials(folder)
    if (folder / RESUME_FILE).exists():
        (folder / RESUME_FILE).replace(folder / PREVIOUS_FILE)
    save_tensors(folder / RESUME_FILE, "resume", tensors, facts)
    write_text(folder / STEP_FILE, str(progress.step))


Checkpoint = tuple[State, dict[str, Any]]  # the tensors, and the `facts` of `save_resume`


def _read_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint, or None if the file is damaged.

    An I/O error is raised instead, since it does not show that the file is damaged.
    """
    try:
        tensors, metadata = read_safetensors(path)
        stamped = parse_json(metadata.get("maskmill", ""), str(path))
    except InputError as error:
        if isinstance(error.__cause__, OSError):
            raise MaskmillError(
                f"{path}: cannot be read ({error.__cause__}). The file is kept. Run the job again."
            ) from None
        return None
    # This raises for a checkpoint from a newer release, which must not be taken as damaged.
    facts = check_stamp(stamped, "resume", path)
    return (tensors, facts) if facts["crc"] == _crc(tensors) else None


def _identity(inputs: RunInputs) -> tuple[object, ...]:
    """Return the parts of `inputs` that decide a run's result.

    The other parts only describe the data, and vary from release to release.
    """
    fingerprints = {store: facts["fingerprint"] for store, facts in inputs["data"].items()}
    return fingerprints, inputs.get("screen"), inputs.get("parent_sha256")


def _newest_intact(folder: Path) -> tuple[str | None, Checkpoint | None]:
    """Return the file name and content of the newest undamaged checkpoint, or (None, None)."""
    for name in (RESUME_FILE, PREVIOUS_FILE):
        path = folder / name
        if not path.exists():
            continue
        checkpoint = _read_checkpoint(path)
        if checkpoint:
            return name, checkpoint
        warn(f"{path} is damaged, so the run goes on from an earlier step.")
        if name == RESUME_FILE:  # Otherwise the next save would move it over the intact fallback.
            path.unlink(missing_ok=True)
    return None, None


def load_resume(
    folder: Path, learner: Learner, inputs: RunInputs
) -> tuple[Progress, dict[str, Any]]:
    """Load the newest undamaged checkpoint's weights into `learner`.

    Return the progress, and what was saved of the optimiser's `state_dict`. Without a checkpoint,
    these are step 0 and nothing.

    Rank 0 picks the file for all ranks. DDP copies only weights, so it would not notice a rank that
    had another step or optimiser state.
    """
    name, checkpoint = _newest_intact(folder) if distributed.rank() == 0 else (None, None)
    name = distributed.broadcast_from_rank0(name)
    if not name:
        return Progress(), {}
    path = folder / name
    checkpoint = checkpoint or _read_checkpoint(path)
    local_step = checkpoint[1]["progress"]["step"] if checkpoint else None
    steps = distributed.all_gather_objects(local_step)
    if not checkpoint or len(set(steps)) > 1:
        raise MaskmillError(
            f"{path}: the ranks do not read the same checkpoint (their steps: {steps}). The file "
            "is kept. Run the job again, and check that its nodes share this folder."
        )
    tensors, facts = checkpoint
    if _identity(facts["inputs"]) != _identity(inputs):
        raise InputError(
            f"{path}: this run began on other data or another parent than it finds now. "
            f"Restore those, or remove {folder} to train from the start."
        )
    weights: State = {}
    optimiser: dict[str, Any] = {"state": {}}
    if _OTHER_STATE in tensors:
        content = io.BytesIO(tensors.pop(_OTHER_STATE).numpy().data)
        optimiser = torch.load(content, map_location="cpu", weights_only=True)
    for name, tensor in tensors.items():
        owner, *number, key = name.split("/")
        if owner == "model":
            weights[key] = tensor
        else:
            optimiser["state"].setdefault(int(number[0]), {})[key] = tensor
    for module, state in learner.split_checkpoint(weights):
        load_strictly(module, state, path)
    progress = {key: facts["progress"].get(key, unset) for key, unset in vars(Progress()).items()}
    return Progress(**progress), optimiser
