"""Weight names in transformers' ViT and ViLT, against ours (the original ViLT's, and timm's)."""

import re

import torch

from maskmill.errors import InputError
from maskmill.tensors import State

# (ours, theirs), as the start of a name. The first that fits is used.
_OUTER = (
    ("text_embeddings.", "embeddings.text_embeddings."),
    ("token_type_embeddings.", "embeddings.token_type_embeddings."),
    ("transformer.cls_token", "embeddings.cls_token"),
    ("transformer.pos_embed", "embeddings.position_embeddings"),
    ("transformer.patch_embed.proj.", "embeddings.patch_embeddings.projection."),
    ("transformer.blocks.", "encoder.layer."),
    ("transformer.norm.", "layernorm."),
    ("pooler.", "pooler."),
)
# The same inside a block.
_INNER = (
    ("norm1.", "layernorm_before."),
    ("norm2.", "layernorm_after."),
    ("attn.qkv.", "attention.attention.qkv."),
    ("attn.proj.", "attention.output.dense."),
    ("mlp.fc1.", "intermediate.dense."),
    ("mlp.fc2.", "output.dense."),
)
_THIRDS = ("query", "key", "value")


def _swap(name: str, table: tuple[tuple[str, str], ...], to_theirs: bool) -> str:
    for old, new in table if to_theirs else (pair[::-1] for pair in table):
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _rename(name: str, to_theirs: bool) -> str:
    name = _swap(name, _OUTER, to_theirs)
    if block := re.fullmatch(r"((?:transformer\.blocks|encoder\.layer)\.\d+\.)(.*)", name):
        return block[1] + _swap(block[2], _INNER, to_theirs)
    return name


def to_transformers(state: State) -> State:
    """Our weights as transformers' ViLT task classes name them."""
    renamed = {}
    for name, tensor in state.items():
        theirs = re.sub(r"^(vqa|nlvr2)_classifier\.", "classifier.", _rename(name, True))
        if name.startswith(tuple(ours for ours, _ in _OUTER)):
            theirs = f"vilt.{theirs}"
        if ".qkv." in name:
            for third, rows in zip(_THIRDS, tensor.chunk(3), strict=True):
                renamed[theirs.replace("qkv", third)] = rows
        else:
            renamed["mlm_score.decoder.bias" if name == "mlm_score.bias" else theirs] = tensor
    return {name: tensor.clone() for name, tensor in renamed.items()}


def from_transformers(state: State, origin: object, classifier: str = "classifier") -> State:
    """transformers' ViLT or ViT weights under our names. `classifier` is ours for that head."""
    state = {re.sub(r"^(vilt|vit)\.", "", name): tensor for name, tensor in state.items()}
    renamed = {}
    for name, tensor in state.items():
        if ".query." in name:
            thirds = [name.replace("query", third) for third in _THIRDS]
            if lacking := [third for third in thirds if third not in state]:
                raise InputError(f"{origin}: {lacking[0]} is missing. Get the weights again.")
            name, tensor = name.replace("query", "qkv"), torch.cat([state[t] for t in thirds])
        elif re.search(r"attention\.(key|value)\.", name):
            continue
        name = re.sub(r"^classifier\.", f"{classifier}.", _rename(name, False))
        renamed["mlm_score.bias" if name == "mlm_score.decoder.bias" else name] = tensor
    return renamed
