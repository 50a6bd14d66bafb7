"""A model in one safetensors file, with its blueprint, answer list and tokenizer inside."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from maskmill.data.text import WordPieces
from maskmill.errors import InputError
from maskmill.files import atomic, check_stamp, stamp
from maskmill.settings import BackboneSettings, ImageSettings, ModelSettings, TextSettings, plain
from maskmill.vilt.model import HEAD_MODULES, Blueprint, Heads, Vilt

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
        ) from None


def save_tensors(path: Path, kind: str, tensors: State, facts: dict[str, Any]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic(path) as partial:
        try:
            save_file(tensors, partial, {"maskmill": json.dumps(stamp(kind) | facts)})
        except SafetensorError as error:
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None


def load_tensors(path: Path, kind: str) -> tuple[State, dict[str, Any]]:
    tensors, metadata = read_safetensors(path)
    return tensors, check_stamp(json.loads(metadata.get("maskmill", "{}")), kind, path)


def save_model(path: Path, model: Vilt, tokenizer: WordPieces) -> None:
    facts = {"blueprint": plain(model.blueprint), "tokenizer": tokenizer.definition}
    save_tensors(path, "weights", model.state_dict(), facts)


def is_dual(path: Path) -> bool:
    """Are these a dual encoder's weights? Only the file's head is read."""
    try:
        with safe_open(path, "pt") as file:
            stamped = json.loads((file.metadata() or {}).get("maskmill", "{}"))
    except (OSError, SafetensorError):
        return False
    return stamped.get("format") == stamp("dual_weights")["format"]


def load_model(path: Path) -> tuple[Vilt, WordPieces]:
    state, facts = load_tensors(path, "weights")
    known = facts["blueprint"]
    backbone = known["images"].pop("backbone", None)
    heads: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in known["heads"].items()
    }
    blueprint = Blueprint(
        ModelSettings(**known["model"]),
        ImageSettings(**known["images"], backbone=backbone and BackboneSettings(**backbone)),
        TextSettings(**known["text"]),
        known["vocabulary"],
        known["patch_width"],
        Heads(**heads),
    )
    model = Vilt(blueprint)
    load_strictly(model, state, path)
    return model.eval(), WordPieces(facts["tokenizer"], str(path))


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


def with_heads(parent: Vilt, heads: Heads, seed: int, dropout: float) -> Vilt:
    """A model to finetune: the parent's backbone under new heads."""
    settings = replace(parent.blueprint.model, dropout=dropout)
    model = Vilt(replace(parent.blueprint, model=settings, heads=heads)).initialise(seed)
    theirs = parent.state_dict()
    state = {name: value for name, value in theirs.items() if not name.startswith(HEAD_MODULES)}
    # A second image's modality starts as a copy of the first's.
    modalities = theirs["token_type_embeddings.weight"]
    rows = torch.arange(model.token_type_embeddings.num_embeddings).clamp(max=len(modalities) - 1)
    state["token_type_embeddings.weight"] = modalities[rows]
    if heads.rank:
        state |= ranking_head(theirs)
    load_strictly(model, state, "the parent run", may_lack=HEAD_MODULES)
    return model


def ranking_head(state: State) -> State:
    """The retrieval head if there is one, else the "match" row of the matching head, if any."""
    for source in ("rank_output", "itm_score.fc"):
        if f"{source}.weight" in state:
            return {f"rank_output.{p}": state[f"{source}.{p}"][-1:] for p in ("weight", "bias")}
    return {}
