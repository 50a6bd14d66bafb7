"""A model in one safetensors file, with its blueprint, answer list and tokenizer inside."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from maskmill.data.text import WordPieces
from maskmill.settings import BackboneSettings, ImageSettings, ModelSettings, TextSettings, plain
from maskmill.tensors import State, load_strictly, load_tensors, save_tensors
from maskmill.vilt.model import HEAD_MODULES, Blueprint, Heads, Vilt


def save_model(path: Path, model: Vilt, tokenizer: WordPieces) -> None:
    facts = {"blueprint": plain(model.blueprint), "tokenizer": tokenizer.definition}
    save_tensors(path, "weights", model.state_dict(), facts)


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
