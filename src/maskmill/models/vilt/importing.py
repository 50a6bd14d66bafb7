"""Reading other people's ViLT weights: a transformers folder, or an original checkpoint."""

import math
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from maskmill.data.fetch.hub import read_config
from maskmill.errors import InputError
from maskmill.models.api import Heads
from maskmill.models.vilt.model import Blueprint, Vilt
from maskmill.models.vilt.names import from_transformers
from maskmill.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.tensors import State, load_strictly, read_safetensors

# Not weights, or the heads of objectives that this study does not use.
_UNUSED = re.compile(r"position_ids$|^transformer\.(head\.|mask_token)|^mpp_score\.")


def _inert(name: str) -> type:
    """Stands in for a class or function that a pickle names. Calling it gives an empty dict."""
    return type(name, (), {"__new__": lambda *_, **__: OrderedDict()})


def _read_pickle(path: Path) -> State:
    """Tensors from torch's restricted unpickler.

    A Lightning checkpoint also names its callbacks and config classes. They are never imported.
    """
    try:
        zipped = zipfile.is_zipfile(path)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        with torch.serialization.safe_globals([(_inert(name), name) for name in named]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError):
        raise InputError(
            f"{path}: not a checkpoint that can be read without running code from it. If it is "
            "whole and you trust it, load it yourself and save only its `state_dict`."
        ) from None
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(f"{path}: holds no `state_dict` of tensors. Name a ViLT checkpoint.")
    return state


def _read_folder(folder: Path) -> tuple[State, dict[str, Any]]:
    config = read_config(folder)
    if config.get("model_type") != "vilt":
        raise InputError(f"{folder}: holds a {config.get('model_type')} model. Name a ViLT folder.")
    safe, pickled = folder / "model.safetensors", folder / "pytorch_model.bin"
    state = (
        _read_pickle(pickled)
        if pickled.exists() and not safe.exists()
        else read_safetensors(safe)[0]
    )
    statements = config.get("num_images", -1) > 0
    state = from_transformers(state, folder, "nlvr2_classifier" if statements else "vqa_classifier")
    if "mlm_score.transform.dense.weight" in state and "mlm_score.decoder.weight" not in state:
        # transformers ties the two, and saves a tied tensor once.
        state["mlm_score.decoder.weight"] = state["text_embeddings.word_embeddings.weight"]
    return state, config


def _blueprint(
    state: State, heads: int | None, answers: tuple[str, ...], text: TextSettings
) -> Blueprint:
    vocabulary, width = state["text_embeddings.word_embeddings.weight"].shape
    patch = state["transformer.patch_embed.proj.weight"].shape[-1]
    grid = math.isqrt(state["transformer.pos_embed"].shape[1] - 1)
    layers = sum(bool(re.fullmatch(r"transformer\.blocks\.\d+\.norm1\.weight", n)) for n in state)
    mlp_ratio = len(state["transformer.blocks.0.mlp.fc1.weight"]) // width
    max_tokens = len(state["text_embeddings.position_embeddings.weight"])
    joint = state.get("nlvr2_classifier.0.weight")
    return Blueprint(
        ModelSettings(width, layers, heads or max(1, width // 64), mlp_ratio),
        ImageSettings(grid * patch, patch),
        TextSettings(text.tokenizer, max_tokens=max_tokens),
        vocabulary,
        3 * patch**2,
        Heads(
            mlm="mlm_score.decoder.weight" in state,
            itm="itm_score.fc.weight" in state,
            rank="rank_output.weight" in state,
            answers=answers if "vqa_classifier.0.weight" in state else (),
            statement_images=0 if joint is None else joint.shape[1] // width,
        ),
    )


def read_vilt(
    source: Path, text: TextSettings, heads: int | None = None, answers: tuple[str, ...] = ()
) -> Vilt:
    """An original checkpoint records neither its number of attention `heads` nor its `answers`.

    Without the answers, its question head is left out.
    """
    if source.is_dir():
        state, config = _read_folder(source)
        heads, labels = config.get("num_attention_heads", 12), config.get("id2label", {})
        answers = answers or tuple(labels[key] for key in sorted(labels, key=int))
    elif source.is_file():
        state = _read_pickle(source)
    else:
        raise InputError(f"{source}: no such file or folder. Check the path.")
    state = {
        name: tensor
        for name, tensor in state.items()
        if not _UNUSED.search(name) and (answers or not name.startswith("vqa_classifier."))
    }
    try:
        blueprint = _blueprint(state, heads, answers, text)
    except KeyError as error:
        raise InputError(
            f"{source}: has no {error.args[0]}. Name a whole ViLT's weights."
        ) from None
    if blueprint.model.width % blueprint.model.heads:
        raise InputError(f"{source}: its width is {blueprint.model.width}. Give --heads a divisor.")
    model = Vilt(blueprint)
    load_strictly(model, state, source)
    return model.eval()
