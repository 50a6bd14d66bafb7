"""Starting ViLT's image embedding and transformer from a pretrained ViT."""

import math
import re
from pathlib import Path

import torch

from maskmill.data.fetch.hub import read_config
from maskmill.errors import InputError
from maskmill.models.vilt.encoder import resize_positions
from maskmill.models.vilt.model import Vilt
from maskmill.models.vilt.names import from_transformers
from maskmill.tensors import State, load_strictly, read_safetensors

# The ImageNet classifier and what feeds it. Anything else that is left over is an error.
_UNUSED = ("head.", "classifier.", "pooler.", "embeddings.mask_token")


def _read(folder: Path, key: str) -> tuple[State, int]:
    config = read_config(folder)
    if config.get("model_type") in ("vit", "dinov2"):
        state = from_transformers(read_safetensors(folder / "model.safetensors")[0], folder)
        renamed = {
            re.sub(r"layer_scale(\d)\.lambda1", r"ls\1.gamma", name).removeprefix("transformer."): t
            for name, t in state.items()
        }
        return renamed, config["num_attention_heads"]
    if str(config.get("architecture")).startswith(("vit_", "deit_")):
        import timm

        # timm's own loader resamples whatever does not fit, without a word.
        heads = timm.create_model(f"local-dir:{folder}").blocks[0].attn.num_heads
        return read_safetensors(folder / "model.safetensors")[0], heads
    raise InputError(
        f"{folder}: {key} must name a ViT in timm's or transformers' layout, "
        "such as google/vit-base-patch32-384."
    )


def read_vit(folder: Path, key: str) -> tuple[State, int]:
    """A ViT's weights under timm's names, and its heads. `key` names it in the study."""
    state, heads = _read(folder, key)
    return {name: t for name, t in state.items() if not name.startswith(_UNUSED)}, heads


def load_vit(model: Vilt, folder: Path) -> None:
    """Fill `model.transformer` from a hub model's folder. Positions are resized if need be."""
    state, heads = read_vit(folder, "model.init")
    if heads != model.blueprint.model.heads:
        raise InputError(f"{folder}: this ViT has {heads} heads. Set model.heads to {heads}.")
    if "pos_embed" in state:
        first, rest = state["pos_embed"].split([1, state["pos_embed"].shape[1] - 1], dim=1)
        side, grid = math.isqrt(rest.shape[1]), model.transformer.grid
        if side**2 == rest.shape[1] and side != grid:
            resized = resize_positions(rest[0], (grid, grid))
            state["pos_embed"] = torch.cat([first, resized[None]], dim=1)
    load_strictly(model.transformer, state, folder)
