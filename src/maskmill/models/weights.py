"""A model in one safetensors file, with its settings, answer list and tokenizer inside."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.models.base import Model
from maskmill.models.families import DEFAULT_FAMILY, load_family, shipped_families
from maskmill.plugins import Plugin, resolve
from maskmill.settings import plain
from maskmill.tensors import load_strictly, load_tensors, save_tensors, stored_format


def save_model(path: Path, model: Model, tokenizer: TextTokenizer) -> None:
    stored = model.trained().stored()
    facts = {"blueprint": plain(stored.blueprint), "tokenizer": tokenizer.definition}
    save_tensors(path, stored.format, stored.state, facts)


def load_model(path: Path, plugin: Plugin | None = None) -> tuple[Model, TextTokenizer]:
    """`plugin` is the user's family, if the file is of one. The file itself holds no code."""
    if plugin:
        family = load_family(plugin)
    else:
        by_format = {family.weights_format: family for family in shipped_families().values()}
        family = by_format.get(stored_format(path)) or load_family(DEFAULT_FAMILY)
    state, facts = load_tensors(path, family.weights_format)
    restore = cast(Callable[[object, object], Model], resolve(family.restore))
    model = restore(facts["blueprint"], plugin)
    load_strictly(model, state, path)
    return model.eval(), TextTokenizer(facts["tokenizer"], str(path))
