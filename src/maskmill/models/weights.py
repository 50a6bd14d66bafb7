"""Save and load a model as one safetensors file, with its settings, answers and tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

from maskmill.core.plugins import Plugin, resolve
from maskmill.core.settings import plain
from maskmill.core.tensors import load_strictly, load_tensors, save_tensors, stored_format
from maskmill.data.text.tokenizer import TextTokenizer
from maskmill.models.base import Model
from maskmill.models.families import DEFAULT_FAMILY, load_family, shipped_families


def save_model(path: Path, model: Model, tokenizer: TextTokenizer) -> None:
    """Write the model and its tokenizer to `path`, without state that only training needs."""
    stored = model.trained().stored()
    metadata = {"blueprint": plain(stored.blueprint), "tokenizer": tokenizer.definition}
    save_tensors(path, stored.format, stored.state, metadata)


def load_model(path: Path, plugin: Plugin | None = None) -> tuple[Model, TextTokenizer]:
    """Return the model in a weights file, in evaluation mode, and its tokenizer.

    A weights file holds no code, so for the model of a user's family, pass that family as `plugin`.
    """
    if plugin:
        family = load_family(plugin)
    else:
        by_format = {family.weights_format: family for family in shipped_families().values()}
        family = by_format.get(stored_format(path)) or load_family(DEFAULT_FAMILY)
    state, metadata = load_tensors(path, family.weights_format)
    restore = cast(Callable[[object, object], Model], resolve(family.restore))
    model = restore(metadata["blueprint"], plugin)
    load_strictly(model, state, path)
    return model.eval(), TextTokenizer(metadata["tokenizer"], str(path))
