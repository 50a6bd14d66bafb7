"""Translate weight names between maskmill and transformers' ViT and ViLT.

maskmill's names are those of the original ViLT, and of timm.
"""

import re

import torch

from maskmill.core.errors import InputError
from maskmill.core.tensors import State

# Prefixes of names, as (maskmill's, transformers'). The first one that matches is used.
_MODEL_PREFIXES = (
    ("text_embeddings.", "embeddings.text_embeddings."),
    ("token_type_embeddings.", "embeddings.token_type_embeddings."),
    ("transformer.cls_token", "embeddings.cls_token"),
    ("transformer.pos_embed", "embeddings.position_embeddings"),
    ("transformer.patch_embed.proj.", "embeddings.patch_embeddings.projection."),
    ("transformer.blocks.", "encoder.layer."),
    ("transformer.norm.", "layernorm."),
    ("pooler.", "pooler."),
)
# The same, for the part of a name that follows a block's number.
_BLOCK_PREFIXES = (
    ("norm1.", "layernorm_before."),
    ("norm2.", "layernorm_after."),
    ("attn.qkv.", "attention.attention.qkv."),
    ("attn.proj.", "attention.output.dense."),
    ("mlp.fc1.", "intermediate.dense."),
    ("mlp.fc2.", "output.dense."),
)
_QKV_PARTS = ("query", "key", "value")


def _swap_prefix(name: str, prefixes: tuple[tuple[str, str], ...], exporting: bool) -> str:
    for pair in prefixes:
        old, new = pair if exporting else pair[::-1]
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _rename(name: str, exporting: bool) -> str:
    """Translate a name to transformers' form if `exporting`, and otherwise to maskmill's."""
    name = _swap_prefix(name, _MODEL_PREFIXES, exporting)
    block = re.fullmatch(r"((?:transformer\.blocks|encoder\.layer)\.\d+\.)(.*)", name)
    if block:
        return block[1] + _swap_prefix(block[2], _BLOCK_PREFIXES, exporting)
    return name


def to_transformers(state: State) -> State:
    """Return copies of maskmill's weights, under the names in transformers' ViLT task classes."""
    renamed = {}
    for name, tensor in state.items():
        new_name = re.sub(
            r"^(vqa|nlvr2)_classifier\.", "classifier.", _rename(name, exporting=True)
        )
        if name.startswith(tuple(prefix for prefix, _ in _MODEL_PREFIXES)):
            new_name = f"vilt.{new_name}"
        if ".qkv." in name:
            # transformers has three linear layers where maskmill has one.
            for part, rows in zip(_QKV_PARTS, tensor.chunk(3), strict=True):
                renamed[new_name.replace("qkv", part)] = rows
        elif name == "mlm_score.bias":
            renamed["mlm_score.decoder.bias"] = tensor
        else:
            renamed[new_name] = tensor
    return {name: tensor.clone() for name, tensor in renamed.items()}


def from_transformers(state: State, origin: object, classifier: str = "classifier") -> State:
    """Return transformers' ViLT or ViT weights under maskmill's names.

    origin: where the weights came from, for error messages.
    classifier: the name to give to the head that transformers calls "classifier".
    """
    state = {re.sub(r"^(vilt|vit)\.", "", name): tensor for name, tensor in state.items()}
    renamed = {}
    for name, tensor in state.items():
        if ".query." in name:
            part_names = [name.replace("query", part) for part in _QKV_PARTS]
            missing = [part_name for part_name in part_names if part_name not in state]
            if missing:
                raise InputError(f"{origin}: {missing[0]} is missing. Get the weights again.")
            name = name.replace("query", "qkv")
            tensor = torch.cat([state[part_name] for part_name in part_names])
        elif re.search(r"attention\.(key|value)\.", name):
            continue  # These are joined with their query, above.
        name = re.sub(r"^classifier\.", f"{classifier}.", _rename(name, exporting=False))
        renamed["mlm_score.bias" if name == "mlm_score.decoder.bias" else name] = tensor
    return renamed
