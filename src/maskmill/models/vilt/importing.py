"""Read ViLT weights from elsewhere: a transformers folder, or an original checkpoint."""

import math
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from maskmill.core.errors import InputError
from maskmill.core.settings import ImageSettings, ModelSettings, TextSettings
from maskmill.core.tensors import State, load_strictly, read_safetensors
from maskmill.data.fetch.hub import read_config
from maskmill.models.api import Heads
from maskmill.models.base import HEAD_MODULES, ranking_head
from maskmill.models.vilt.model import PROJECTIONS, Vilt, ViltBlueprint
from maskmill.models.vilt.names import from_transformers

# Tensors to ignore: buffers that are not weights, and heads of objectives that maskmill lacks.
_UNUSED = re.compile(r"position_ids$|^transformer\.(head\.|mask_token)|^mpp_score\.")


def _inert(name: str) -> type:
    """Return a harmless stand-in for a class or function that a pickle names.

    Calling the stand-in gives an empty dict.
    """
    return type(name, (), {"__new__": lambda *_, **__: OrderedDict()})


def _read_pickle(path: Path) -> State:
    """Return a checkpoint's tensors, read with torch's restricted unpickler.

    A Lightning checkpoint also names its callbacks and config classes. They are never imported.
    """
    try:
        zipped = zipfile.is_zipfile(path)
        global_names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        with torch.serialization.safe_globals([(_inert(name), name) for name in global_names]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError):
        raise InputError(
            f"{path}: this is not a checkpoint that can be read without running code from it. If "
            "the file is complete and you trust it, load it yourself and save only its "
            "`state_dict`."
        ) from None
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(
            f"{path}: this file holds no `state_dict` of tensors. Name a ViLT checkpoint."
        )
    return state


def _read_folder(folder: Path) -> tuple[State, dict[str, Any]]:
    """Return a transformers folder's weights under maskmill's names, and the folder's config."""
    config = read_config(folder)
    if config.get("model_type") != "vilt":
        raise InputError(
            f"{folder}: this folder holds a {config.get('model_type')} model. Name a ViLT folder."
        )
    safetensors_file = folder / "model.safetensors"
    pickle_file = folder / "pytorch_model.bin"
    if pickle_file.exists() and not safetensors_file.exists():
        state = _read_pickle(pickle_file)
    else:
        state = read_safetensors(safetensors_file)[0]
    judges_statements = config.get("num_images", -1) > 0
    classifier = "nlvr2_classifier" if judges_statements else "vqa_classifier"
    state = from_transformers(state, folder, classifier)
    if "mlm_score.transform.dense.weight" in state and "mlm_score.decoder.weight" not in state:
        # transformers ties the decoder to the word embeddings, and saves a tied tensor once.
        state["mlm_score.decoder.weight"] = state["text_embeddings.word_embeddings.weight"]
    return state, config


def _blueprint(
    state: State, heads: int | None, answers: tuple[str, ...], text: TextSettings
) -> ViltBlueprint:
    """Infer the model's shape and output heads from its tensors. `heads` counts attention heads."""
    vocabulary, width = state["text_embeddings.word_embeddings.weight"].shape
    patch = state["transformer.patch_embed.proj.weight"].shape[-1]
    grid = math.isqrt(state["transformer.pos_embed"].shape[1] - 1)
    once_per_block = r"transformer\.blocks\.\d+\.norm1\.weight"
    layers = sum(1 for name in state if re.fullmatch(once_per_block, name))
    mlp_ratio = len(state["transformer.blocks.0.mlp.fc1.weight"]) // width
    max_tokens = len(state["text_embeddings.position_embeddings.weight"])
    statement_weight = state.get("nlvr2_classifier.0.weight")
    return ViltBlueprint(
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
            statement_images=0 if statement_weight is None else statement_weight.shape[1] // width,
        ),
    )


def read_vilt(
    source: Path, text: TextSettings, heads: int | None = None, answers: tuple[str, ...] = ()
) -> Vilt:
    """Return the model in `source`, a transformers folder or a checkpoint, in evaluation mode.

    An original checkpoint records neither its number of attention `heads` nor its `answers`.
    Without `heads`, each head is taken to be 64 wide. Without `answers`, the question head is left
    out.
    """
    if source.is_dir():
        state, config = _read_folder(source)
        heads = config.get("num_attention_heads", 12)
        labels = config.get("id2label", {})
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
            f"{source}: the tensor {error.args[0]} is missing. Name a complete ViLT's weights."
        ) from None
    if blueprint.model.width % blueprint.model.heads:
        raise InputError(
            f"{source}: {blueprint.model.heads} heads do not divide the model's width of "
            f"{blueprint.model.width}. Set --heads to a divisor of the width."
        )
    model = Vilt(blueprint)
    load_strictly(model, state, source)
    return model.eval()


def load_checkpoint(model: Vilt, folder: Path) -> None:
    """Fill `model` from a transformers folder. A head that the folder lacks stays as it is."""
    source = read_vilt(folder, model.text)
    if source.blueprint.vocabulary != model.blueprint.vocabulary:
        raise InputError(
            f"{folder}: the model has {source.blueprint.vocabulary} tokens, and its tokenizer has "
            f"{model.blueprint.vocabulary}. Save the model with its own tokenizer."
        )
    state = source.state_dict()
    state |= ranking_head(state)
    # A checkpoint for NLVR2 has a third modality, for its second image.
    state["token_type_embeddings.weight"] = state["token_type_embeddings.weight"][:2]
    for kind in ("weight", "bias"):
        if (score := state.get(f"rank_output.{kind}")) is not None:
            # transformers keeps only the row for "match". Beside zeros, it is that class's logit.
            state.setdefault(f"itm_score.fc.{kind}", torch.cat([torch.zeros_like(score), score]))
    if model.heads.mlm and source.heads.mlm:
        for name in ("mlm_score.decoder.weight", "mlm_score.bias"):
            state[name] = state[name][model.mlm_score.tokens]
    used = {name: state[name] for name in model.state_dict().keys() & state.keys()}
    load_strictly(model, used, folder, may_lack=(*HEAD_MODULES, *PROJECTIONS))
