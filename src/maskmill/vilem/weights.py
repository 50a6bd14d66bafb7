"""A dual encoder in one safetensors file, with its blueprint and tokenizer inside."""

from pathlib import Path

from maskmill.data.text import WordPieces
from maskmill.settings import (
    EncoderSettings,
    ImageEncoderSettings,
    TextSettings,
    VilemSettings,
    plain,
)
from maskmill.tensors import load_strictly, load_tensors, save_tensors
from maskmill.vilem.model import Blueprint, DualEncoder


def save_dual(path: Path, model: DualEncoder, tokenizer: WordPieces) -> None:
    facts = {"blueprint": plain(model.blueprint), "tokenizer": tokenizer.definition}
    save_tensors(path, "dual_weights", model.state_dict(), facts)


def load_dual(path: Path) -> tuple[DualEncoder, WordPieces]:
    state, facts = load_tensors(path, "dual_weights")
    known = facts["blueprint"]
    image = ImageEncoderSettings(**known["model"]["image"])
    sides = {"image": image, "text": EncoderSettings(**known["model"]["text"])}
    parts = {
        "model": VilemSettings(**known["model"] | sides),
        "text": TextSettings(**known["text"]),
    }
    model = DualEncoder(Blueprint(**known | parts))
    load_strictly(model, state, path)
    return model.eval(), WordPieces(facts["tokenizer"], str(path))
